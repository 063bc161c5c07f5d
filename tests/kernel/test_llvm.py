"""Compiled kernels against the simulator, which shares no code with the emitter."""

import ctypes
import itertools
import mmap
import random
import sys

import numpy as np
import pytest

import hlox
from hlox.hlo import dtypes
from hlox.hlo.dtypes import F32, F64, PRED, S32, S64, U8
from hlox.kernel import ir, jit
from hlox.kernel.builder import Builder
from hlox.kernel.ir import Access, LoopKind
from hlox.kernel.llvm import Emitter
from hlox.kernel.simulator import simulate
from support.kernels import run_kernel
from support.load import in_a_child

HOST = jit.host_target()
TYPES = sorted(ir.REGISTER_TYPES, key=str)


def check(k, *arrays):
    kernel = k.finish("kernel")
    compiled, simulated = ([array.copy() for array in arrays] for _ in range(2))
    run_kernel(kernel, *compiled)
    simulate(kernel, *simulated)
    for got, wanted in zip(compiled, simulated):
        np.testing.assert_array_equal(got, wanted)
        if got.dtype.kind == "f":
            np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (got, wanted)))
    return compiled


def edge_values(dtype):
    if dtype is PRED:
        return np.array([False, True] * 4)
    if dtype.is_float:
        return np.array([0.0, -0.0, 2.5, -3.5, 1e-40, np.inf, -np.inf, np.nan], dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    return np.array([0, 1, 2, 7, 100, limits.max - 1, limits.max, limits.min], dtype.numpy)


def operations(k, a, b):
    yield from (k.cast(k.op(op, a, b), a.dtype) for op in ("lt", "le", "eq", "ne"))
    yield k.select(a < b, a, b)
    if a.dtype is PRED:
        yield from (a & b, a | b, a ^ b, ~a)
        return
    yield from (a + b, a - b, a * b, -a, abs(a), k.min(a, b), k.max(a, b), k.cast(k.cast(a, PRED), a.dtype))
    if a.dtype.is_float:
        yield from (k.op(op, a) for op in ("sqrt", "floor", "ceil", "trunc", "rint"))
        yield from (a / b, k.fma(a, b, a), k.cast(k.cast(a, F64 if a.dtype is F32 else F32), a.dtype))
        yield k.op("copysign", a, b)
        for op, other in itertools.product(("minimum", "maximum"), (b, 0.0, -0.0, 2.5, -np.inf, np.nan)):
            yield from (k.op(op, a, other), k.op(op, other, a))
    else:
        divisor, count = (b & 63) + 1, b & (a.dtype.bits - 1)
        yield from (a & b, a | b, a ^ b, ~a, a << count, a >> count, a / divisor, k.op("rem", a, divisor))
        yield from (k.op("popcount", a), k.op("clz", a), k.cast(k.cast(k.cast(a, F64) / 4, S64), a.dtype))
        yield from (k.cast(k.cast(a, other), a.dtype) for other in (U8, S32, S64))


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_primitive_on_edge_values(dtype, lanes):
    k = Builder(HOST)
    x, y, out = (k.argument(name, dtype, size) for name, size in (("x", 64), ("y", 64), ("out", 64 * 64)))
    with k.loop(64 // lanes) as i, k.vector(lanes) as lane:
        at = i * lanes + lane
        for number, value in enumerate(operations(k, k.load(x, at), k.load(y, at))):
            k.store(out, number * 64 + at, value)
    values = edge_values(dtype)
    check(k, np.repeat(values, 8), np.tile(values, 8), np.zeros(64 * 64, dtype.numpy))


def random_index(rng, k, i, lane, table):
    stride = rng.choice([0, 1, 1, 1, -1, 2, -2, 3, 4, 9])
    plain = lane * stride + i * rng.choice([0, 1, 16]) + 150
    gathered = k.index_of(k.load(table, i + lane), 0, 99)
    return rng.choice(
        [plain] * 5 + [lane // 2 + i, (lane + i * 5 - 7) % 11, (plain - 170) // 3 + 60, gathered]
    )


def random_mask(rng, k, i, lane, table):
    masks = [k.less(lane, 3), k.less(2, lane), k.less(lane + i * 3, 7), k.less(i, 2), k.equal(lane % 2, 1)]
    return rng.choice([*masks, k.load(table, lane + i) < 50, k.const(PRED, True), k.const(PRED, True)])


@pytest.mark.parametrize("seed", range(40))
def test_accesses_of_any_stride_under_any_mask(seed):
    rng = random.Random(seed)
    dtype, lanes = rng.choice([F32, F64, U8, S32, PRED]), rng.choice([1, 2, 5, 8, 8, 16])
    k = Builder(HOST)
    table, x, out = k.argument("table", S32, 32), k.argument("x", dtype, 400), k.argument("out", dtype, 2400)
    for part in range(6):
        with (
            k.loop(4, kind=rng.choice([LoopKind.SERIAL] * 3 + [LoopKind.UNROLLED])) as i,
            k.vector(lanes) as lane,
        ):
            parts = (rng, k, i, lane, table)
            with k.when(random_mask(*parts)):
                value = k.load(x, random_index(*parts), random_mask(*parts))
                target = random_index(*parts)
                k.store(
                    out, part * 400 + (target if len(target.variables - i.variables) else i + lane), value
                )
    data = np.random.default_rng(seed)
    values = data.integers(0, 2 if dtype is PRED else 200, 400).astype(dtype.numpy)
    check(k, data.integers(0, 100, 32, np.int32), values, np.ones(2400, dtype.numpy))


@pytest.mark.parametrize("limit", [8, 5, None])
def test_neighbouring_strided_stores_are_interleaved(limit):
    k = Builder(HOST)
    x, out = k.argument("x", F32, 8), k.argument("out", F32, 16)
    with k.vector(8) as lane, k.when(k.less(lane, limit) if limit else k.load(x, lane) < 3):
        k.store(out, lane * 2, k.load(x, lane))
        k.store(out, lane * 2 + 1, -k.load(x, lane))
    check(k, np.arange(8, dtype="f"), np.ones(16, "f"))
    assert "<16 x float>" in text_of(k.finish("kernel")) or limit == 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("stride", [1, -1, 2, 3])
@pytest.mark.parametrize("dynamic", [False, True])
def test_nothing_beyond_the_last_active_lane_is_read(stride, dynamic):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.float32)
    end = mmap.PAGESIZE // 4
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[end:].ctypes.data), mmap.PAGESIZE, 0) == 0
    size = 4 * abs(stride) + 1
    values = pages[end - size : end]
    values[:] = np.arange(size)
    k = Builder(HOST)
    x, count, out = k.argument("x", F32, size), k.argument("count", S32, 1), k.argument("out", F32, 9)
    limit = k.index_of(k.load(count, 0), 0, 8) if dynamic else 5
    with k.vector(8) as lane:
        step = lane if stride > 0 else 7 - lane
        k.store(out, step, k.load(x, step * abs(stride), k.less(step, limit)))
    k.store(out, 8, k.load(x, size, k.load(count, 0) < 0))
    result = np.ones(9, "f")
    run_kernel(k.finish("kernel"), values, np.array([5], np.int32), result)
    assert result.tolist() == [n * abs(stride) for n in range(5)] + [0] * 4


