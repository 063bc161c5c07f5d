"""Programs that LLVM or NVIDIA's assembler would get wrong for the GPU."""

import re

import numpy as np
import pytest

import hlox
from hlox.compiler import describe
from hlox.kernel.ptx_repairs import repaired
from support.gpu import assemble, on_both, parse


def case(kind, steps, argument, wanted):
    """`steps` make `y` from `x` and its reverse, `r`. T is their shape, and `one` is full of ones."""
    body = f"""
      x = T parameter(0)
      r = T reverse(x), dimensions={{0}}
      scalar = {kind}[] constant(1)
      one = T broadcast(scalar), dimensions={{}}
      {steps.replace("; ", chr(10))}"""
    return re.sub(r"\bT\b", f"{kind}[3]", body), argument, wanted


def sign_of_absolute(bits):
    return case(f"s{bits}", "a = T abs(x); ROOT y = T sign(a)", [-(2 ** (bits - 1)), -5, 0], [-1, 1, 0])


def extremum_of_negations(opcode, argument, wanted):
    steps = f"a = T negate(x); b = T negate(r); c = T multiply(x, x); d = T {opcode}(a, b); ROOT y = T {opcode}(d, c)"
    return case("s32", steps, argument, wanted)


def truth_as_float(bits):
    steps = f"""p = pred[3] compare(x, r), direction=NE; a = T convert(p); b = f{bits}[3] bitcast-convert(a)
      c = f{bits}[3] floor(b); d = f{bits}[3] sign(c); ROOT y = T convert(d)"""
    return case(f"s{bits}", steps, [1, 2, 3], [0, 0, 0])


def bits_of_truth():
    steps = """p = pred[3] compare(x, one), direction=GT; q = pred[3] compare(r, one), direction=GT
      t = pred[3] or(p, q); a = f32[3] convert(t); b = T bitcast-convert(a); ROOT y = u64[3] convert(b)"""
    return case("s32", steps, [-5, -3, 2], [0x3F800000, 0, 0x3F800000])


def low_bits_of_float(bits, kept):
    """3.0 has no bit set in its lower half."""
    steps = f"a = T add(x, x); b = s{bits}[3] bitcast-convert(a); ROOT y = u{kept}[3] convert(b)"
    return case(f"f{bits}", steps, [1.5, 0, 1.5], [0, 0, 0])


def shift_by_float():
    steps = """a = s32[3] convert(x); b = f32[3] bitcast-convert(a); c = f32[3] add(b, b)
      d = s32[3] bitcast-convert(c); e = T convert(d); ROOT y = T shift-left(one, e)"""
    return case("s64", steps, [1, 0, 20], [4, 1, 2**40])


def order_of_magnitude(steps, direction, bound):
    steps += f"; k = f32[] constant({bound}); b = T broadcast(k), dimensions={{}}"
    steps += f"; ROOT y = pred[3] compare(a, b), direction={direction}"
    return case("f32", steps, [np.nan, -3, 0], [False, True, True])


def saturation(kind):
    steps = """zero = T subtract(one, one); p = pred[3] compare(x, one), direction=LT; a = T select(p, x, one)
      q = pred[3] compare(a, zero), direction=GT; ROOT y = T select(q, a, zero)"""
    return case(kind, steps, [np.nan, -3, 0.5], [1, 0, 0.5])


def one_or_negative_zero(sign):
    """The maximum is a float op that reads the choice, and keeps it."""
    steps = f"""k = f32[] constant({sign}1); a = T broadcast(k), dimensions={{}}
      z = f32[] constant(-0); b = T broadcast(z), dimensions={{}}; p = pred[3] compare(x, r), direction=GT
      c = T select(p, a, b); d = T maximum(c, x); ROOT y = s32[3] bitcast-convert(d)"""
    return case("f32", steps, [-2, -3, -4], bits_of(f"{sign}1", -0.0, -0.0))


def narrow_choice_of_zero(kind):
    steps = f"""k = {kind}[] constant(0); zero = T broadcast(k), dimensions={{}}
      p = pred[3] compare(x, zero), direction=LT; a = T select(p, x, zero)
      ROOT y = f32[3] convert(a)"""
    return case(kind, steps, [-0.0, -2, 5], [0, -2, 0])


