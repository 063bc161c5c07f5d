"""Several devices in one process: collectives on each backend, and what a fault does to the others."""

import runpy
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hlox
from hlox.backends.cpu import meetings
from hlox.hlo import machine
from support.collectives import (
    FAULTS,
    PROGRAMS,
    braces,
    channel,
    channels,
    check_devices,
    faulty,
    on_host,
    program,
    reducer,
)
from support.gpu import kinds, needs_gpu
from support.rewrites import module_of

COMPILED = ["cpu", "cuda-sim", pytest.param("cuda", marks=needs_gpu)]
compiled = pytest.mark.parametrize("device", COMPILED)
everywhere = pytest.mark.parametrize("device", ["interpreter", *COMPILED])


def summing(size, replicas=2):
    return module_of(
        f"x = f32[{size}] parameter(0)\n r = f32[{size}] all-reduce(x), to_apply=add_f32", replicas=replicas
    )


@compiled
@pytest.mark.parametrize("build", PROGRAMS)
def test_every_collective_matches_the_interpreter(build, device):
    check_devices(build(4), device)


@compiled
def test_the_four_group_modes(device):
    modes = ["replica_groups={{1,0}}", "replica_groups={{1,0}}, channel_id=1"]
    lines = ["x = s32[2] parameter(0)", "out_r = u32[] replica-id()", "out_p = u32[] partition-id()"]
    lines += [
        f"out0 = s32[4] all-gather(x), dimensions={{0}}, {modes[0]}",
        f"out1 = s32[12] all-gather(x), dimensions={{0}}, {modes[1]}",
        "out2 = s32[2] collective-permute(x), channel_id=2, source_target_pairs={{0,2},{2,1}}",
        f"out3 = s32[2] all-reduce(x), channel_id=3, replica_groups={braces([5, 0], [1, 2, 4], [3])}, "
        "use_global_device_ids=true, to_apply=xor.s32",
    ]
    check_devices(program(lines, reducer("xor", "s32"), replicas=2, partitions=3), device)


@everywhere
def test_sixty_four_devices(device):
    results = hlox.compile(summing(3, 64), device).run([(np.full(3, n, np.float32),) for n in range(64)])
    assert np.array_equal(results, np.full((64, 3), 63 * 32))


def test_send_and_recv_pass_values_along():
    x = [np.full(4, 10**n, np.int32) for n in range(3)]
    results = hlox.compile(channels(3), "interpreter").run([(own, np.zeros(70001, np.float32)) for own in x])
    assert [ring[1][0] for ring, _ in results] == [100, 1, 10]
    assert [line[0] for _, line in results] == [1, 13, 133]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("channel_id=1", "needs its devices"),
        ("channel_id=1, is_host_transfer=true", "no host that listens"),
        (channel(0, (0, 0)), "no device as its own target"),
        (channel(0, (0, 2)), "names replica 2, but the program has 2"),
        (channel(1, (0, 1)), "names partition 1, but the program has 1"),
    ],
)
def test_a_send_that_cannot_run_is_refused(attributes, message):
    text = f"x = s32[] parameter(0)\n t = token[] after-all()\n s = (s32[], u32[], token[]) send(x, t), {attributes}"
    with pytest.raises(hlox.HloError, match=message):
        hlox.compile(module_of(text, replicas=2))


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        ("s32[4] all-reduce(x), to_apply=max_s32", ["kNcclAllReduce"]),
        ("s32[4] all-reduce(x), to_apply=xor.s32", ["kNcclAllGather", "kKernel"]),
        ("s32[4] all-reduce(x), replica_groups={{0},{1}}, to_apply=add_s32", ["kCopy"]),
        ("s32[2] reduce-scatter(x), dimensions={0}, to_apply=mul_s32", ["kNcclReduceScatter"]),
        ("s32[4] all-to-all(x), dimensions={0}", ["kNcclAllToAll"]),
        ("s32[4] collective-permute(x), source_target_pairs={{0,1}}", ["kCollectivePermute"]),
    ],
)
def test_the_gpus_thunks(collective, expected):
    module = module_of(f"x = s32[4] parameter(0)\n r = {collective}", reducer("xor", "s32"), replicas=2)
    assert kinds(hlox.compile(module, "cuda-sim")) == expected


@compiled
def test_independent_work_is_scheduled_between_start_and_done(device):
    lines = """x = f32[8] parameter(0)
        y = f32[20000] parameter(1)
        out_sum = f32[8] all-reduce(x), to_apply=add_f32
        out_work = f32[20000] negate(y)"""
    prefix = "kCollective" if device == "cpu" else "kNcclAllReduce"
    executable = check_devices(program([lines], replicas=2), device)
    assert kinds(executable) == [f"{prefix}Start", "kKernel", f"{prefix}Done"]


@compiled
def test_a_device_computes_after_its_start_while_another_has_yet_to_come(device):
    """Device 1 gets its operand only once device 0 has sent something from between its start and done."""
    text = """t = token[] after-all()
        fed = (f32[100000], token[]) infeed(t)
        x = f32[100000] get-tuple-element(fed), index=0
        start = f32[100000] all-reduce-start(x), to_apply=add_f32
        sent = token[] outfeed(x, t), control-predecessors={start}
        ROOT done = f32[100000] all-reduce-done(start), control-predecessors={sent}"""
    executable = hlox.compile(module_of(text, replicas=2), device)
    executable.infeed(np.ones(100000, np.float32), 0)
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(executable.run, [(), ()])
        executable.infeed(2 * executable.outfeed(0, timeout=60), 1)
        assert np.array_equal(results.result(), np.full((2, 100000), 3))


