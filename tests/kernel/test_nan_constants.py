"""A constant NaN keeps its sign and payload, as any other element does that is only selected."""

import numpy as np
import pytest

import hlox
from hlox.hlo import Module, Shape, dtypes
from hlox.hlo.ir import Computation
from hlox.ops.builder import Builder
from support.gpu import needs_gpu

NANS = {
    "f8e5m2": [0x7F, 0x7D, 0xFE],
    "f16": [0x7FFF, 0x7C01, 0xFE01],
    "bf16": [0x7FFF, 0x7F81, 0xFFC1],
    "f32": [0x7FFFFFFF, 0x7F800001, 0xFFC00001],
    "f64": [2**63 - 1, 0x7FF0000000000001, 0xFFF8000000000001],
    "c64": [0x7FFFFFFF_7F800001, 0x7F800001_FFC00001, 0x3F800000_7FC00002],
}
"""Quiet, signalling and negative."""


@pytest.mark.parametrize("device", ["cpu", "cuda-sim", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", NANS)
def test_one_kernel_tells_three_nans_apart(kind, device):
    dtype = getattr(dtypes, kind.upper())
    bits = np.array(NANS[kind], f"u{dtype.itemsize}")
    b = Builder(Computation("main"))
    tests = [b.parameter(Shape(dtypes.PRED, (3,))) for _ in range(2)]
    first, second, third = (b.broadcast(b.constant(np.asarray(x)), (3,)) for x in bits.view(dtype.numpy))
    module = Module("nans", b.finish(b.select(tests[0], first, b.select(tests[1], second, third))))
    y = hlox.compile(module, device)(np.arange(3) == 0, np.arange(3) == 1)
    assert np.asarray(y).view(bits.dtype).tolist() == NANS[kind]
