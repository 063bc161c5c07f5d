"""The random programs find faults of the kinds that compilers really have."""

import numpy as np
import pytest

from hlox.backends.cuda.fused_loops import loop_kernel
from hlox.codegen.stages import Stage
from hlox.kernel.simulator import KernelFault
from hlox.passes.simplify import arithmetic
from support import fuzz


def adds_zero_for_nothing(patch):
    """x + 0 -> x, which is wrong for -0."""
    real = arithmetic.is_right_identity
    patch.setattr(
        arithmetic,
        "is_right_identity",
        lambda opcode, x: (
            real(opcode, x) or (opcode in ("add", "subtract") and arithmetic.uniform_value(x) == 0)
        ),
    )


def fuses_a_moved_read(patch):
    """Takes any read of a value of the loop's size, a transposed one say, for a read of the same element."""
    patch.setattr(Stage, "reads_in_step", lambda stage, value: value.shape.size == stage.size)


def leaves_out_barriers(patch):
    patch.setattr(loop_kernel, "_reads_from_others", lambda *_: False)


def fails(seed, device):
    try:
        return fuzz.mismatch(fuzz.generate(seed, largest=300), device) is not None
    except KernelFault:
        return True


@pytest.mark.parametrize(
    ("plant", "device", "needs"),
    [
        (adds_zero_for_nothing, "cpu", "bitcast-convert"),
        (fuses_a_moved_read, "cpu", ""),
        (leaves_out_barriers, "cuda-sim", "while"),
    ],
)
def test_a_planted_fault_is_found(plant, device, needs, monkeypatch):
    """To save time, it passes over programs that lack the op which the fault `needs` to show."""
    with monkeypatch.context() as patch:
        plant(patch)
        seeds = (seed for seed in range(2000) if needs in fuzz.generate(seed, largest=300).text)
        seed = next(seed for seed in seeds if fails(seed, device))
    print(f"found by program {seed + 1}")
    assert not fails(seed, device)


@pytest.mark.parametrize("tolerance", [0, 1e-3])
def test_an_infinity_or_a_nan_that_is_right_is_no_fault(tolerance):
    """Shrinking would follow it away from the real fault."""
    x = np.array([np.inf, -np.inf, np.nan], np.float32)
    text = "x = f32[3] parameter(0)  ROOT r = (f32[3]) tuple(x)"
    assert fuzz.mismatch(fuzz.Case(text, [x], [tolerance], {"donate": ()}), "cpu") is None