def test_lanes_leave_a_while_loop_one_by_one():
    k = Builder(HOST, tasks=2)
    x, out = k.argument("x", S32, 16), k.argument("out", S32, 16)
    with k.vector(8) as lane:
        number, steps = k.variable("n", k.load(x, k.task * 8 + lane)), k.variable("steps", k.const(S32, 0))
        rounds = k.variable("rounds", k.const(S32, 0), uniform=True)
        with k.repeat(lambda: k.read(rounds) < 30):
            k.assign(rounds, k.read(rounds) + 1)
            n = k.read(number)
            with k.when(n > 1):
                k.assign(steps, k.read(steps) + 1)
                k.branch(
                    k.eq(n & 1, 0), lambda: k.assign(number, n >> 1), lambda: k.assign(number, 3 * n + 1)
                )
        k.store(out, k.task * 8 + lane, k.read(steps))
    _, steps = check(k, np.arange(1, 17, dtype=np.int32), np.zeros(16, np.int32))
    assert steps[:7].tolist() == [0, 1, 7, 2, 5, 8, 16]


def test_a_division_is_not_hoisted_or_widened_into_a_trap():
    k = Builder(HOST)
    x, out = k.argument("x", S32, 8), k.argument("out", S32, 8)
    with k.loop(k.index_of(k.load(x, 0), 0, 8)) as i:
        k.store(out, i, 100 / k.load(x, 0))
    with k.vector(8) as lane, k.when(k.ne(k.load(x, lane), 0)):
        k.store(out, lane, 100 / k.load(x, lane))
    assert check(k, np.arange(8, dtype=np.int32), np.zeros(8, np.int32))[1].tolist()[:4] == [0, 100, 50, 33]


