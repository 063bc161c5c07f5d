"""Two clamps to one constant, which differ in what they make of a NaN."""

import itertools

import numpy as np
import pytest

import hlox
from support.gpu import needs_gpu

DIRECTIONS = ("LT", "LE", "GT", "GE")


def clamps_of_clamps(shape):
    lines = [f"x = {shape} parameter(0)", f"c = {shape[:3]}[] constant(0.5)"]
    lines += [f"h = {shape} broadcast(c), dimensions={{}}"]

    def add(op):
        lines.append(f"v{len(lines)} = {op}")
        return f"v{len(lines) - 1}"

    def choices(x):
        for direction, arms in itertools.product(DIRECTIONS, (f"{x}, h", f"h, {x}")):
            test = add(f"pred{shape[3:]} compare({x}, h), direction={direction}")
            yield add(f"{shape} select({test}, {arms})")

    for inner in [add(f"{shape} minimum(x, h)"), add(f"{shape} maximum(x, h)"), *choices("x")]:
        doubled = [add(f"{shape} add({outer}, {outer})") for outer in choices(inner)]
        yield "\n".join([*lines, f"ROOT r = ({', '.join([shape] * 8)}) tuple({', '.join(doubled)})"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("f64", np.float64)])
def test_the_outer_clamp_decides_what_a_nan_becomes(device, name, dtype):
    x = np.resize(np.array([np.nan, 0, 0.5, 1, -np.inf], dtype), 35)
    for text in clamps_of_clamps(f"{name}[35]"):
        module = hlox.parse(text)
        got = [np.asarray(result) for result in hlox.compile(module, device)(x)]
        np.testing.assert_array_equal(got, hlox.compile(module, "interpreter")(x))
