"""Builds one kernel: interns its expressions and collects its statements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hlox.hlo import dtypes
from hlox.hlo.dtypes import F32, PRED, S32, S64, DType
from hlox.kernel import ir
from hlox.kernel.index import Index, IndexLike, Var, as_index
from hlox.kernel.ir import Access, Buffer, Expr, LoopKind, Operand, Space, Statement, Variable
from hlox.kernel.target import Target

_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


class Block:
    """A list of statements under construction. Values ordered in it are usable while it is `open`."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.open = True


class Builder:
    """The kernel under construction, by convention called `k`.

    `k.task` numbers the task, or on a GPU the block, and `k.thread` the thread within the block.
    """

    def __init__(self, target: Target, tasks: int = 1, threads: int = 1) -> None:
        self.target = target
        self._task = Var("block" if target.is_gpu else "task", 0, tasks - 1)
        self._thread = Var("thread", 0, threads - 1)
        self.task = self._task.index
        self.thread = self._thread.index
        self.lane: Var | None = None
        self.block = Block()
        self.encodings: dict[tuple[Expr, DType], Expr] = {}
        """The stored bits that a narrow float was decoded from; see `hlox.kernel.narrow`."""
        self._interned: dict[tuple[Any, ...], Expr] = {}
        self._bounded: dict[tuple[Expr, int, int], Var] = {}
        self._tables: dict[tuple[DType, bytes], Buffer] = {}
        self._arguments: list[Buffer] = []
        self._scratch: list[Buffer] = []
        self._parameters: list[Var] = []

    def finish(self, name: str) -> ir.Kernel:
        thread = self._thread if self.target.is_gpu else None
        body, parameters = self.block.statements, tuple(self._parameters)
        return ir.Kernel(name, self._arguments, self._scratch, self._task, thread, body, parameters)

    def parameter(self, name: str, low: int, high: int) -> Index:
        """Adds an integer within these inclusive bounds, for the caller of `invoke` to supply."""
        self._parameters.append(Var(name, low, high))
        return self._parameters[-1].index

    # Buffers

    def argument(self, name: str, dtype: DType, size: int) -> Buffer:
        """Adds an argument after those that the kernel has."""
        self._arguments.append(Buffer(name, dtype, size))
        return self._arguments[-1]

    def scratch(self, name: str, dtype: DType, size: int, space: Space = Space.LOCAL) -> Buffer:
        """Adds local or shared memory. On a CPU it is on the stack, so keep the sum under 1 MB."""
        self._scratch.append(Buffer(name, dtype, size, space))
        return self._scratch[-1]

    def common_scratch(self, name: str, dtype: DType, size: int) -> Buffer:
        """Shared memory to take turns with: asking again in the same way gives the same buffer."""
        found = (x for x in self._scratch if (x.name, x.dtype, x.size) == (name, dtype, size))
        return next(found, None) or self.scratch(name, dtype, size, Space.SHARED)

    @property
    def shared_bytes(self) -> int:
        """The shared memory added so far."""
        return sum(x.size * x.dtype.itemsize for x in self._scratch if x.space is Space.SHARED)

    def table(self, values: np.ndarray[Any, Any]) -> Buffer:
        dtype = dtypes.from_numpy(values.dtype)
        key = (dtype, values.tobytes())
        if key not in self._tables:
            self._tables[key] = Buffer("table", dtype, values.size, Space.TABLE, values.ravel())
            self._scratch.append(self._tables[key])
        return self._tables[key]

    # Pure expressions

    def pure(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
        key = (op, dtype, args, data)
        found = self._interned.get(key)
        if found is None:
            found = self._interned[key] = Expr(self, op, dtype, args, data)
        return found

    def const(self, dtype: DType, value: Any) -> Expr:
        """The nearest float, or the integer wrapped into range."""
        if dtype.is_float:
            with np.errstate(over="ignore"):
                value = float(np.float32(value)) if dtype is F32 else float(value)
            # Python's == would merge the two zeros, and keep NaNs apart.
            key = ("const", dtype, value.hex(), math.copysign(1, value))
            if key not in self._interned:
                self._interned[key] = Expr(self, "const", dtype, (), value)
            return self._interned[key]
        if dtype is PRED:
            return self.pure("const", dtype, (), bool(value))
        offset = 1 << (dtype.bits - 1) if dtype.is_signed else 0
        return self.pure("const", dtype, (), (int(value) + offset) % (1 << dtype.bits) - offset)

    def op(self, op: str, *operands: Operand) -> Expr:
        """An arithmetic, bitwise or comparing primitive. Python numbers take the others' type."""
        dtype, args = self._unify(op, operands)
        if not dtype.is_float and len(args) == 2 and (simpler := self._simplify(op, *args)) is not None:
            return simpler
        if op == "not" and dtype is PRED and args[0].op == "const":
            return self.const(PRED, not args[0].data)
        return self.pure(op, PRED if op in _COMPARISONS else dtype, args)

    def _unify(self, op: str, operands: Sequence[Operand]) -> tuple[DType, tuple[Expr, ...]]:
        types = {operand.dtype for operand in operands if isinstance(operand, Expr)}
        if len(types) != 1:
            raise TypeError(f"{op} needs operands of one type, but got {operands}")
        dtype = types.pop()
        return dtype, tuple([x if isinstance(x, Expr) else self.const(dtype, x) for x in operands])

    def _simplify(self, op: str, a: Expr, b: Expr) -> Expr | None:
        """Identities of integers and predicates that let whole masks and branches go unbuilt."""
        if a.op == "const" and op in ("and", "or", "add", "mul"):
            a, b = b, a
        if b.op != "const":
            return None
        if a.dtype is PRED and op in ("and", "or"):
            return a if b.data == (op == "and") else b
        if b.data == 0 and op in ("add", "sub", "or", "xor", "shl", "shr"):
            return a
        return a if b.data == 1 and op in ("mul", "div") else None

    def eq(self, a: Operand, b: Operand) -> Expr:
        return self.op("eq", a, b)

    def ne(self, a: Operand, b: Operand) -> Expr:
        return self.op("ne", a, b)

    def min(self, a: Operand, b: Operand) -> Expr:
        return self.op("min", a, b)

    def max(self, a: Operand, b: Operand) -> Expr:
        return self.op("max", a, b)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Expr:
        return self.op("fma", a, b, c)

    def select(self, condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
        dtype, (a, b) = self._unify("select", (if_true, if_false))
        if condition.op == "const":
            return a if condition.data else b
        return a if a is b else self.pure("select", dtype, (condition, a, b))

    def cast(self, value: Expr, dtype: DType) -> Expr:
        if value.dtype is dtype:
            return value
        if value.op == "const" and not value.dtype.is_float and not dtype.is_float:
            return self.const(dtype, value.data)
        return self.pure("cast", dtype, (value,))

    def bitcast(self, value: Expr, dtype: DType) -> Expr:
        if value.dtype.bits != dtype.bits:
            raise TypeError(f"cannot bitcast {value.dtype} to {dtype}")
        if value.op == "bitcast":
            value = value.args[0]
        return value if value.dtype is dtype else self.pure("bitcast", dtype, (value,))

    def permute(self, lanes: Sequence[int], *values: Expr) -> Expr:
        """Lane i of the result is lane `lanes[i]` of the values laid end to end."""
        if values[0].op == "const" and all(value is values[0] for value in values):
            return values[0]
        return self.pure("permute", values[0].dtype, values, tuple(lanes))

    def from_lane(self, value: Expr, lane: int = 0) -> Expr:
        return self.pure("lane", value.dtype, (value,), lane)

    def load(
        self, buffer: Buffer, index: IndexLike, mask: Expr | None = None, dtype: DType | None = None
    ) -> Expr:
        """Reads memory that holds still while the value is in use. See `fetch` for the other kind."""
        dtype = dtype or buffer.dtype
        if mask is not None and mask.op == "const":
            if not mask.data:
                return self.const(dtype, 0)
            mask = None
        return self.pure("load", dtype, () if mask is None else (mask,), Access(buffer, as_index(index)))

    # Between indices and expressions

    def value_of(self, index: IndexLike, dtype: DType | None = None) -> Expr:
        """An index as an integer: s32 if that holds it and no type is given."""
        index = as_index(index)
        natural = S32 if index.low >= -(2**31) and index.high < 2**31 else S64
        value = (
            self.const(natural, index.constant)
            if index.is_constant
            else self.pure("index", natural, (), index)
        )
        return self.cast(value, dtype or natural)

    def index_of(self, value: Expr, low: int, high: int) -> Index:
        """An integer as an index. The caller vouches that `low <= value <= high`."""
        if value.op == "const":
            return as_index(value.data)
        if (value, low, high) not in self._bounded:
            self._bounded[value, low, high] = Var("at", low, high, value)
        return self._bounded[value, low, high].index

    def assuming_below(self, index: Index, stop: int) -> Index:
        """The same index with a tighter bound, for use under a condition that guarantees it."""
        return index if index.high < stop else self.index_of(self.value_of(index), index.low, stop - 1)

    def less(self, a: IndexLike, b: IndexLike) -> Expr:
        """`a < b`; a constant where the bounds decide it."""
        gap = as_index(a) - b
        if gap.high < 0 or gap.low >= 0:
            return self.const(PRED, gap.high < 0)
        if self.lane is not None and gap.stride(self.lane) in (1, -1):
            # A boundary that falls between two vectors gives a uniform condition.
            coarse = gap // (self.lane.high + 1)
            gap = gap if self.lane in coarse.variables else coarse
        return self.value_of(gap) < 0

    def equal(self, a: IndexLike, b: IndexLike) -> Expr:
        gap = as_index(a) - b
        if gap.is_constant or gap.high < 0 or gap.low > 0:
            return self.const(PRED, gap.low == gap.high == 0)
        return self.eq(self.value_of(gap), 0)

    def within(self, index: IndexLike, start: IndexLike, stop: IndexLike) -> Expr:
        return ~self.less(index, start) & self.less(index, stop)

    def smaller(self, a: IndexLike, b: IndexLike) -> Index:
        a, b = as_index(a), as_index(b)
        if (a - b).high <= 0:
            return a
        if (a - b).low >= 0:
            return b
        value = self.min(self.value_of(a, S64), self.value_of(b, S64))
        return self.index_of(value, min(a.low, b.low), min(a.high, b.high))

    def larger(self, a: IndexLike, b: IndexLike) -> Index:
        return -self.smaller(-a, -b)

    # Statements

    def emit(self, statement: Statement) -> None:
        self.block.statements.append(statement)

    def let(self, value: Expr) -> Expr:
        """Computes a value here: before a store that would change it, or ahead of a loop."""
        if value.op not in ir.ORDERED:
            self.emit(ir.Let(value))
        return value

    def ordered(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
        value = Expr(self, op, dtype, args, data)
        self.emit(ir.Let(value))
        return value

    def fetch(
        self, buffer: Buffer, index: IndexLike, mask: Expr | None = None, dtype: DType | None = None
    ) -> Expr:
        """Reads memory as it is at this point of the kernel."""
        load = self.load(buffer, index, mask, dtype)
        return load if load.op == "const" else self.ordered("fetch", load.dtype, load.args, load.data)

    def store(self, buffer: Buffer, index: IndexLike, value: Expr, *, streaming: bool = False) -> None:
        buffer.written = True
        self.emit(ir.Store(Access(buffer, as_index(index)), value, streaming))

    def prefetch(self, buffer: Buffer, index: IndexLike) -> None:
        self.emit(ir.Prefetch(Access(buffer, as_index(index))))

    def atomic(self, operation: str, buffer: Buffer, index: IndexLike, *operands: Expr) -> Expr:
        buffer.written = True
        return self.ordered(
            "atomic", operands[0].dtype, operands, (Access(buffer, as_index(index)), operation)
        )

    def shuffle(self, value: Expr, source: Expr) -> Expr:
        return self.ordered("shuffle", value.dtype, (value, source))

    def invoke(self, kernel: ir.Kernel, accesses: Sequence[Access], *parameters: IndexLike) -> None:
        for access, argument in zip(accesses, kernel.arguments, strict=True):
            access.buffer.written |= argument.written
        self.emit(ir.Invoke(kernel, tuple(accesses), tuple(map(as_index, parameters))))

    def ballot(self, vote: Expr) -> Expr:
        return self.ordered("ballot", dtypes.U32, (vote,))

    def barrier(self) -> None:
        self.emit(ir.Barrier())

    def grid_barrier(self) -> None:
        self.emit(ir.GridBarrier())

    def fence(self) -> None:
        self.emit(ir.Fence())

    def variable(self, name: str, initial: Expr, *, uniform: bool = False) -> Variable:
        """Declares a variable. Within a vector loop it has a value for each lane, unless `uniform`."""
        variable = Variable(name, initial.dtype, self.lane is not None and not uniform)
        self.emit(ir.Assign(variable, initial, declares=True))
        return variable

    def read(self, variable: Variable) -> Expr:
        return self.ordered("read", variable.dtype, (), variable)

    def assign(self, variable: Variable, value: Expr) -> None:
        self.emit(ir.Assign(variable, value))

    @contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        """Collects statements in a list of their own."""
        outer, inner = self.block, Block()
        self.block = inner
        try:
            yield inner.statements
        finally:
            self.block, inner.open = outer, False

    @contextmanager
    def loop(
        self, stop: IndexLike, name: str = "i", *, start: IndexLike = 0, kind: LoopKind = LoopKind.SERIAL
    ) -> Iterator[Index]:
        """A loop over `range(start, stop)`. One that is known to run once leaves no trace."""
        start, stop = as_index(start), as_index(stop)
        trips = stop - start
        if trips.low == trips.high == 1:
            yield start
            return
        var = Var(name, start.low, max(start.low, stop.high - 1))
        with self.nested() as body:
            yield var.index
        if trips.high > 0 and body:
            self.emit(ir.Loop(var, start, stop, kind, body))

    @contextmanager
    def vector(self, lanes: int) -> Iterator[Index]:
        """A vector loop, giving the lane number. With one lane it is plain scalar code."""
        if lanes == 1:
            yield as_index(0)
            return
        if self.lane is not None:
            raise ValueError("vector loops do not nest")
        lane = self.lane = Var("lane", 0, lanes - 1)
        try:
            with self.nested() as body:
                yield lane.index
        finally:
            self.lane = None
        self.emit(ir.Loop(lane, as_index(0), as_index(lanes), LoopKind.VECTOR, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition.op == "const" and condition.data:
            yield
            return
        with self.nested() as body:
            yield
        if condition.op != "const" and body:
            self.emit(ir.If(condition, body))

    def branch(self, condition: Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        if condition.op == "const":
            (then if condition.data else otherwise)()
            return
        with self.nested() as first:
            then()
        with self.nested() as second:
            otherwise()
        self.emit(ir.If(condition, first, second))

    @contextmanager
    def repeat(self, test: Callable[[], Expr]) -> Iterator[None]:
        """A while loop. `test` builds the condition, which is computed anew before each iteration."""
        with self.nested() as head:
            condition = test()
            with self.nested() as body:
                yield
        self.emit(ir.While(head, condition, body))