@pytest.mark.parametrize("operation", ["add", "min", "max", "and", "or", "xor", "exchange"])
def test_atomics_update_once_for_each_active_lane(operation):
    k = Builder(HOST)
    x, out = k.argument("x", S32, 8), k.argument("out", S32, 2)
    with k.vector(8) as lane, k.when(k.load(x, lane) < 5):
        k.atomic(operation, out, lane % 2, k.load(x, lane))
    check(k, np.arange(-2, 6, dtype=np.int32), np.ones(2, np.int32))


def test_permutes_tables_scratch_and_streaming_stores():
    k = Builder(HOST)
    out, scratch = k.argument("out", F32, 80), k.scratch("scratch", F32, 16)
    table = k.table(np.arange(16, dtype="f"))
    with k.loop(4) as i, k.vector(16) as lane:
        mixed = k.permute([(7 * n) % 32 for n in range(16)], k.load(table, lane), k.load(table, i))
        k.store(scratch, lane, mixed + k.from_lane(mixed, 3))
        k.prefetch(out, i * 1000)
        k.store(out, i * 17 + lane, k.fetch(scratch, 15 - lane), streaming=True)
    check(k, np.zeros(80, "f"))


def test_arguments_that_share_memory_see_each_others_stores():
    k = Builder(HOST)
    x, out = k.argument("x", S32, 9), k.argument("out", S32, 8)
    with k.loop(8) as i:
        k.store(out, i, k.fetch(x, i) * 2)
    memory = np.ones(9, np.int32)
    run_kernel(k.finish("kernel"), memory, memory[1:])
    assert memory.tolist() == [2**n for n in range(9)]


def test_a_subroutine_takes_places_and_integers():
    inner = Builder(HOST)
    filled, count = inner.argument("filled", S32, 0), inner.parameter("count", 0, 4)
    with inner.loop(count) as i:
        inner.store(filled, i, inner.value_of(count))
    k = Builder(HOST, tasks=3)
    k.invoke(inner.finish("fill"), [Access(k.argument("out", S32, 9), k.task * 3)], k.task + 1)
    out = np.zeros(9, np.int32)
    run_kernel(k.finish("kernel"), out)
    assert out.tolist() == [1, 0, 0, 2, 2, 0, 3, 3, 3]


def test_expressions_may_be_thousands_deep():
    k = Builder(HOST)
    x = k.argument("x", S32, 2)
    value = k.load(x, 0)
    for step in range(2500):
        value = value * 3 ^ step
    k.store(x, 1, value)
    check(k, np.array([5, 0], np.int32))


