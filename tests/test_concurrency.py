"""First use from several threads, forks among busy threads, and interrupts at any moment."""

from __future__ import annotations

import ast
import gc
import itertools
import re
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from llvmlite.binding import ffi

import hlox
from hlox.concurrency import built_once, cached_property, process_lock
from hlox.hlo.collector import collector_paused
from hlox.interrupts import uninterrupted
from hlox.kernel import jit
from hlox.runtime.cache import Cache, key
from support.collectives import faulty
from support.load import ADD, compile_and_run, in_a_child, in_a_new_process

PACKAGE = Path(hlox.__file__).parent


@contextmanager
def meanwhile(wait_inside):
    """Another thread calls `wait_inside(wait)`, and stays in `wait` until the block ends."""
    arrived, released = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(wait_inside, lambda: (arrived.set(), released.wait()))
        try:
            assert arrived.wait(60)
            yield
        finally:
            released.set()
        other.result()


def inside(context):
    def wait_inside(wait):
        with context:
            wait()

    return wait_inside


def test_threads_may_be_the_first_to_use_hlox_all_at_once():
    code = """
        uses = [
            lambda: hlox.verify,
            lambda: hlox.analysis,
            lambda: hlox.passes.get("cse"),
            lambda: hlox.parse(ADD),
            *(partial(compile_and_run, seed) for seed in range(3)),
        ]
        start = threading.Barrier(len(uses))
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(len(uses)) as threads:
            print(len(list(threads.map(lambda use: (start.wait(), use()), uses))))
    """
    assert in_a_new_process(code) == ["7"]


def unlocked_imports(node, *, in_function=False):
    """The modules of hlox that functions import without `importing`."""
    if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "importing()":
        return
    if in_function and isinstance(node, ast.Import | ast.ImportFrom):
        name = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        if name.startswith("hlox"):
            yield name
    for child in ast.iter_child_nodes(node):
        yield from unlocked_imports(child, in_function=in_function or isinstance(node, ast.FunctionDef))


def test_the_library_imports_lazily_only_under_the_lock():
    paths = [path for path in PACKAGE.rglob("*.py") if any(unlocked_imports(ast.parse(path.read_text())))]
    # The command line has one thread.
    assert {path.parent.name for path in paths} == {"cli"}


def test_one_thread_may_start_jaxs_backends_as_another_first_uses_hlox():
    pytest.importorskip("jax")
    code = """
        import sys, threading, jax, hlox.jax
        from hlox.concurrency import importing
        starting = threading.Thread(target=hlox.jax.register)
        with importing():
            starting.start()
            starting.join(0.2)
            assert "hlox.formats" not in sys.modules
        starting.join()
        assert hlox.jax._is_registered
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(code)]).returncode == 0


def test_threads_that_race_get_the_one_value_that_was_built():
    start = threading.Barrier(4)

    @built_once
    def build(number):
        threading.Event().wait(0.02)
        return [number]

    with ThreadPoolExecutor(4) as threads:
        values = list(threads.map(lambda _: (start.wait(), build(1))[1], range(4)))
    assert all(value is values[0] for value in values) and build(2) == [2]


def test_children_of_busy_threads_can_compile_and_run():
    assert in_a_new_process("print(forks_among_busy_threads(12))") == ["0"]


def test_a_fork_waits_for_an_import_that_makes_a_logger():
    code = """
        from hlox.concurrency import importing
        import logging, os, signal, threading, time
        signal.alarm(60)
        arrived = threading.Event()
        def load():
            with importing():
                arrived.set()
                time.sleep(0.1)
                logging.getLogger("new")
        threading.Thread(target=load).start()
        arrived.wait()
        if os.fork() == 0:
            os._exit("new" not in logging.root.manager.loggerDict)
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    # Nothing may import `logging` first, as `in_a_new_process` does.
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", textwrap.dedent(code)]).returncode == 0


def test_llvm_is_called_only_under_the_lock_that_a_fork_waits_for():
    was_locked = []
    callbacks = (lambda: was_locked.append(process_lock._is_owned())), (lambda: None)
    gc.collect()
    ffi.register_lock_callback(*callbacks)
    try:
        for seed in range(3):
            compile_and_run(seed)
        gc.collect()
    finally:
        ffi.unregister_lock_callback(*callbacks)
    assert set(was_locked) == {True}


def test_code_that_is_dropped_while_another_thread_compiles_is_freed_later():
    executable = hlox.compile(hlox.parse(ADD))
    tracker = executable._code._tracker
    with meanwhile(inside(process_lock)):
        del executable
        gc.collect()
        assert not tracker.closed
    jit.load(jit.compile_object("define void @f() { ret void }", jit.host_target()), ["f"])
    assert tracker.closed


