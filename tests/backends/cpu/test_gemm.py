"""Dots and convolutions on the CPU. Inputs are small integers, so results must be exact."""

import random
from dataclasses import replace

import numpy as np
import pytest

import hlox
from hlox.backends.cpu.gemm.dot import dot_product
from hlox.backends.cpu.gemm.packing import Packing
from hlox.backends.cpu.gemm.plan import choose_plan
from hlox.hlo.dtypes import BF16
from hlox.kernel import ir, jit
from hlox.kernel.llvm import Emitter
from hlox.options import Options
from support.kernels import run_routine
from support.products import check_product, einsum, fused, random_convolution, routine_for, small_integers

HOST = jit.host_target()
HASWELL = jit.cpu_target("x86_64-unknown-linux-gnu", "haswell")


def plan_for(body):
    return choose_plan(dot_product(*fused(body), HASWELL, Options()))


@pytest.mark.parametrize("spec", ["mk,kn", "km,kn", "mk,nk", "km,nk"])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(48, 64, 32), (101, 83, 531), (3, 1500, 70), (700, 5, 41), (1, 300, 900), (4, 3, 40_001)],
)
def test_every_orientation_of_square_skinny_and_deep_shapes(spec, m, n, k):
    check_product(einsum(spec, {"m": m, "n": n, "k": k}))


@pytest.mark.parametrize("spec", ["bmk,bkn", "mbck,ncbk", "kmlp,lnk", "pkbm,qbnk"])
def test_several_dimensions_in_each_part(spec):
    check_product(einsum(spec, {"b": 2, "c": 3, "m": 13, "p": 8, "n": 16, "q": 5, "k": 37, "l": 19}))


@pytest.mark.parametrize(
    "types",
    [
        "f64",
        "bf16",
        "f16 f16 f32",
        "f8e4m3fn bf16 f32",
        "s8 s8 s32",
        "u8",
        "s64",
        "pred",
        "c64",
        "f32 c128 c128",
    ],
)
def test_element_types(types):
    check_product(einsum("mk,nk", {"m": 41, "n": 35, "k": 29}, types))
    check_product(einsum("mk,kn", {"m": 2, "n": 77, "k": 130}, types))


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_tiles_follow_the_targets_registers(vector_bytes):
    target = replace(HOST, vector_bytes=vector_bytes, vector_registers=32)
    check_product(einsum("km,nk", {"m": 70, "n": 150, "k": 99}), target)


@pytest.mark.parametrize("depth", [40, 30_000])
def test_views_in_front_and_an_epilogue_behind(depth):
    routine = check_product(f"""
        x = bf16[{depth},2,20] parameter(0)
        y = f32[{depth + 3},50] parameter(1)
        bias = f32[24] parameter(2)
        moved = bf16[20,2,{depth}] transpose(x), dimensions={{2,1,0}}
        rows = bf16[40,{depth}] reshape(moved)
        wide = f32[40,{depth}] convert(rows)
        part = f32[{depth},24] slice(y), slice={{[3:{depth + 3}], [1:49:2]}}
        d = f32[40,24] dot(wide, part), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        biases = f32[40,24] broadcast(bias), dimensions={{1}}
        sum = f32[40,24] add(d, biases)
        flat = f32[960] reshape(sum)
        whole = s32[960] convert(flat)
        ROOT both = (f32[40,24], s32[960]) tuple(d, whole)""")
    assert len(routine.phases) == (1 if depth == 40 else 2)


def test_strict_products_are_rounded_before_they_are_added():
    (call,) = check_product(einsum("mk,kn", {"m": 30, "n": 30, "k": 30}), strict=True).phases[0]
    emitter = Emitter(HOST)
    emitter.kernel(call.kernel)
    assert "fma" not in emitter.text()


def test_a_long_sum_stays_accurate():
    depth = 1_000_000
    x, out = np.full((2, depth), 0.1, np.float32), np.zeros((2, 2), np.float32)
    run_routine(routine_for(einsum("mk,nk", {"m": 2, "n": 2, "k": depth})), [x, np.ones_like(x)], [out])
    np.testing.assert_allclose(out, depth / 10, rtol=1e-5)