def chosen_nan(direction, bound, wanted):
    """The argument has the bits of a NaN, of 8.0 and of -8.0."""
    steps = f"""a = f32[3] bitcast-convert(x); k = f32[] constant({bound}); b = f32[3] broadcast(k), dimensions={{}}
      p = pred[3] compare(a, b), direction={direction}; c = f32[3] select(p, b, a); ROOT y = T bitcast-convert(c)"""
    return case("s32", steps, [-7, *bits_of(8, -8)], [-7, *bits_of(*wanted)])


def sign_bit_of_nan(bits, opcode, mask, wanted):
    """-3 and -7 are NaNs, so the second is always chosen."""
    steps = f"""a = f{bits}[3] bitcast-convert(x); b = f{bits}[3] bitcast-convert(r)
      p = pred[3] compare(a, b), direction=LT; c = f{bits}[3] select(p, a, b); d = T bitcast-convert(c)
      k = s{bits}[] constant({mask}); m = T broadcast(k), dimensions={{}}; ROOT y = T {opcode}(d, m)"""
    return case(f"s{bits}", steps, [-3, 5, -7], wanted)


def bits_of(*floats):
    return np.float32(floats).view(np.int32).tolist()


def low_bits_of_extremum(opcode, wanted):
    """The fault shows only beside a division like this one, which gives -1."""
    steps = f"""a = f64[3] bitcast-convert(x); k = f64[] constant(2); b = f64[3] broadcast(k), dimensions={{}}
      c = f64[3] {opcode}(a, b); d = T bitcast-convert(c); e = s16[3] convert(d); f = s16[3] multiply(e, e)
      z = f64[] constant(-0); zero = f64[3] broadcast(z), dimensions={{}}; g = f64[3] convert(r)
      p = pred[3] compare(x, one), direction=GT; h = f64[3] select(p, g, zero); i = f64[3] negate(g)
      j = f64[3] divide(h, i); l = s16[3] convert(j); ROOT y = s16[3] add(f, l)"""
    return case("s64", steps, [3, 2**62 + 5, 7], wanted)


