"""The pure operations of kernel IR that touch no memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from hlox.hlo.dtypes import BF16, PRED, DType
from hlox.hlo.ir import post_order
from hlox.kernel.ir import Expr
from hlox.kernel.llvm.clamps import hidden_bound, may_compare
from hlox.kernel.llvm.code import SCALARS, Code, Value, constant, integer, integers

Rule = Callable[..., Value]
"""Takes the code, the expression, and the values of its arguments."""

RULES: dict[str, Rule] = {}


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _fold(function: Callable[[int, int], int], a: Value, b: Value) -> Value | None:
    """A predicate from two constants. Knowing a mask is what turns a masked access into a plain one."""
    if not (a.known and b.known):
        return None
    lanes = max(a.lanes, b.lanes)
    return integers("i1", list(map(function, a.known * (lanes // a.lanes), b.known * (lanes // b.lanes))))


@_rule("const")
def _const(code: Code, expr: Expr) -> Value:
    return constant(expr.dtype, expr.data)


@_rule("add", "sub", "mul")
def _ring(code: Code, expr: Expr, a: Value, b: Value) -> Value:
    return code.binary("f" + expr.op if expr.dtype.is_float else expr.op, a, b)


@_rule("div", "rem")
def _divide(code: Code, expr: Expr, a: Value, b: Value) -> Value:
    if expr.dtype.is_float:
        return code.binary("fdiv", a, b)
    if expr.dtype.bits <= 32 and max(a.lanes, b.lanes) > 1 and not b.known and not code.is_gpu:
        quotient = _divide_as_floats(code, expr.dtype, a, b)
        return quotient if expr.op == "div" else code.binary("sub", a, code.binary("mul", quotient, b))
    if code.mask is not None and b.lanes > 1:
        b = code.select(code.mask, b, integer(b.scalar, 1))
    elif code.mask is not None and a.lanes > 1 and not b.known:
        a = code.select(code.mask, a, integer(a.scalar, 0))
    return code.binary(("s" if expr.dtype.is_signed else "u") + expr.op, a, b, may_trap=True)


def _divide_as_floats(code: Code, dtype: DType, a: Value, b: Value) -> Value:
    """No CPU divides vectors of integers. These floats are wide enough never to round up to a whole quotient."""
    real, sign = "double" if dtype.bits > 16 else "float", "s" if dtype.is_signed else "u"
    x, y = (code.convert(f"{sign}itofp", value, real) for value in (a, b))
    ratio = code.binary("fdiv", x, y)
    return code.unary("freeze", code.convert(f"fpto{sign}i", ratio, a.scalar))


@_rule("neg")
def _negate(code: Code, expr: Expr, a: Value) -> Value:
    return code.unary("fneg", a) if expr.dtype.is_float else code.binary("sub", integer(a.scalar, 0), a)


@_rule("abs")
def _abs(code: Code, expr: Expr, a: Value) -> Value:
    if expr.dtype.is_float:
        return code.intrinsic("fabs", a)
    return code.intrinsic("abs", a, flags=", i1 false") if expr.dtype.is_signed else a


def _pick(code: Code, comparison: str, a: Value, b: Value) -> Value:
    return code.select(code.order(comparison, a, b), a, b)


@_rule("min", "max")
def _min_max(code: Code, expr: Expr, a: Value, b: Value) -> Value:
    if expr.dtype.is_float:
        return _pick(code, "olt" if expr.op == "min" else "ogt", a, hidden_bound(code, b))
    return code.intrinsic(("s" if expr.dtype.is_signed else "u") + expr.op, a, b)


@_rule("minimum", "maximum")
def _extremum(code: Code, expr: Expr, a: Value, b: Value) -> Value:
    """Arm and NVIDIA have the instruction. x86's gives its second operand for NaNs and for two zeros."""
    if not code.is_x86:
        return code.intrinsic(expr.op, a, b)
    is_maximum = expr.op == "maximum"
    comparison = "ogt" if is_maximum else "olt"
    for bound, fixed, other in ((expr.args[0], a, b), (expr.args[1], b, a)):
        if bound.op == "const" and not math.isnan(bound.data):
            if bound.data != 0:
                return _pick(code, comparison, fixed, other)
            if (math.copysign(1, bound.data) > 0) == is_maximum:  # This zero wins against the other.
                return _pick(code, comparison[:2] + "e", fixed, other)
            # LLVM would make that of this one too, in moving a conversion past it.
            return _pick(code, comparison, code.fence(fixed), other)
    # Taken both ways round, the results differ only for a NaN or opposite zeros. Or-ing their bits keeps
    # a NaN and prefers -0, so only the maximum's sign needs more. AVX-512 does that in one instruction.
    bits = f"i{expr.dtype.bits}"
    first = code.convert("bitcast", _pick(code, comparison, a, b), bits)
    second = code.convert("bitcast", _pick(code, comparison, b, a), bits)
    merged = code.binary("or", first, second)
    if is_maximum:
        magnitude = code.binary("and", merged, integer(bits, 2 ** (expr.dtype.bits - 1) - 1))
        merged = code.binary("or", magnitude, code.binary("and", first, second))
    return code.convert("bitcast", merged, a.scalar)