def test_factors_are_packed_only_where_it_pays():
    large = plan_for(einsum("mk,nk", {"m": 1024, "n": 1024, "k": 1024}))
    assert (large.left.packing, large.right.packing) == (Packing.NONE, Packing.TRANSPOSED)
    assert large.tasks >= 8
    for spec in ("mk,kn", "mk,nk"):
        skinny = plan_for(einsum(spec, {"m": 1, "n": 2048, "k": 2048}, "f32 bf16 f32"))
        assert skinny.left.packing is skinny.right.packing is Packing.NONE


def invoked(spec, m, n, k):
    kernel = routine_for(einsum(spec, {"m": m, "n": n, "k": k}), HASWELL).phases[0][0].kernel
    return {statement.kernel for statement in ir.walk(kernel.body) if isinstance(statement, ir.Invoke)}


def test_dots_of_different_sizes_share_their_subroutines():
    first = invoked("mk,nk", 512, 1024, 256)
    assert {kernel.name for kernel in first} == {"transpose_strip", "tile_6x16"}
    assert invoked("mk,nk", 256, 512, 300) == invoked("mk,nk", 768, 256, 512) == first
    assert invoked("mk,kn", 60, 13, 100) == invoked("mk,kn", 66, 15, 90) != first


def test_a_subroutine_is_compiled_once_for_all_programs(monkeypatch):
    monkeypatch.setenv("HLOX_CACHE", "off")
    compile_object, texts = jit.compile_object, []
    monkeypatch.setattr(
        jit, "compile_object", lambda *given, **how: texts.append(given[0]) or compile_object(*given, **how)
    )
    for rows in (240, 264):
        texts.clear()
        module = hlox.parse(f"ENTRY e {{ {einsum('mk,nk', {'m': rows, 'n': 128, 'k': 100})} }}")
        x, y = (small_integers(np.random.default_rng(0), each.shape) for each in module.entry.parameters)
        np.testing.assert_array_equal(hlox.compile(module)(x, y), x @ y.T)
    assert len(texts) == 1


@pytest.mark.parametrize("depth", [16, 17, 47, 520, 1030])
def test_rows_of_any_length_and_direction_are_transposed(depth):
    check_product(f"""
        x = f32[90,{depth}] parameter(0)
        y = f32[80,{depth + 5}] parameter(1)
        upside_down = f32[80,{depth + 5}] reverse(y), dimensions={{0}}
        part = f32[75,{depth}] slice(upside_down), slice={{[2:77], [3:{depth + 3}]}}
        ROOT d = f32[90,75] dot(x, part), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}""")


@pytest.mark.parametrize("seed", range(30))
def test_convolutions_of_any_layout_and_window(seed):
    rng = random.Random(seed)
    check_product(random_convolution(rng, rng.choice(["f32", "f32", "f32", "bf16", "s32", "c64"])))


@pytest.mark.parametrize("seed", range(100, 112))
def test_convolutions_through_the_whole_pipeline(seed):
    rng = random.Random(seed)
    module = hlox.parse(
        f"HloModule m\nENTRY e {{\n{random_convolution(rng, rng.choice(['f32', 'bf16']))}\n}}"
    )
    data = np.random.default_rng(seed)
    arguments = [small_integers(data, parameter.shape) for parameter in module.entry.parameters]
    got, wanted = (hlox.compile(module, device)(*arguments) for device in ("cpu", "interpreter"))
    np.testing.assert_array_equal(got, wanted)


def test_a_large_transposed_left_factor_is_packed_once_for_all_tasks():
    routine = check_product(einsum("km,kn", {"m": 516, "n": 1001, "k": 509}))
    assert routine.phases[0][0].kernel.name == "dot_pack"