CHOSEN_NANS = {
    "NaN beside a cap of 0": chosen_nan("GT", 0, [0, -8]),
    "NaN beside a cap of 6": chosen_nan("GT", 6, [6, -8]),
    "NaN beside a floor of -2": chosen_nan("LE", -2, [8, -2]),
}
SIGN_BITS = {
    f"{opcode} of an f{bits} NaN's sign": sign_bit_of_nan(bits, opcode, mask, wanted)
    for bits, top in [(32, 2**31), (64, 2**63)]
    for opcode, mask, wanted in [
        ("xor", -top, [top - 7, 5 - top, top - 3]),
        ("and", top - 1, [top - 7, 5, top - 3]),
        ("or", -top, [-7, 5 - top, -3]),
    ]
}
EXTREMA = {
    "low bits of a minimum": low_bits_of_extremum("minimum", [8, -1, 48]),
    "low bits of a maximum": low_bits_of_extremum("maximum", [-1, 24, -1]),
}
LOW_BITS = {
    f"low {kept} bits of f{bits}": low_bits_of_float(bits, kept)
    for bits, kept in [(16, 8), (32, 8), (32, 16), (64, 8), (64, 32)]
}
ORDERINGS = {
    "magnitude at least 0": order_of_magnitude("a = T abs(x)", "GE", 0),
    "magnitude above -1": order_of_magnitude("a = T abs(x)", "GT", -1),
    "negated magnitude below 2": order_of_magnitude("m = T abs(x); a = T negate(m)", "LT", 2),
    "sum of magnitudes at least 0": order_of_magnitude("m = T abs(x); a = T add(m, one)", "GE", 0),
}
SATURATIONS = {f"saturation of {kind}": saturation(kind) for kind in ("f16", "bf16", "f32", "f64")}
NARROW_ZEROS = {f"choice of zero in {kind}": narrow_choice_of_zero(kind) for kind in ("f16", "bf16")}
TRUTHS = {
    **{f"truth as f{bits}": truth_as_float(bits) for bits in (16, 32)},
    "bits of a true float": bits_of_truth(),
}
CASES = {
    **CHOSEN_NANS,
    **SIGN_BITS,
    **EXTREMA,
    **TRUTHS,
    **NARROW_ZEROS,
    **LOW_BITS,
    **ORDERINGS,
    **SATURATIONS,
    **{f"{sign}1 or -0": one_or_negative_zero(sign) for sign in "+-"},
    "bf16 read as f16": case(
        "bf16",
        """a = T multiply(x, r); b = f16[3] bitcast-convert(a); k = f16[] constant(0)
          c = f16[3] broadcast(k), dimensions={}; ROOT y = pred[3] compare(b, c), direction=EQ""",
        [0, 2, 3],
        [True, False, True],
    ),
    "choice by a magnitude": case(
        "f32",
        """a = T abs(x); b = T negate(one); p = pred[3] compare(a, b), direction=GT
          ROOT y = T select(p, one, r)""",
        [np.nan, -3, 5],
        [5, 1, 1],
    ),
    "shift by a float's bits": shift_by_float(),
    "widened quotient": case(
        "s64",
        """a = u32[3] convert(x); b = u16[3] convert(a); c = u32[3] convert(b); k = u32[] constant(7)
          d = u32[3] broadcast(k), dimensions={}; e = u32[3] divide(c, d); f = T convert(e)
          ROOT y = T subtract(f, r)""",
        [0, 2**32, 70],
        [-70, -(2**32), 10],
    ),
    **{f"absolute of {bits} bits": sign_of_absolute(bits) for bits in (16, 32, 64)},
    "widened negation": case("s16", "a = T negate(x); ROOT y = s32[3] convert(a)", [-32768, 5, 0], [-32768, -5, 0]),
    "shifted negation": case(
        "s32",
        "k = T constant({31, 31, 31}); a = T negate(x); b = T shift-right-arithmetic(a, k); ROOT y = T add(b, r)",
        [1, 0, -7],
        [-8, 0, 1],
    ),
    "maximum": extremum_of_negations("maximum", [1, 2, -9], [9, 4, 81]),
    "minimum": extremum_of_negations("minimum", [1, 2, 9], [-9, -2, -9]),
    "short maximum": case(
        "u8",
        "a = T add(x, x); b = T divide(one, a); ROOT y = T divide(one, b)",
        [8, 0, 3],
        [255, 0, 255],
    ),
    "wide count": case(
        "s64",
        "a = T shift-right-arithmetic(one, x); b = T shift-left(r, x); ROOT y = T add(a, b)",
        [2**32, 0, -(2**63)],
        [0, 1, 0],
    ),
}  # fmt: skip
each_case = pytest.mark.parametrize(("body", "argument", "wanted"), CASES.values(), ids=CASES)


@each_case
@on_both
def test_the_gpu_gets_the_right_value(body, argument, wanted, device):
    module = parse(body)
    x = np.array(argument, module.entry.parameters[0].shape.dtype.numpy)
    y = np.asarray(hlox.compile(module, device)(x))
    assert y.tolist() == wanted
    assert np.signbit(y).tolist() == np.signbit(wanted).tolist()


@each_case
def test_the_assembler_never_sees_what_it_gets_wrong(body, argument, wanted, tmp_path):
    ptx = describe(parse(body), "cuda", "ptx")
    assert not re.search(r"abs\.s|neg\.s(16|32)|(min|max)\.(s16|u16|s32)|setp\.[lg][te]\.f32", ptx)
    assert not re.search(r"selp\.f32[^;]+0f80000000", ptx)
    assemble(ptx, tmp_path)


def test_a_shift_keeps_its_test_of_all_64_bits_of_the_count():
    ptx = describe(parse(CASES["wide count"][0]), "cuda", "ptx")
    assert len(re.findall(r"selp|min\.u64", ptx)) == 2


@pytest.mark.parametrize("name", TRUTHS)
def test_a_truth_whose_bits_are_read_anew_is_hidden(name):
    assert "[$bits_0]" in describe(parse(CASES[name][0]), "cuda", "ptx")