@pytest.mark.parametrize("spare_threads", [0, 3])
@pytest.mark.parametrize("size", [300_001, 2_100_001])
def test_large_sums_are_shared_out_and_exact(monkeypatch, size, spare_threads):
    monkeypatch.setattr(machine, "thread_limit", lambda: 2 + spare_threads)
    executable = hlox.compile(summing(size))
    x, y = np.random.default_rng(0).random((2, size), np.float32)
    for turn in range(5):
        assert all(np.array_equal(result, x + turn + y) for result in executable.run([(x + turn,), (y,)]))


@everywhere
def test_devices_may_donate_the_same_array(device):
    text = "x = s32[300] parameter(0)\n y = s32[300] add(x, x)\n r = s32[300] all-reduce(y), to_apply=add_s32"
    x = hlox.device_put(np.ones(300, np.int32), device)
    results = hlox.compile(module_of(text, replicas=3), device, donate=[0]).run([(x,)] * 3)
    assert np.array_equal(results, np.full((3, 300), 6))


def test_threads_run_one_executable_at_once():
    executable = hlox.compile(summing(50, 3))

    def work(n):
        return all(executable.run([(np.full(50, n, np.float32),)] * 3)[2][49] == 3 * n for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_collective_keeps_its_own_reducer_s_code(monkeypatch):
    made = []

    def uncached(*key, compile_reducer=meetings._combiner.__wrapped__):
        library, symbol = compile_reducer(*key)
        made.append(weakref.ref(library))
        return library, symbol

    monkeypatch.setattr(meetings, "_combiner", uncached)
    executable = hlox.compile(summing(50, 3))
    assert executable.run([(np.ones(50, np.float32),)] * 3)[2][49] == 3
    assert [library() is not None for library in made] == [True]


@everywhere
def test_a_wrong_argument_names_its_device(device):
    executable, x = hlox.compile(summing(2), device), np.ones(2, np.float32)
    with pytest.raises(hlox.HloError, match=r"\(x\) on device 1 must be f32\[2\]"):
        executable.run([(x,), (x[:1],)])
    with pytest.raises(hlox.HloError, match="a list of 2 tuples"):
        executable.run([(x,)])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"timeout": 0}, "positive number"), ({"transport": "tcp"}, "no transport 'tcp'")],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hlox.compile(summing(2), **options)


def test_the_example_trains_alike_on_one_device_and_on_two():
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "data_parallel.py"))["train"]
    alone, together = (train("cpu", replicas)[0] for replicas in (1, 2))
    np.testing.assert_allclose(together, alone, rtol=1e-4)
    assert together[-1] < together[0] / 5


# Faults


@pytest.fixture
def misbehave():
    released = threading.Event()

    @hlox.custom_calls.register("misbehave")
    def function(_call, fault):
        if fault == FAULTS["raise"]:
            raise ValueError("a bad batch")
        released.wait()
        return fault

    yield
    released.set()
    hlox.custom_calls.unregister("misbehave")


def check_fault(executable, fault, kind, message):
    with pytest.raises(kind, match=message):
        executable.run([(0, 100), (FAULTS[fault], 100), (0, 100)])
    assert on_host(executable.run([(0, 1), (0, 2), (0, 3)])) == (6, 6, 6)


@everywhere
def test_a_device_that_finishes_without_coming_is_named_at_once(device):
    executable = hlox.compile(faulty(3), device, timeout=float("inf"))
    check_fault(executable, "skip", hlox.ExecutionError, "at total stopped waiting: device 1 finished")


@pytest.mark.parametrize("device", ["interpreter", "cpu", "cuda-sim"])
def test_a_device_in_an_endless_loop_is_named_after_the_time_out(device, monkeypatch):
    monkeypatch.setenv("HLOX_TIMEOUT", "0.5")
    executable = hlox.compile(faulty(3), device, disable_passes=["fuse-small-loops"] * (device == "cuda-sim"))
    check_fault(executable, "spin", hlox.ExecutionError, r"at total .* device 1 did not come .* of 0\.5 s")


@everywhere
def test_a_device_that_is_stuck_in_a_callback_is_left_behind(device, misbehave):
    executable = hlox.compile(faulty(3), device, timeout=0.5)
    check_fault(executable, "sleep", hlox.ExecutionError, "at total stopped waiting: device 1 did not come")


@everywhere
def test_an_exception_on_one_device_comes_through_and_stops_the_others(device, misbehave):
    executable = hlox.compile(faulty(3), device, timeout=float("inf"))
    # A GPU's schedule may be cancelled before it gets as far as the collective.
    others = "" if device.startswith("cuda") else ".*device [02] at total"
    check_fault(executable, "raise", ValueError, f"(?s)a bad batch.*device 1 raised this{others}")


def test_a_c_function_that_fails_on_one_device_stops_the_others():
    hlox.custom_calls.register_c("misbehave", hlox.custom_calls.C_FUNCTION(lambda *_: 7))
    try:
        executable = hlox.compile(faulty(3), timeout=float("inf"))
    finally:
        hlox.custom_calls.unregister("misbehave")
    check_fault(
        executable, "raise", hlox.ExecutionError, "(?s)status 7.*device 1 raised this.*device 0 at total"
    )


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize("faults", [("none", "spin"), ("spin", "none"), ("skip", "spin")])
@pytest.mark.usefixtures("interruptible")
def test_a_signal_stops_every_device(device, faults):
    executable = hlox.compile(faulty(2), device, timeout=float("inf"))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            executable.run([(FAULTS[fault], 1) for fault in faults])
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert np.array_equal(executable.run([(0, 1), (0, 2)]), [3, 3])