_INTRINSICS = {"rint": "roundeven", "popcount": "ctpop"}


@_rule("fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "popcount")
def _intrinsic(code: Code, expr: Expr, *values: Value) -> Value:
    if expr.op == "fma" and not expr.dtype.is_float:
        return code.binary("add", code.binary("mul", values[0], values[1]), values[2])
    return code.intrinsic(_INTRINSICS.get(expr.op, expr.op), *values)


@_rule("dot-pairs", "dot-bytes")
def _dot_parts(code: Code, expr: Expr, a: Value, b: Value, total: Value) -> Value:
    part, count = ("i8", 4) if expr.op == "dot-bytes" else ("bfloat" if expr.dtype.is_float else "i16", 2)
    lanes = code.lanes
    total, *words = (code.splat(value, lanes) for value in (total, a, b))
    x, y = (
        code.pure(f"bitcast {w} to <{count * lanes} x {part}>", part, count * lanes, w.depth) for w in words
    )

    def call(name: str, *values: Value) -> Value:
        text = f"call {total.type} @llvm.x86.{name}({', '.join(map(str, values))})"
        return code.pure(text, total.scalar, lanes, max(value.depth for value in values))

    if part == "i16":
        return code.binary("add", total, call({8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes], x, y))
    return call(f"{'avx512.vpdpbusd' if part == 'i8' else 'avx512bf16.dpbf16ps'}.{32 * lanes}", total, x, y)


_APPROXIMATIONS = {"exp2": "ex2.approx.ftz.f", "reciprocal": "rcp.approx.ftz.f", "rsqrt": "rsqrt.approx.f"}


@_rule("approximate")
def _approximate(code: Code, expr: Expr, a: Value) -> Value:
    name = "nvvm." + _APPROXIMATIONS[expr.data]
    return code.assemble([code.intrinsic(name, code.extract(a, lane)) for lane in range(a.lanes)])


@_rule("clz")
def _leading_zeros(code: Code, expr: Expr, a: Value) -> Value:
    return code.intrinsic("ctlz", a, flags=", i1 false")


@_rule("and", "or", "xor")
def _bitwise(code: Code, expr: Expr, a: Value, b: Value) -> Value:
    if expr.dtype is PRED:
        if folded := _fold(getattr(operator, f"__{expr.op}__"), a, b):
            return folded
        for fixed, other in ((a, b), (b, a)):
            if fixed.known and fixed.lanes == 1 and expr.op != "xor":
                return other if fixed.known[0] == (expr.op == "and") else fixed
    return code.binary(expr.op, a, b)


def invert(code: Code, mask: Value) -> Value:
    true = integer("i1", 1)
    return _fold(operator.xor, mask, true) or code.binary("xor", mask, true)


@_rule("not")
def _not(code: Code, expr: Expr, a: Value) -> Value:
    return invert(code, a) if expr.dtype is PRED else code.binary("xor", a, integer(a.scalar, -1))


@_rule("shl", "shr")
def _shift(code: Code, expr: Expr, a: Value, b: Value) -> Value:
    if code.is_gpu and b.scalar == "i64" and not b.known:
        # LLVM would drop a test that the count is below 64, since PTX makes it too, but on the low half alone.
        b = code.resize(code.opaque(code.resize(b, "i32")), "i64", signed=False)
    shifted = code.binary("shl" if expr.op == "shl" else "ashr" if expr.dtype.is_signed else "lshr", a, b)
    in_range = b.known and all(0 <= count < expr.dtype.bits for count in b.known)
    return shifted if in_range else code.unary("freeze", shifted)


@_rule("lt", "le", "eq", "ne")
def _compare(code: Code, expr: Expr, a: Value, b: Value) -> Value:
    op, dtype = expr.op, expr.args[0].dtype
    if dtype.is_float and op in ("lt", "le"):
        return code.order(f"o{op}", a, b)
    if dtype.is_float:
        return code.binary("fcmp une" if op == "ne" else "fcmp oeq", a, b, "i1")
    sign = "" if op in ("eq", "ne") else "s" if dtype.is_signed else "u"
    return _fold(getattr(operator, op), a, b) or code.binary(f"icmp {sign}{op}", a, b, "i1")


@_rule("select")
def _select(code: Code, expr: Expr, condition: Value, a: Value, b: Value) -> Value:
    test, first, second = expr.args
    if may_compare(test, second):
        b = hidden_bound(code, b)
    elif may_compare(test, first):
        a = hidden_bound(code, a)
    return code.select(condition, a, b)


@_rule("cast")
def _cast(code: Code, expr: Expr, a: Value) -> Value:
    source, dtype, scalar = expr.args[0].dtype, expr.dtype, SCALARS[expr.dtype]
    if dtype is PRED:
        return code.binary("fcmp une" if source.is_float else "icmp ne", a, constant(source, 0), "i1")
    if source.is_float and dtype.is_float:
        return code.convert("fpext" if dtype.bits > source.bits else "fptrunc", a, scalar)
    if source.is_float:
        return code.unary("freeze", code.convert("fptosi" if dtype.is_signed else "fptoui", a, scalar))
    if dtype.is_float:
        return code.convert("sitofp" if source.is_signed else "uitofp", a, scalar)
    if a.known:
        return integers(scalar, [_wrapped(lane, dtype) for lane in a.known])
    return code.resize(a, scalar, signed=source.is_signed)


def _wrapped(value: int, dtype: DType) -> int:
    offset = 1 << (dtype.bits - 1) if dtype.is_signed else 0
    return (value + offset) % (1 << dtype.bits) - offset


@_rule("bitcast")
def _bitcast(code: Code, expr: Expr, a: Value) -> Value:
    if a.known and expr.dtype.is_integer:
        return integers(SCALARS[expr.dtype], [_wrapped(lane, expr.dtype) for lane in a.known])
    if PRED in (expr.dtype, expr.args[0].dtype):
        return code.resize(a, SCALARS[expr.dtype], signed=False)
    return code.convert("bitcast", a, SCALARS[expr.dtype])


@_rule("widen")
def _widen(code: Code, expr: Expr, a: Value) -> Value:
    if expr.data is BF16:
        wide = code.binary("shl", code.resize(a, "i32", signed=False), integer("i32", 16))
        return code.convert("bitcast", wide, "float")
    half = code.convert("bitcast", a, "half")
    if BF16 in code.target.conversions and _may_hold_a_bfloat(expr.args[0]):
        half = code.fence(half)  # LLVM aborts on comparing 0 with a half that it has traced back to a bfloat.
    return code.convert("fpext", half, "float")


def _may_hold_a_bfloat(bits: Expr) -> bool:
    sources = post_order([bits], lambda expr: [x for x in expr.args if x.dtype.is_integer])
    return any(expr.op == "read" or (expr.op == "narrow" and expr.data is BF16) for expr in sources)


@_rule("narrow")
def _narrow(code: Code, expr: Expr, a: Value) -> Value:
    return code.convert(
        "bitcast", code.convert("fptrunc", a, "bfloat" if expr.data is BF16 else "half"), "i16"
    )


@_rule("permute")
def _permute(code: Code, expr: Expr, *values: Value) -> Value:
    if code.lanes == 1:
        return values[int(expr.data[0])]
    sources = [code.splat(value, code.lanes) for value in values]
    if code.is_x86 and expr.dtype.is_float:
        # LLVM searches a network of shuffles for a shorter one, in time exponential in its depth.
        sources = [
            code.fence(source) if argument.op == "permute" else source
            for argument, source in zip(expr.args, sources)
        ]
    return code.shuffle(sources, expr.data)


@_rule("lane")
def _lane(code: Code, expr: Expr, a: Value) -> Value:
    return code.extract(a, expr.data)
