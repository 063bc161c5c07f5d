"""Programs of many short, exact formulas, on every triple of an integer type's edge values.

They test the peephole rules of LLVM and of NVIDIA's assembler, which a large program meets only now and then.
One in three is compiled as `strict`, and so can have float arithmetic too.
"""

import numpy as np

from hlox.hlo import Module, Shape, dtypes
from hlox.hlo.dtypes import BF16, F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64
from hlox.passes.dead_code import remove_dead_code
from support.fuzz.check import Case
from support.fuzz.edges import INTEGER_OPS
from support.fuzz.program import Program

TYPES = (S8, S16, S16, S32, S32, S32, S64, U8, U16, U32, U64)
FLOATS = (F32, F32, F64, F16, BF16)
DIRECTIONS = ("LT", "LE", "EQ", "NE", "GE", "GT")
FORMULAS = 40
BOUNDS = (0.0, 0.0, 1.0, 2.0, 0.5, 127.0, 128.0, 255.0, 32768.0, np.inf)
"""A float formula's constants are one of these and its negative, since many rules need to see a constant twice."""
COMMON_OPS = ("add", "subtract", "maximum", "minimum")
EXACT_UNARY_OPS = ("negate", "abs", "sign", "floor", "ceil", "round-nearest-even", "round-nearest-afz")
ROUNDED_OPS = ("add", "add", "subtract", "subtract", "multiply", "multiply", "multiply", "divide", "sqrt")


class Formulas(Program):
    def __init__(self, seed):
        super().__init__(np.random.default_rng(seed), 1)
        self.strict = seed % 3 == 2


def edge_values(dtype):
    """Twelve values: the ends of the type, signed or not, small numbers, and one of mixed bits."""
    top = 1 << dtype.bits - 1
    values = [0, 1, 2, 7, dtype.bits - 1, -1, -3, top, top + 1, top - 1, top >> 1, 0x5DEECE66D1234A9B]
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype.numpy)


def generate_formulas(seed):
    p = Formulas(seed)
    dtype = p.choose(TYPES)
    arguments = [grid.ravel() for grid in np.meshgrid(*[edge_values(dtype)] * 3)]
    leaves = [p.b.parameter(Shape(dtype, argument.shape)) for argument in arguments]
    results = [_integer(p, leaves, p.choose((dtype, dtype, *TYPES[::3])), 4) for _ in range(FORMULAS)]
    entry = p.b.finish(p.b.tuple(*results))
    remove_dead_code(entry)
    module = Module(f"formulas_{seed}", entry)
    return Case(str(module), arguments, [0] * FORMULAS, {"donate": (), "strict": p.strict})


def _integer(p, leaves, dtype, depth):
    b = p.b

    def operand(dtype=dtype):
        return _integer(p, leaves, dtype, depth - p.choose((1, 1, 2)))

    def operand_or_constant():
        if p.chance(0.7):
            return operand()
        return b.broadcast(b.constant(np.asarray(p.choose(edge_values(dtype)))), leaves[0].shape.dims)

    if depth <= 0:
        return b.convert(p.choose(leaves), dtype)
    match p.integer(0, 14):
        case 0 | 1:
            return b.op(p.choose(("negate", "negate", "abs") if dtype.is_signed else ("negate",)), operand())
        case 2:
            own = ("sign",) if dtype.is_signed else ()
            return b.op(p.choose(("not", "not", "popcnt", "count-leading-zeros", *own)), operand())
        case 3 | 4:
            x, y = operand(), operand_or_constant()
            test = b.compare(p.choose(DIRECTIONS), x, y)
            if p.chance(0.3):
                return b.convert(test, dtype)
            return b.select(test, *p.shuffled([p.choose((x, y)), operand_or_constant()]))
        case 5:
            return b.convert(operand(p.choose(TYPES)), dtype)
        case 6:
            return b.op("clamp", operand_or_constant(), operand(), operand_or_constant())
        case 7 | 8:
            x = _float(p, leaves, p.choose(FLOATS), depth, p.choose(BOUNDS))
            return b.convert(_bits_unless_nan(b, x) if p.chance(0.5) else x, dtype)
        case 9:
            test = _test(p, leaves, depth - 1)
            return (
                b.convert(test, dtype) if p.chance(0.4) else b.select(test, operand(), operand_or_constant())
            )
        case 10:
            real = p.choose(FLOATS)
            x = _chosen(p, leaves, real, depth, p.choose(BOUNDS))
            return b.convert(_bitcast(b, x, dtypes.signed(real.bits)), dtype)
    opcode = p.choose(COMMON_OPS if p.chance(0.4) else INTEGER_OPS)
    return b.op(opcode, *p.shuffled([operand(), operand_or_constant()]))