@pytest.mark.parametrize(
    ("steps", "hidden"),
    [
        (["selp.f32 %r1, 0f3F800000, 0f00000000, %p1", "setp.ne.b32 %p2, %r1, 1"], "%r1"),
        (["cvt.rn.f16.u32 %rs1, %r1", "cvt.s16.s8 %rs2, %rs1"], "%rs1"),
        (["cvt.rn.f32.u32 %r2, %r1", "cvt.f64.f32 %rd1, %r2", "cvt.u32.u64 %r3, %rd1"], "%rd1"),
        (["selp.b16 %rs1, -1, 0, %p1", "cvt.s32.s16 %r1, %rs1", "setp.nan.f32 %p2, %r1, %r1"], "%r1"),
    ],
)
def test_a_truth_is_hidden_where_its_type_changes(steps, hidden):
    ptx = repaired("".join(f"\t{step};\n" for step in steps))
    assert re.findall(r"or\.b\d+ (%\w+), \1, zero", ptx) == [hidden]


def test_a_mask_that_is_only_converted_is_left_alone():
    steps = "p = pred[3] compare(x, r), direction=GT; a = T convert(p); ROOT y = T multiply(a, x)"
    assert "ld.const" not in describe(parse(case("f32", steps, [], [])[0]), "cuda", "ptx")


@pytest.mark.parametrize("name", [*LOW_BITS, "shift by a float's bits"])
def test_a_float_is_copied_before_its_bits_are_resized(name):
    ptx = describe(parse(CASES[name][0]), "cuda", "ptx")
    assert re.search(r"(st\.global|shl\.b64)[^;]+, copy0;", ptx)


@pytest.mark.parametrize("name", SATURATIONS)
def test_the_upper_bound_of_a_saturation_comes_from_memory(name):
    ptx = describe(parse(CASES[name][0]), "cuda", "ptx")
    assert re.search(r"ld\.const\.b\d+ (%?\w+), .*(min|setp)\.[^;]+, \1;", ptx, re.DOTALL)


@pytest.mark.parametrize("name", CHOSEN_NANS)
def test_the_ordering_that_lets_a_nan_through_is_hidden(name):
    assert ", never;" in describe(parse(CASES[name][0]), "cuda", "ptx")


@pytest.mark.parametrize(
    ("steps", "is_hidden"),
    [
        (["selp.f32 %r2, 0f40000000, %r1, %p1"], False),
        (["mov.b32 %r3, 0f40000000", "selp.f32 %r2, %r3, %r1, %p1"], False),
        (["selp.f32 %r2, %r1, 0f40000000, %p1"], True),
        (["cvt.u16.u32 %rs1, %r1", "selp.b16 %rs2, %rs1, 0, %p1"], True),
        (["mov.b32 %r1, 0", "selp.f32 %r2, %r1, 0f40000000, %p1", "add.rn.f32 %r1, %r2, %r3"], True),
    ],
)
def test_an_ordering_is_left_alone_only_if_a_nan_picks_a_constant(steps, is_hidden):
    ptx = "".join(f"\t{step};\n" for step in ["setp.gtu.f32 %p1, %r1, 0f40000000", *steps])
    assert (repaired(ptx) != ptx) == is_hidden


@pytest.mark.parametrize("name", SIGN_BITS)
def test_an_integer_op_on_a_sign_bit_stays_one(name):
    assert not re.search(r"(neg|abs)\.f", describe(parse(CASES[name][0]), "cuda", "ptx"))


def test_a_sign_that_only_arithmetic_reads_is_left_alone():
    ptx = "\tabs.f32 %r2, %r1;\n\tneg.f32 %r3, %r2;\n\tmul.rn.f32 %r4, %r3, %r1;\n\tst.b32 [%rd1], %r4;\n"
    assert repaired(ptx) == ptx


@pytest.mark.parametrize("name", EXTREMA)
def test_a_float_op_reads_all_of_an_f64_extremum(name):
    ptx = describe(parse(CASES[name][0]), "cuda", "ptx")
    assert re.search(r"(?:min|max)\.f64\s+(%\w+),.*mul\.rn\.f64 \1, \1, one;", ptx)


def test_the_high_half_of_a_product_is_not_widened_in_place():
    ptx = describe(parse(CASES["widened quotient"][0]), "cuda", "ptx")
    assert "mul.wide.u32 whole" in ptx


@pytest.mark.parametrize("name", NARROW_ZEROS)
def test_a_narrow_choice_of_zero_does_not_become_a_minimum(name):
    assert "min." not in describe(parse(CASES[name][0]), "cuda", "ptx")