@pytest.mark.parametrize("types", ["bf16 bf16 f32", "s8 s8 s32", "u8 s16 s32"])
@pytest.mark.parametrize("spec", ["mk,kn", "km,nk", "bmlk,bnkl"])
def test_narrow_factors_go_in_words(spec, types):
    check_product(einsum(spec, {"b": 2, "m": 29, "n": 83, "k": 1100, "l": 2}, types))


@pytest.mark.parametrize(("m", "n", "k"), [(33, 70, 2052), (13, 12, 4000), (40, 40, 70)])
def test_bytes_of_any_value_multiply_exactly(m, n, k):
    x, y = (np.random.default_rng(size).integers(-128, 128, (size, k), np.int8) for size in (m, n))
    got = np.empty((m, n), np.int32)
    run_routine(routine_for(einsum("mk,nk", {"m": m, "n": n, "k": k}, "s8 s8 s32")), [x, y], [got])
    np.testing.assert_array_equal(got, x.astype(np.int32) @ y.T)


@pytest.mark.parametrize(
    ("a", "b"), [(2.0**-130, 2.0**20), (2.0**-70, -(2.0**-70)), (np.inf, 0), (3, np.nan)]
)
@pytest.mark.parametrize("depth", [0, 1099])
def test_pairs_of_bf16_keep_subnormals_and_nans(a, b, depth):
    body = einsum("mk,kn", {"m": 40, "n": 70, "k": 1100}, "bf16 bf16 f32")
    x, y = np.zeros((40, 1100), BF16.numpy), np.zeros((1100, 70), BF16.numpy)
    x[31, depth], y[depth, 66] = a, b
    x[5], y[:, 9] = x[5] + (np.arange(1100) % 1099 != 0), y[:, 9] + (np.arange(1100) % 1099 != 0)
    got = np.empty((40, 70), np.float32)
    run_routine(routine_for(body), [x, y], [got])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            got, np.einsum("mk,kn", x.astype(float), y.astype(float)).astype(np.float32)
        )


def test_a_matrix_that_is_read_once_is_computed_as_it_is_read():
    module = hlox.parse("""ENTRY e {
        w = s8[300,200] parameter(0)
        scales = f32[300] parameter(1)
        x = f32[200] parameter(2)
        wide = f32[300,200] convert(w)
        spread = f32[300,200] broadcast(scales), dimensions={0}
        scaled = f32[300,200] multiply(wide, spread)
        ROOT y = f32[300] dot(scaled, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }""")
    rng = np.random.default_rng(0)
    w, scales, x = (small_integers(rng, parameter.shape) for parameter in module.entry.parameters)
    executable = hlox.compile(module)
    np.testing.assert_array_equal(executable(w, scales, x), w * scales[:, None] @ x)
    assert len(list(executable.thunks)) == 1


@pytest.mark.parametrize(
    ("shapes", "window", "labels", "phases"),
    [
        ("3,20,21,24 3,3,24,32 3,40,42,32", "size=3x3 pad=1_2x2_1 lhs_dilate=2x2", "b01f_01io->b01f", 4),
        (
            "6,24,30,9 40,24,5,2 6,40,85,8",
            "size=5x2 pad=-1_2x0_0 lhs_dilate=3x1 rhs_reversal=1x0",
            "bf01_oi01->bf01",
            3,
        ),
    ],
)
def test_transposed_convolutions_skip_their_holes_but_not_the_nans_they_make(shapes, window, labels, phases):
    x, y, z = shapes.split()
    module = hlox.parse(f"""ENTRY e {{
        x = f32[{x}] parameter(0)
        y = f32[{y}] parameter(1)
        ROOT c = f32[{z}] convolution(x, y), window={{{window}}}, dim_labels={labels}
    }}""")
    rng = np.random.default_rng(0)
    arguments = [small_integers(rng, parameter.shape) for parameter in module.entry.parameters]
    arguments[0][1, 7, 8, 3] = arguments[1][1, 2, 0, 1] = np.inf
    executable = hlox.compile(module)
    np.testing.assert_array_equal(executable(*arguments), hlox.compile(module, "interpreter")(*arguments))
    assert str(executable.module).count(" convolution(") == phases
