"""Arrays, memory and graphs on a real GPU."""

import _thread
import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import hlox
from hlox.backends.cuda.device import graphs
from hlox.backends.cuda.device.bindings import cu
from hlox.backends.cuda.device.gpu import Gpu, OutOfMemory
from support.gpu import assert_close, needs_gpu, parse
from support.irregular import ROWS

pytestmark = [*needs_gpu, pytest.mark.filterwarnings("error:launching thunks one by one")]

V = "f32[64,64]"
STEP = f"""
    x = {V} parameter(0)
    w = {V} parameter(1)
    p = {V} dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
    y = {V} subtract(p, w)
    z = {V} multiply(y, x)
    r = ({V}, {V}) tuple(y, z)"""
EYE = np.eye(64, dtype=np.float32)


def put(array):
    return hlox.device_put(array, "cuda")


def filled(value):
    return np.full((64, 64), value, np.float32)


def step(**options):
    return hlox.compile(parse(STEP), "cuda", tf32=False, **options)


def test_results_stay_intact_while_addresses_change_and_repeat():
    executable, eye, rng = step(), put(EYE), np.random.default_rng(0)
    inputs, kept = [put(filled(n)) for n in range(24)], []
    for n in rng.choice([*range(24), *[1, 2] * 20], 400):
        kept.append((n, executable(inputs[n], eye)[rng.integers(2) :]))
        while len(kept) > rng.integers(5):
            n, results = kept.pop(0)
            assert_close(results[-1], (filled(n) - EYE) * np.float32(n))


def test_a_loop_of_calls_settles_on_two_graphs(monkeypatch):
    made, original = [], graphs._Graph
    monkeypatch.setattr(graphs, "_Graph", lambda *arguments: made.append(1) or original(*arguments))
    executable, x, eye = step(), put(filled(0)), put(EYE)
    for _ in range(50):
        x = executable(x, eye)[0]
    assert_close(x, EYE * -50)
    assert len(made) == 2


def test_a_program_is_dropped_quietly_after_python_has_cleared_the_modules_at_exit(monkeypatch):
    executable, eye, complaints = step(), put(EYE), []
    for _ in range(5):
        executable(eye, eye)
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    monkeypatch.setattr(Gpu, "_is_finalizing", lambda _: True)
    monkeypatch.setattr(graphs, "cu", None)
    del executable
    gc.collect()
    assert complaints == []


def test_collecting_a_small_result_does_not_stop_the_replays(monkeypatch):
    executable, x, eye, collected = step(), put(filled(0)), put(EYE), []
    for n in range(30):
        x, z = executable(x, eye)
        collected.append(z)
        if n == 12:
            monkeypatch.setattr(executable.runners[0], "run", None)
    for n, z in enumerate(collected):
        assert_close(z, EYE * n * (n + 1))


def test_the_quick_way_still_checks_its_arguments():
    executable, x = step(), put(EYE)
    for _ in range(3):
        executable(x, x)
    for wrong in ([x], [x, put(EYE.astype(np.int32))], [x, put(EYE.reshape(-1))], [x, None]):
        with pytest.raises(hlox.HloError):
            executable(*wrong)


def test_donation_reuses_memory_unless_it_is_shared():
    executable, x, eye = step(donate=[0]), put(filled(1)), put(EYE)
    address = x.address
    assert address in [result.address for result in executable(x, eye)]
    for _ in range(3):
        assert_close(executable(eye, eye), (EYE * 0, EYE * 0))
    assert_close(eye, EYE)


def test_threads_share_an_executable():
    executable, eye = step(), put(EYE)

    def work(n):
        x = put(filled(n))
        for _ in range(30):
            x = executable(x, eye)[0]
        return np.asarray(x)

    with ThreadPoolExecutor(6) as pool:
        for n, result in enumerate(pool.map(work, range(12))):
            assert_close(result, filled(n) - 30 * EYE)


