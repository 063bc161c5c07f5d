"""A quick sample of what scripts/fuzz.py runs at length."""

import re
from pathlib import Path

import numpy as np
import pytest

import hlox
from hlox.compiler import describe
from support import fuzz
from support.gpu import assemble, needs_gpu

FOUND = sorted(Path(__file__).with_name("found").glob("*.hlo"))
"""Programs that once failed, shrunk."""


@pytest.mark.parametrize("device", ["cpu", "cuda-sim", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_what_the_fuzzer_found_stays_right(path, device):
    rng, shapes = np.random.default_rng(0), [p.shape for p in hlox.load(path).entry.parameters]
    arguments = [rng.integers(-4, 5, shape.dims).astype(shape.dtype.numpy) for shape in shapes]
    exact = [0] * len(hlox.load(path).entry.root.operands)
    assert fuzz.mismatch(fuzz.Case(path.read_text(), arguments, exact, {"donate": ()}), device) is None


def test_the_gpu_gets_no_pairs_of_short_integers():
    ptx = describe(hlox.load(FOUND[0].with_name("interleaved_pads.hlo")), "cuda", "ptx")
    assert ".version 8.1" in ptx
    assert "16x2" not in ptx


def test_the_cpu_gathers_bytes_without_a_mask():
    """LLVM would branch for each lane, in a time that grows with the square of their number."""
    llvm = describe(hlox.load(FOUND[0].with_name("masked_bytes_read_twice.hlo")), "cpu", "llvm")
    masks = re.findall(r"masked\.gather\(.*x i1> (\S+)", llvm)
    assert masks
    assert set(masks) == {"splat"}


@pytest.mark.parametrize("seed", range(120))
def test_the_cpu_agrees_with_the_interpreter(seed):
    assert fuzz.mismatch(fuzz.generate(seed), "cpu") is None


@pytest.mark.parametrize("seed", range(4000, 4030))
def test_a_draft_gives_the_bits_of_the_final_code(seed):
    case = fuzz.generate(seed) if seed % 5 else fuzz.generate_formulas(seed)
    assert fuzz.mismatch_of_draft(case, "cpu") is None


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_the_simulated_gpu_agrees_with_the_interpreter(seed):
    assert fuzz.mismatch(fuzz.generate(seed, largest=30_000), "cuda-sim") is None


@pytest.mark.parametrize("seed", range(2000, 2030))
def test_the_ptx_assembles(seed, tmp_path):
    assemble(describe(hlox.parse(fuzz.generate(seed).text), "cuda", "ptx"), tmp_path)


@pytest.mark.parametrize("seed", range(3000, 3060))
def test_passes_in_any_order_keep_the_results(seed):
    assert fuzz.mismatch_after(fuzz.generate(seed, largest=3000), fuzz.shuffled_passes(seed)) is None


@pytest.mark.parametrize("device", ["cpu", "cuda-sim", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("seed", range(12))
def test_short_formulas_hold_at_the_edges(seed, device):
    assert fuzz.mismatch(fuzz.generate_formulas(seed), device) is None
