"""Checks a kernel against the rules of kernel IR: types, scopes and uniformity."""

from __future__ import annotations

from collections.abc import Sequence

from hlox.hlo.dtypes import F32, PRED, S32, U32
from hlox.kernel import ir
from hlox.kernel.index import Index, Var
from hlox.kernel.ir import Access, Expr, Kernel, LoopKind, Space, Statement, Variable
from hlox.kernel.routine import Routine

_ARITY = {
    **dict.fromkeys(
        ["neg", "abs", "sqrt", "floor", "ceil", "trunc", "rint", "not", "popcount", "clz", "lane"], 1
    ),
    **dict.fromkeys(["add", "sub", "mul", "div", "rem", "min", "max", "minimum", "maximum", "copysign"], 2),
    **dict.fromkeys(["and", "or", "xor", "shl", "shr"], 2),
    "fma": 3,
}
"""Operations whose arguments have the type of their result."""

_FLOATS_ONLY = frozenset({"minimum", "maximum", "sqrt", "floor", "ceil", "trunc", "rint", "copysign"})
_NO_FLOATS = frozenset({"rem", "and", "or", "xor", "not", "shl", "shr", "popcount", "clz", "index"})


class KernelError(Exception):
    """A kernel breaks a rule, which is a fault in the code that built it."""


def verify_kernel(kernel: Kernel) -> None:
    _Verifier(kernel).block(kernel.body)


def verify_routine(routine: Routine) -> None:
    for phase in routine.phases:
        if len({call.kernel.threads for call in phase}) > 1:
            raise KernelError("the kernels of one phase need one block size")
        for kernel, ports, _ in phase:
            if len(ports) != len(kernel.arguments):
                raise KernelError(
                    f"{kernel.name} has {len(kernel.arguments)} arguments and {len(ports)} ports"
                )
            verify_kernel(kernel)


def _is_well_typed(expr: Expr) -> bool:
    op, dtype, types = expr.op, expr.dtype, [arg.dtype for arg in expr.args]
    if dtype not in ir.REGISTER_TYPES or op in (_NO_FLOATS if dtype.is_float else _FLOATS_ONLY):
        return False
    if op in _ARITY:
        return types == [dtype] * _ARITY[op]
    match op:
        case "const" | "index":
            return not types
        case "read":
            return dtype is expr.data.dtype
        case "load" | "fetch":
            return types in ([], [PRED])
        case "lt" | "le" | "eq" | "ne":
            return dtype is PRED and len(types) == 2 and types[0] is types[1]
        case "select":
            return types == [PRED, dtype, dtype]
        case "cast":
            return len(types) == 1
        case "bitcast":
            return [each.bits for each in types] == [dtype.bits]
        case "approximate":
            return types == [F32] and dtype is F32
        case "dot-pairs" | "dot-bytes":
            return types == [U32, U32, dtype] and dtype in (F32, S32)
        case "widen":
            return dtype is F32 and [each.bits for each in types] == [expr.data.bits]
        case "narrow":
            return types == [F32] and dtype.bits == expr.data.bits
        case "permute":
            return set(types) == {dtype}
        case "atomic":
            return types == [dtype] * (2 if expr.data[1] == "compare-exchange" else 1)
        case "ballot":
            return types == [PRED] and dtype is U32
        case "shuffle":
            return types == [dtype, S32]
    return False