def test_a_linker_outlives_the_last_code_that_it_loaded():
    code = jit.compile_object("define void @f() { ret void }", jit.host_target())
    jit._linker.cache_clear()
    library = jit.load(code, ["f"])
    linker, tracker = weakref.ref(jit._loaded[max(jit._loaded)][1]), library._tracker
    jit._linker.cache_clear()
    was_alive, close = [], tracker.close
    tracker.close = lambda: (was_alive.append(linker() is not None), close())
    del library
    assert was_alive == [True] and linker() is None


def test_a_child_collects_garbage_though_another_thread_had_paused_that():
    with meanwhile(inside(collector_paused())):
        assert (gc.isenabled(), in_a_child(gc.isenabled)) == (False, True)


def test_a_child_can_read_a_property_that_another_thread_was_computing():
    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        @cached_property
        def value(self):
            return self.compute()

    with meanwhile(lambda wait: Lazy(wait).value):
        assert in_a_child(lambda: Lazy(lambda: 7).value, seconds=10) == 7
    pythons_own = re.compile(r"functools(\.| import .*)cached_property")
    assert [path.name for path in PACKAGE.rglob("*.py") if pythons_own.search(path.read_text())] == [
        "concurrency.py"
    ]


def interrupted_everywhere(act):
    """Calls `act` again and again, with Ctrl-C at each later call or return in hlox. Yields after each."""
    for moment in itertools.count():
        moments = itertools.count()

        def profile(frame, event, _, moment=moment, moments=moments):
            in_hlox = event in ("call", "c_return") and frame.f_code.co_filename.startswith(str(PACKAGE))
            started_a_thread = event == "return" and frame.f_code is threading.Thread.start.__code__
            if (in_hlox or started_a_thread) and next(moments) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(profile)
            act()
        except KeyboardInterrupt:
            yield
            continue
        finally:
            sys.setprofile(None)
        assert 10 < next(moments) <= moment, "an interrupt was swallowed"
        return


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_an_interrupt_at_any_moment_of_a_run_leaves_no_device_running(device):
    executable, arguments = hlox.compile(faulty(2), device, timeout=float("inf")), [(0, 1), (0, 2)]
    assert np.array_equal(executable.run(arguments), [3, 3])
    earlier = set(threading.enumerate())
    for _ in interrupted_everywhere(lambda: executable.run(arguments)):
        for thread in set(threading.enumerate()) - earlier:
            thread.join(10)
            assert not thread.is_alive()
        assert np.array_equal(executable.run(arguments), [3, 3])


def test_an_interrupt_at_any_moment_of_a_store_comes_through_and_spoils_no_entry(tmp_path):
    cache, name = Cache(tmp_path), key("entry")
    for _ in interrupted_everywhere(lambda: cache.store(name, [b"code"])):
        assert cache.load(name) in (None, [b"code"])


def test_ctrl_c_at_any_moment_in_llvm_crashes_nothing_and_leaves_no_lock_held():
    code = """
    import gc, itertools, sys
    from hlox.concurrency import importing, process_lock
    from hlox.kernel import jit

    def work():
        with importing():
            jit.load(jit.compile_object("define void @f() { ret void }", jit.host_target()), ["f"])

    def is_over_before(moment):
        events = itertools.count()
        sys.setprofile(lambda *_: next(events) == moment and signal.raise_signal(signal.SIGINT))
        try:
            work()
            sys.setprofile(None)
        except KeyboardInterrupt:
            sys.setprofile(None)
            caught.append(moment)
        gc.collect(1)
        assert not process_lock._is_owned() and signal.getsignal(signal.SIGINT) is handler
        return next(events) <= moment

    sys.unraisablehook = lambda _: None  # Python drops an interrupt that comes in a finaliser.
    signal.signal(signal.SIGINT, handler := signal.default_int_handler)
    work()
    caught = []
    print(next(filter(is_over_before, itertools.count())), len(caught))
    """
    moments, caught = map(int, in_a_new_process(code))
    assert moments > 500 and caught > 0.95 * moments


def test_a_child_hears_ctrl_c_though_the_main_thread_was_holding_it_back():
    def handler(*_):
        heard.append(True)

    def child():
        signal.raise_signal(signal.SIGINT)
        return len(heard)

    heard, before = [], signal.signal(signal.SIGINT, handler)
    try:
        with uninterrupted(), ThreadPoolExecutor(1) as thread:
            assert thread.submit(in_a_child, child).result() == 1
            assert child() == 0
        assert heard == [True]
    finally:
        signal.signal(signal.SIGINT, before)