def test_a_wait_ends_though_another_thread_keeps_the_gpu_busy():
    body = (
        "x = f32[2048,2048] parameter(0)\ny = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    )
    square, x = hlox.compile(parse(body), "cuda", tf32=False), put(np.eye(2048, dtype=np.float32))
    busy, waited = threading.Event(), threading.Event()

    def feed():
        for count in range(20_000):
            square(x)
            if count == 200:
                busy.set()
            if waited.is_set():
                return True
        return False

    with ThreadPoolExecutor(1) as pool:
        stopped_early = pool.submit(feed)
        busy.wait(60)
        x.block_until_ready()
        waited.set()
        assert stopped_early.result()


def test_memory_goes_back():
    gpu = Gpu.get()
    step()(EYE, EYE)
    gc.collect()
    gpu.release_memory()
    before = gpu.memory_in_use()
    executable = step()
    results = [executable(filled(n), EYE) for n in range(20)]
    assert gpu.memory_in_use() > before
    del results
    gpu.release_memory()
    assert gpu.memory_in_use() == before


def test_running_out_of_memory_is_survivable():
    with pytest.raises(OutOfMemory, match=r"cannot allocate 1 TiB .* are free"):
        Gpu.get().allocate(2**40)
    huge = parse("x = f32[] parameter(0)\nr = f32[1000000,1000000] broadcast(x), dimensions={}")
    with pytest.raises(hlox.HloError, match="memory"):
        hlox.compile(huge, "cuda")
    assert_close(step()(EYE, EYE)[0], EYE * 0)


@pytest.mark.parametrize("dtype", [bool, np.complex128, ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("dims", [(), (0, 3), (4, 5)])
def test_arrays_make_the_round_trip(dtype, dims):
    host = (np.arange(np.prod(dims, dtype=int)).reshape(dims) % 3).astype(dtype).T
    array = put(host)
    assert isinstance(array, hlox.Array) and array.block_until_ready() is array
    for twin in (array, pickle.loads(pickle.dumps(array))):
        np.testing.assert_array_equal(np.asarray(twin), host, strict=True)


def test_a_scalar_converts_as_numpy_s_does():
    x = put(np.float32(2.5))
    assert (float(x), int(x), complex(x), bool(x), bool(put(np.False_))) == (2.5, 2, 2.5, True, False)
    assert np.array([x, x]).tolist() == [2.5, 2.5]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(put(EYE))


def test_page_locked_memory_may_change_once_it_has_been_put():
    host = np.ones(1 << 24, np.float32)
    Gpu.get()
    cu.cuMemHostRegister(host.ctypes.data, host.nbytes, 0)
    try:
        x = put(host)
        host[-1] = 2
        assert np.asarray(x)[-1] == 1
    finally:
        cu.cuMemHostUnregister(host.ctypes.data)


def test_numpy_asks_for_a_copy_on_the_host():
    np.testing.assert_array_equal(np.from_dlpack(put(EYE), device="cpu"), EYE)


def test_pytorch_both_ways_in_stream_order():
    torch = pytest.importorskip("torch")
    executable = hlox.compile(
        parse("x = bf16[4096,4096] parameter(0)\nr = bf16[4096,4096] negate(x)"), "cuda"
    )
    eye = torch.eye(4096, device="cuda", dtype=torch.bfloat16)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for n in range(1, 6):
                result = torch.from_dlpack(executable((eye * n) @ eye @ eye @ eye))
                assert torch.equal(result, eye * -n)
    assert put(eye).address == eye.data_ptr()
    small = torch.arange(60.0, device="cuda").reshape(6, 10)
    for view in (small.T, small[1:], small[::2, 1::3], small[0].expand(3, 10)):
        np.testing.assert_array_equal(np.asarray(put(view)), view.cpu().numpy())


def test_an_exported_result_is_not_recycled():
    torch = pytest.importorskip("torch")
    executable, eye = step(), put(EYE)
    exported = torch.from_dlpack(executable(filled(5), eye)[0])
    for _ in range(5):
        executable(eye, eye)[0].block_until_ready()
    assert_close(exported.cpu().numpy(), filled(5) - EYE)


def test_the_cuda_array_interface_both_ways():
    cupy = pytest.importorskip("cupy")

    class Bare:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    host = np.arange(24.0).reshape(4, 6)
    array = put(Bare(cupy.asarray(host)[::-1, 1:]))
    np.testing.assert_array_equal(cupy.asarray(Bare(array)).get(), host[::-1, 1:])


def test_jax_both_ways(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX does not use the GPU")
    y, _ = jax.block_until_ready(step()(jax.numpy.asarray(filled(3)), jax.numpy.eye(64)))
    assert_close(jax.numpy.from_dlpack(y), filled(3) - EYE)


def test_a_host_callback_may_call_hlox():
    from hlox import custom_calls

    inner = step()
    custom_calls.register("inner_step", replace=True)(lambda call, x: np.asarray(inner(x, EYE)[0]))
    body = f"""
        x = {V} parameter(0)
        n = {V} negate(x)
        c = {V} custom-call(n), custom_call_target="inner_step"
        r = {V} add(c, n)"""
    outer = hlox.compile(parse(body), "cuda")
    for _ in range(3):
        assert_close(outer(filled(2)), filled(-4) - EYE)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_ends_a_wait_and_leaves_the_work_running():
    helpers = f"""
    test {{ t = (s32[], {V}) parameter(0)  i = s32[] get-tuple-element(t), index=0
            zero = s32[] constant(0)  ROOT more = pred[] compare(i, zero), direction=GT }}
    body {{ t = (s32[], {V}) parameter(0)  i = s32[] get-tuple-element(t), index=0
            x = {V} get-tuple-element(t), index=1  one = s32[] constant(1)  j = s32[] subtract(i, one)
            y = {V} dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
            ROOT next = (s32[], {V}) tuple(j, y) }}"""
    body = f"""n = s32[] parameter(0)  x = {V} parameter(1)  start = (s32[], {V}) tuple(n, x)
        end = (s32[], {V}) while(start), condition=test, body=body"""
    executable = hlox.compile(parse(body, helpers), "cuda")
    left, x = executable(np.int32(300_000), EYE)
    timer = threading.Timer(0.01, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        x.block_until_ready()
        timer.join()
    assert not cu.cuStreamQuery(x.gpu.stream)
    assert np.asarray(left) == 0
    assert_close(x, EYE)


def test_an_array_of_more_than_two_billion_elements():
    rows, columns = 65_600, 32_800
    whole = f"u8[{rows},{columns}]"
    made = f"""i = u32[{rows},{columns}] iota(), iota_dimension=0
        j = u32[{rows},{columns}] iota(), iota_dimension=1
        ij = u32[{rows},{columns}] xor(i, j)
        x = {whole} convert(ij)"""
    x = hlox.compile(parse(made), "cuda")()

    def last_row(body, helpers="", dims=(rows, columns)):
        y = hlox.compile(parse(f"x = {whole} parameter(0)\n{body}", helpers), "cuda")(x)
        cut = f"""y = u8[{dims[0]},{dims[1]}] parameter(0)
            r = u8[1,{dims[1]}] slice(y), slice={{[{dims[0] - 1}:{dims[0]}], [0:{dims[1]}]}}"""
        return np.asarray(hlox.compile(parse(cut), "cuda")(y))[0]

    add = "add { a = u8[] parameter(0)  b = u8[] parameter(1)  ROOT s = u8[] add(a, b) }"
    row = (np.arange(columns) ^ (rows - 1)).astype(np.uint8)
    column = (np.arange(rows) ^ (columns - 1)).astype(np.uint8)
    zero = "zero = u8[] constant(0)\n"
    assert_close(last_row(f"y = {whole} not(x)"), ~row)
    assert_close(
        last_row(f"y = u8[{columns},{rows}] transpose(x), dimensions={{1,0}}", "", (columns, rows)), column
    )
    sums = (
        f"{zero}s = u8[{rows}] reduce(x, zero), dimensions={{1}}, to_apply=add\ny = u8[1,{rows}] reshape(s)"
    )
    assert last_row(sums, add, (1, rows))[-1] == row.sum(dtype=np.uint8)
    window = f"window={{size=1x{columns} pad=0_0x{columns - 1}_0}}"
    assert_close(
        last_row(f"{zero}y = {whole} reduce-window(x, zero), {window}, to_apply=add", add),
        row.cumsum(dtype=np.uint8),
    )
    scatter = f"""at = s32[2,1] constant({{{{{rows - 1}}}, {{{rows - 1}}}}})
        new = u8[2,{columns}] slice(x), slice={{[{rows - 2}:{rows}], [0:{columns}]}}
        y = {whole} scatter(x, at, new), {ROWS}, to_apply=add"""
    assert_close(last_row(scatter, add), row + row + (row ^ np.uint8(1)))