def _float(p, leaves, dtype, depth, bound):
    """Has no op that hlox may round in its own way, and none that shows a NaN's bits."""
    b = p.b

    def operand(dtype=dtype):
        return _float(p, leaves, dtype, depth - 1, bound)

    def operand_or_constant():
        if p.chance(0.4):
            return operand()
        return _bound(p, leaves, dtype, bound)

    if depth <= 0 or p.chance(0.15):
        if p.chance(0.3):
            return b.convert(_integer(p, leaves, p.choose(TYPES), depth - 1), dtype)
        return _bitcast(b, _integer(p, leaves, dtypes.signed(dtype.bits), depth - 1), dtype)
    if p.strict and p.chance(0.4):
        opcode, x = p.choose(ROUNDED_OPS), operand()
        if opcode == "sqrt":
            return b.op(opcode, x)
        return b.op(opcode, *p.shuffled([x, x if p.chance(0.2) else operand_or_constant()]))
    match p.integer(0, 9):
        case 0 | 1:
            return b.op(p.choose(EXACT_UNARY_OPS), operand())
        case 2 | 3 | 4:
            x, y = operand(), operand_or_constant()
            test = b.compare(p.choose(DIRECTIONS), x, y)
            if p.chance(0.2):
                other = b.compare(p.choose(DIRECTIONS), x, p.choose((x, y, operand_or_constant())))
                test = b.op(p.choose(("and", "or", "xor")), test, other)
            return b.select(test, *p.shuffled([x, y if p.chance(0.7) else operand_or_constant()]))
        case 5:
            return b.convert(operand(p.choose(FLOATS)), dtype)
        case 6:
            test = _test(p, leaves, depth - 1)
            if p.chance(0.3):
                return b.convert(test, dtype)
            return b.select(test, operand_or_constant(), operand_or_constant())
        case 7:
            return b.op("clamp", operand_or_constant(), operand(), operand_or_constant())
    return b.op(p.choose(("maximum", "minimum")), *p.shuffled([operand(), operand_or_constant()]))


def _chosen(p, leaves, dtype, depth, bound):
    """A float that has only been selected, and so has kept every bit, even of a NaN."""
    b = p.b
    if depth <= 1 or p.chance(0.2):
        return _bitcast(b, _integer(p, leaves, dtypes.signed(dtype.bits), depth - 1), dtype)

    def operand_or_constant():
        return (
            _chosen(p, leaves, dtype, depth - 2, bound) if p.chance(0.3) else _bound(p, leaves, dtype, bound)
        )

    x, y = _chosen(p, leaves, dtype, depth - 1, bound), operand_or_constant()
    test = b.compare(p.choose(DIRECTIONS), *p.shuffled([x, y]))
    if p.chance(0.2):
        other = b.compare(p.choose(DIRECTIONS), x, p.choose((x, operand_or_constant())))
        test = b.op(p.choose(("and", "or", "xor")), test, other)
    return b.select(test, *p.shuffled([x, y if p.chance(0.7) else operand_or_constant()]))


def _bound(p, leaves, dtype, bound):
    value = np.asarray(bound if p.chance(0.8) else -bound, dtype.numpy)
    return p.b.broadcast(p.b.constant(value), leaves[0].shape.dims)


def _bitcast(b, x, dtype):
    return b.op("bitcast-convert", x, shape=x.shape.with_dtype(dtype))


def _test(p, leaves, depth):
    """A condition on values of any type, which have nothing to do with those that it chooses between."""
    b = p.b
    if depth > 0 and p.chance(0.25):
        return b.op(p.choose(("and", "or", "xor")), _test(p, leaves, depth - 1), _test(p, leaves, depth - 1))
    if p.chance(0.4):
        dtype = p.choose(TYPES)
        x, fixed = _integer(p, leaves, dtype, depth - 1), p.choose(edge_values(dtype))
    else:
        dtype, bound = p.choose(FLOATS), p.choose(BOUNDS)
        x, fixed = _float(p, leaves, dtype, depth, bound), p.choose((bound, -bound))
        if p.chance(0.15):
            return b.op("is-finite", x)
    y = b.broadcast(b.constant(np.asarray(fixed, dtype.numpy)), x.shape.dims)
    return b.compare(p.choose(DIRECTIONS), x, y if p.chance(0.7) else b.convert(p.choose(leaves), dtype))


def _bits_unless_nan(b, x):
    """Tells apart the two zeros, and a NaN from either, as a conversion does not."""
    bits = _bitcast(b, x, dtypes.signed(x.shape.dtype.bits))
    one = b.broadcast(b.constant(np.ones((), bits.shape.dtype.numpy)), x.shape.dims)
    return b.select(b.compare("EQ", x, x), bits, one)