class _Verifier:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._buffers = {*kernel.arguments, *kernel.scratch}
        # Everything in scope, and whether it is varying.
        self._scope: dict[Expr | Var | Variable, bool] = {
            var: False for var in (kernel.task, kernel.thread, *kernel.parameters) if var
        }
        self._lanes = 1

    def _require(self, holds: object, problem: str) -> None:
        if not holds:
            raise KernelError(f"in {self._kernel.name}: {problem}")

    def _index(self, index: Index) -> bool:
        varying = False
        for var in index.variables:
            self._require(var.value is not None or var in self._scope, f"{var} is used outside its loop")
            varying |= self._scope[var] if var.value is None else self._value(var.value)
        return varying

    def _access(self, access: Access, *, writes: bool = False) -> bool:
        buffer = access.buffer
        self._require(buffer in self._buffers, f"{buffer.name} belongs to another kernel")
        if writes:
            self._require(buffer.written and buffer.space is not Space.TABLE, f"{buffer.name} is read-only")
        return self._index(access.index)

    def _value(self, root: Expr, *, is_let: bool = False) -> bool:
        for expr in ir.postorder(root, self._scope):
            if expr.op in ir.ORDERED:
                self._require(
                    is_let and expr is root, f"a {expr.op} is used outside the block that computes it"
                )
            self._require(
                _is_well_typed(expr), f"{expr.op} cannot make a {expr.dtype} from {list(expr.args)}"
            )
            self._scope[expr] = self._is_varying(expr)
        return self._scope[root]

    def _is_varying(self, expr: Expr) -> bool:
        varying = any(self._scope[arg] for arg in expr.args)
        match expr.op:
            case "index":
                return self._index(expr.data)
            case "load" | "fetch":
                return self._access(expr.data) or varying
            case "atomic":
                self._access(expr.data[0], writes=True)
                return self._lanes > 1
            case "read":
                self._require(expr.data in self._scope, f"{expr.data.name} is read outside its block")
                return self._scope[expr.data]
            case "permute":
                fits = all(0 <= lane < self._lanes * len(expr.args) for lane in expr.data)
                self._require(fits and len(expr.data) == self._lanes, f"{expr.data} is no permutation here")
                return self._lanes > 1
            case "lane":
                self._require(0 <= expr.data < self._lanes, f"there is no lane {expr.data}")
                return False
            case "ballot":
                self._require(self._kernel.thread and not varying, "only GPU threads vote, once each")
            case "shuffle":
                self._require(self._kernel.thread, "only a GPU shuffles")
        return varying

    def _condition(self, condition: Expr) -> bool:
        self._require(condition.dtype is PRED, f"a condition is {condition.dtype}")
        return self._value(condition)

    def block(self, statements: Sequence[Statement]) -> None:
        count = len(self._scope)
        for statement in statements:
            self._statement(statement)
        self._forget(count)

    def _forget(self, count: int) -> None:
        while len(self._scope) > count:
            self._scope.popitem()

    def _statement(self, statement: Statement) -> None:
        count = len(self._scope)
        match statement:
            case ir.Let(value):
                self._require(
                    value.op not in ir.ORDERED or value not in self._scope, f"a {value.op} is repeated"
                )
                self._value(value, is_let=True)
            case ir.Assign(variable, value, declares):
                name = variable.name
                self._require(declares or variable in self._scope, f"{name} is assigned outside its block")
                self._require(value.dtype is variable.dtype, f"{name} is {variable.dtype}, not {value.dtype}")
                self._require(
                    not self._value(value) or variable.varying, f"uniform {name} gets a varying value"
                )
                self._scope[variable] = variable.varying
            case ir.Store(access, value):
                varying = self._value(value)
                problem = f"a varying value is stored at a uniform index of {access.buffer.name}"
                self._require(self._access(access, writes=True) or not varying, problem)
            case ir.Prefetch(access):
                self._require(not self._access(access), "a prefetch has a varying index")
            case ir.Loop():
                self._loop(statement)
            case ir.While(head, condition, body):
                for inner in head:
                    self._statement(inner)
                self._require(not self._condition(condition), "a while loop has a varying condition")
                self.block(body)
                self._forget(count)
            case ir.If(condition, body, otherwise):
                self._condition(condition)
                self.block(body)
                self.block(otherwise)
            case ir.Invoke(kernel, accesses, parameters):
                self._require(self._lanes == 1, f"{kernel.name} is invoked in a vector loop")
                fits = (len(accesses), len(parameters)) == (len(kernel.arguments), len(kernel.parameters))
                self._require(fits, f"{kernel.name} is invoked with the wrong number of arguments")
                for access, argument in zip(accesses, kernel.arguments):
                    self._access(access, writes=argument.written)
                for parameter in parameters:
                    self._index(parameter)
                verify_kernel(kernel)
            case ir.Barrier() | ir.GridBarrier() | ir.Fence():
                self._require(self._kernel.thread, "only a GPU has barriers and fences")

    def _loop(self, loop: ir.Loop) -> None:
        self._require(not self._index(loop.start) and not self._index(loop.stop), "a loop has varying bounds")
        if loop.kind is not LoopKind.SERIAL:
            is_fixed = loop.start.is_constant and loop.stop.is_constant
            self._require(is_fixed, f"{loop.kind.value} loops need constant bounds")
        count, lanes = len(self._scope), self._lanes
        if loop.kind is LoopKind.VECTOR:
            self._require(lanes == 1, "vector loops do not nest")
            self._lanes = loop.stop.constant - loop.start.constant
        self._scope[loop.var] = loop.kind is LoopKind.VECTOR
        self.block(loop.body)
        self._forget(count)
        self._lanes = lanes
