"""Clamps to a constant, where LLVM is careless of NaNs and of the two zeros."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import hlox
from support.gpu import needs_gpu

DIRECTIONS = ("LT", "LE", "GT", "GE")


def clamps_of_clamps(kind, bound):
    shape = f"{kind}[35]"
    lines = [f"x = {shape} parameter(0)", f"c = {kind}[] constant({bound})"]
    lines += [f"h = {shape} broadcast(c), dimensions={{}}"]

    def add(op):
        lines.append(f"v{len(lines)} = {op}")
        return f"v{len(lines) - 1}"

    def choices(x):
        for direction, arms in itertools.product(DIRECTIONS, (f"{x}, h", f"h, {x}")):
            test = add(f"pred[35] compare({x}, h), direction={direction}")
            yield add(f"{shape} select({test}, {arms})")

    for inner in [add(f"{shape} minimum(x, h)"), add(f"{shape} maximum(x, h)"), *choices("x")]:
        doubled = [add(f"{shape} add({outer}, {outer})") for outer in choices(inner)]
        yield "\n".join([*lines, f"ROOT r = ({', '.join([shape] * 8)}) tuple({', '.join(doubled)})"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("bound", [0.5, 0])
@pytest.mark.parametrize(
    ("name", "dtype", "strict"),
    [
        ("f32", np.float32, False),
        ("f64", np.float64, False),
        *[("f16", np.float16, strict) for strict in (False, True)],
        *[("bf16", ml_dtypes.bfloat16, strict) for strict in (False, True)],
    ],
)
def test_the_outer_clamp_decides_what_a_nan_becomes(device, name, dtype, strict, bound):
    x = np.resize(np.array([np.nan, 0, 0.5, 1, -np.inf], dtype), 35)
    for text in clamps_of_clamps(name, bound):
        module = hlox.parse(text)
        got = [np.asarray(result) for result in hlox.compile(module, device, strict=strict)(x)]
        np.testing.assert_array_equal(np.float64(got), np.float64(hlox.compile(module, "interpreter")(x)))


def reducer(name, body):
    return f"{name} {{ a = f32[] parameter(0)  b = f32[] parameter(1)  {body} }}\n"


REDUCERS = reducer("most", "ROOT r = f32[] maximum(a, b)") + reducer(
    "pick", "g = pred[] compare(b, a), direction=GE  ROOT r = f32[] select(g, b, a)"
)
INDIRECT = {
    "a reduction's start": """
        r = f32[] reduce(x, c), dimensions={0}, to_apply=most  m = f32[96] broadcast(r), dimensions={}
        g = pred[96] compare(m, h), direction=GE  s = f32[96] select(g, m, h)
        e = pred[96] compare(s, s), direction=EQ  t = f32[96] add(s, x)  ROOT y = f32[96] select(e, s, t)""",
    "a negated test": """
        m = f32[96] maximum(x, h)  g = pred[96] compare(m, h), direction=GT  n = pred[96] not(g)
        ROOT s = f32[96] select(n, h, m)""",
    "two tests": """
        m = f32[96] maximum(x, h)  g = pred[96] compare(m, h), direction=GT
        e = pred[96] compare(m, h), direction=EQ  o = pred[96] or(g, e)  ROOT s = f32[96] select(o, m, h)""",
    "a bitcast and back": """
        m = f32[96] maximum(x, h)  i = s32[96] bitcast-convert(m)  n = s32[96] not(i)  u = u32[96] convert(n)
        v = u32[96] not(u)  w = f32[96] bitcast-convert(v)  g = pred[96] compare(w, h), direction=GT
        ROOT s = f32[96] select(g, w, h)""",
    "a choice of bits": """
        m = f32[96] maximum(x, h)  g = pred[96] compare(m, h), direction=GT  i = s32[96] bitcast-convert(m)
        k = s32[96] bitcast-convert(h)  s = s32[96] select(g, i, k)  w = f32[96] bitcast-convert(s)
        ROOT y = f32[96] add(w, w)""",
    "a constant in disguise": """
        m = f32[96] maximum(x, h)  v = f32[96] negate(x)  n = pred[96] compare(v, h), direction=NE
        d = f32[96] select(n, h, v)  g = pred[96] compare(m, d), direction=GT  ROOT s = f32[96] select(g, m, d)""",
    "a conversion's limit": """
        z = f32[] constant(0)  o = f32[96] broadcast(z), dimensions={}  g = pred[96] compare(x, o), direction=LT
        m = f32[96] select(g, o, x)  ROOT y = u32[96] convert(m)""",
    "a reducer that selects": """
        m = f32[96] maximum(x, h)  n = f32[48,2] reshape(m)
        ROOT r = f32[48] reduce(n, c), dimensions={1}, to_apply=pick""",
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("route", INDIRECT)
def test_it_does_so_however_the_two_meet(device, route):
    start = "x = f32[96] parameter(0)  c = f32[] constant(2)  h = f32[96] broadcast(c), dimensions={}"
    module = hlox.parse(f"HloModule m\n{REDUCERS}ENTRY main {{ {start} {INDIRECT[route]} }}")
    x = np.resize(np.array([np.nan, 0, 1, 3, 2, -np.inf], np.float32), 96)
    got, wanted = (hlox.compile(module, each)(x) for each in (device, "interpreter"))
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("narrow", "wide"), [("f16", "f16"), ("f16", "f32"), ("f32", "f64")])
@pytest.mark.parametrize("zero", ["0", "-0"])
@pytest.mark.parametrize(("op", "direction"), [("minimum", "GT"), ("maximum", "LT")])
def test_a_clamp_to_zero_gives_the_right_zero_beside_a_like_test(device, narrow, wide, zero, op, direction):
    module = hlox.parse(f"""
        x = {narrow}[8] parameter(0)  y = {wide}[8] convert(x)
        c = {wide}[] constant({zero})  h = {wide}[8] broadcast(c), dimensions={{}}
        m = {wide}[8] {op}(y, h)  n = {wide}[8] negate(m)  t = pred[8] compare(y, h), direction={direction}
        ROOT r = ({wide}[8], {wide}[8], pred[8]) tuple(m, n, t)""")
    x = np.array([0.0, -0.0, 1, -1] * 2, module.entry.parameters[0].shape.dtype.numpy)
    for got, wanted in zip(*(hlox.compile(module, each)(x) for each in (device, "interpreter"))):
        assert np.asarray(got).tobytes() == wanted.tobytes()