def test_large_indices_keep_all_their_bits():
    k = Builder(HOST, tasks=3)
    out = k.argument("out", S64, 12)
    with k.vector(4) as lane:
        k.store(out, k.task * 4 + lane, k.value_of(((k.task - 1) * 2**33 + lane * 2**30) // 7, S64))
    (values,) = check(k, np.zeros(12, np.int64))
    assert values[1] == (-(2**33) + 2**30) // 7


def scaling(target, name="scale"):
    k = Builder(target)
    x, out = k.argument("x", F32, 1024), k.argument("out", F32, 1024)
    lanes = target.lanes(F32)
    with k.loop(1024 // lanes) as i, k.vector(lanes) as lane:
        value = k.load(x, i * lanes + lane)
        k.store(out, i * lanes + lane, k.op("maximum", k.fma(value, k.load(x, 0), 1), value))
    return k.finish(name)


def text_of(kernel, target=HOST):
    emitter = Emitter(target)
    emitter.kernel(kernel, export=True)
    return emitter.text()


def test_kernels_that_differ_only_in_name_are_emitted_once():
    emitter = Emitter(HOST)
    first, second = (emitter.kernel(scaling(HOST, name)) for name in ("a", "b"))
    assert first == second != emitter.kernel(scaling(HOST), shared=[0, 1])
    assert emitter.text().count("define") == 2
    assert emitter.text().count("noalias") == 2


def test_an_invariant_load_leaves_its_loop():
    before_loop = text_of(scaling(HOST)).split("phi")[0]
    assert "load float" in before_loop
    assert "shufflevector" in before_loop


@pytest.mark.parametrize(
    ("triple", "processor", "expected"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", ["vfmadd", "%ymm"]),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", ["vfmadd", "%zmm", "vpternlog"]),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", ["fmla", "fmax", ".4s"]),
    ],
)
def test_one_kernel_serves_every_instruction_set(triple, processor, expected):
    target = jit.cpu_target(triple, processor)
    assembly = jit.assembly(text_of(scaling(target), target), target)
    assert [word for word in expected if word not in assembly] == []


@pytest.mark.skipif(dtypes.F16 not in HOST.conversions, reason="this CPU does not convert f16")
def test_half_precision_conversions_round_to_even():
    k = Builder(HOST)
    x = k.argument("x", F32, 8)
    with k.vector(8) as lane:
        bits = k.pure("narrow", dtypes.U16, (k.load(x, lane),), dtypes.F16)
        k.store(x, lane, k.pure("widen", F32, (bits,), dtypes.F16))
    check(k, np.array([2049, 2051, 1e-7, 65519, 65520, -0.0, np.nan, 0.1], "f"))


@pytest.mark.parametrize("lanes", [47, 64, 80])
@pytest.mark.parametrize("copies", [2, 3, 4, 5, 17])
def test_bytes_are_spread_over_a_wide_vector_beside_arithmetic(copies, lanes):
    """LLVM's AVX-512 code generator can go round in circles over these."""
    k = Builder(HOST)
    x, out = k.argument("x", U8, lanes), k.argument("out", U8, 2 * lanes)
    with k.vector(lanes) as lane:
        k.store(out, lane, k.load(x, lane // copies) * 2)
        squares = k.load(x, lane) * k.load(x, lane) + k.load(x, lane)
        k.store(out, lanes + lane, k.permute([n // copies for n in range(lanes)], squares))
    arrays = np.arange(lanes, dtype=np.uint8) + 100, np.zeros(2 * lanes, np.uint8)
    assert in_a_child(lambda: len(check(k, *arrays)), seconds=30) == 2


@pytest.mark.skipif(not HOST.has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("dtype", [S32, F64], ids=str)
@pytest.mark.parametrize("place", range(4))
def test_a_mask_that_turns_out_late_to_be_constant(place, dtype, monkeypatch):
    """LLVM keeps only the signs of an AVX2 mask, but takes any lane of a constant one that is not 0 for true."""
    monkeypatch.setenv("HLOX_CPU", "x86-64-v3")
    text = f"""
        x = {dtype}[4] parameter(0)  a = s32[1] parameter(1)  b = s32[1] parameter(2)  c = s32[1] parameter(3)
        d = s32[1] constant({{{place + 1}}})  joined = s32[4] concatenate(a, b, c, d), dimensions={{0}}
        one = s32[] constant(1)  ones = s32[4] broadcast(one), dimensions={{}}  at = s32[4] subtract(joined, ones)
        last = s32[1] slice(at), slice={{[3:4]}}  i = s32[] reshape(last)
        y = {dtype}[4] add(x, x)  new = {dtype}[1] slice(y), slice={{[3:4]}}
        z = {dtype}[4] dynamic-update-slice(y, new, i)  ROOT r = (s32[4], {dtype}[4]) tuple(at, z)"""
    x, wanted = np.arange(1, 5).astype(dtype.numpy), [2, 4, 6, 8]
    wanted[place] = 8
    assert list(hlox.compile(hlox.parse(text))(x, *np.ones((3, 1), np.int32))[1]) == wanted


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("lanes", [4, 12])
def test_a_masked_load_stays_before_a_store_to_its_memory(lanes, dtype):
    k = Builder(HOST)
    x, other, out = (k.argument(name, dtype, lanes) for name in ("x", "other", "out"))
    chosen = k.argument("chosen", S32, lanes)
    with k.vector(lanes) as lane:
        mask = k.load(chosen, lane) > 0
        old = k.fetch(x, lane, mask)
        k.store(x, lane, k.const(dtype, 0))
        k.store(out, lane, k.select(mask, old, k.fetch(other, lane)))
    ones = np.ones(lanes, dtype.numpy)
    assert check(k, ones, ones, np.zeros_like(ones), np.arange(lanes, dtype=np.int32) % 2)[2].all()


@pytest.mark.parametrize("seed", range(40))
def test_reads_and_writes_of_one_buffer_keep_their_order(seed):
    """A few masks and places recur, since that is when LLVM merges, forwards and drops accesses."""
    rng = random.Random(seed)
    dtype, lanes = rng.choice(TYPES), rng.choice([2, 3, 4, 8, 12, 16, 32])
    k = Builder(HOST)
    table, x = k.argument("table", S32, 48), k.argument("x", dtype, 400)
    out = k.argument("out", dtype, 4 * 12 * lanes)
    with k.loop(4, kind=rng.choice([LoopKind.SERIAL, LoopKind.UNROLLED])) as i, k.vector(lanes) as lane:
        masks = [random_mask(rng, k, i, lane, table) for _ in range(2)]
        masks.append(~masks[0])
        places = [lane * rng.choice([1, 1, 1, -1, 2]) + i * rng.choice([0, 1]) + 100 + n for n in range(3)]
        values = [k.fetch(x, lane)]
        for step in range(12):
            mask, value = rng.choice(masks), values.pop(rng.randrange(len(values)))
            values += [k.fetch(x, rng.choice(places), rng.choice(masks)) for _ in range(2)]
            with k.when(rng.choice([*masks, k.const(PRED, True)])):
                k.store(x, rng.choice(places), value)
            pair = [values.pop(rng.randrange(len(values))), value]
            k.store(out, (i * 12 + step) * lanes + lane, k.select(mask, *rng.sample(pair, 2)))
            values.append(k.fetch(x, rng.choice(places), rng.choice(masks)))
    data = np.random.default_rng(seed).integers(0, 2 if dtype is PRED else 100, 400).astype(dtype.numpy)
    chances = np.random.default_rng(seed).integers(0, 100, 48).astype(np.int32)
    check(k, chances, data, np.zeros(4 * 12 * lanes, dtype.numpy))
