"""The plugin as a part of a process: errors, memory, threads, signals, start and exit."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hlox
from support.plugin import assert_agree, jax, normal, run_script

pytestmark = pytest.mark.usefixtures("on_hlox")
jnp = jax.numpy


def test_a_refusal_is_a_jax_exception():
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r'INVALID_ARGUMENT.*unknown custom call target "odd"'
    ):
        jax.ffi.ffi_call("odd", jax.ShapeDtypeStruct((2,), np.float32))(normal(2))


def test_a_registered_target_serves_ffi_call():
    hlox.custom_calls.register("test.scale")(lambda call, x: x * np.float32(call.options["factor"]))
    try:
        scale = jax.ffi.ffi_call("test.scale", jax.ShapeDtypeStruct((2,), np.float32))
        assert_agree(scale(normal(2), factor=3), normal(2) * 3)
    finally:
        hlox.custom_calls.unregister("test.scale")


def test_a_callback_s_exception_is_a_jax_exception():
    def checked(x):
        if x < 0:
            raise ArithmeticError("no negatives")
        return x

    function = jax.jit(lambda x: jax.pure_callback(checked, x, x) + 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ArithmeticError: no negatives"):
        function(-1.0)
    assert function(1.0) == 2


def test_running_out_of_memory_is_a_jax_exception():
    with pytest.raises(jax.errors.JaxRuntimeError, match="memory"):
        jnp.arange(2**20, dtype=np.float32)[:, None] + jnp.zeros(2**20)


def test_buffers_are_freed_when_jax_drops_them():
    def in_use():
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    gc.collect()
    before = in_use()
    x = jax.device_put(normal(1000))
    y = jax.jit(jnp.negative)(x)
    assert in_use() == before + 8000
    x.delete()
    assert in_use() == before + 4000
    del y
    assert in_use() == before


def test_arrays_and_executables_go_with_their_last_user(monkeypatch):
    watched, compile_module = [], hlox.compiler.compile_with

    def spy(*arguments, **options):
        executable = compile_module(*arguments, **options)
        watched.append(weakref.ref(executable))
        run = executable.__call__

        def call(*arrays):
            results = run(*arrays)
            watched.extend(weakref.ref(x) for x in results if isinstance(x, np.ndarray))
            return results

        executable.__call__ = call
        return executable

    monkeypatch.setattr(hlox.compiler, "compile_with", spy)
    function = jax.jit(lambda x: x * 3)
    view = np.asarray(function(normal(1000)))
    function(normal(1000, seed=1))
    np.testing.assert_array_equal(view, normal(1000) * 3)
    del view, function
    jax.clear_caches()
    gc.collect()
    assert watched
    assert [reference() for reference in watched] == [None] * len(watched)


def test_threads_compile_and_call_at_once():
    shared = jax.jit(lambda x: x + 1, donate_argnums=0)

    def work(number):
        x = jax.jit(lambda: jnp.full(300, number))()
        for _ in range(200):
            x = shared(x)
        return int(np.asarray(x)[-1])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [200, 201, 202, 203]


def test_a_donation_spares_an_array_that_another_thread_is_reading():
    started, donated = threading.Event(), threading.Event()

    def wait_for_the_donation():
        started.set()
        assert donated.wait(60)
        return np.float32(0)

    if jax.devices()[0].device_kind == "cuda":
        pytest.skip("a run that waits for the host holds up the GPU's one stream")
    x = jax.device_put(normal(1000))
    read = jax.jit(lambda x: x + jax.pure_callback(wait_for_the_donation, jnp.float32(0)))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read, x)
        assert started.wait(60)
        doubled = jax.jit(lambda x: x * 2, donate_argnums=0)(x)
        donated.set()
    assert_agree([reading.result(), doubled], [normal(1000), 2 * normal(1000)], 0)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_an_endless_loop():
    endless = jax.jit(lambda x, end: jax.lax.while_loop(lambda v: v < end, lambda v: jnp.sin(v) + 1, x))
    for _ in range(2):  # The second call takes JAX's fast path, which has no Python around it.
        endless(0.0, 1.0)
    if jax.devices()[0].device_kind == "cuda":
        pytest.skip("a loop inside one GPU kernel cannot be stopped")
    main = threading.main_thread().ident
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
        endless(0.0, 9.0)
    assert endless(0.0, 1.0) == 1


def test_ctrl_c_stops_a_compile(monkeypatch):
    function = jax.jit(lambda x: x - 7)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hlox.compiler, "compile_with", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        function(1)
    assert function(1) == -6


def test_ctrl_c_during_a_transfer(monkeypatch):
    pending = [signal.SIGINT]

    def interrupted(_, array):
        while pending:
            signal.raise_signal(pending.pop())
        return array.copy()

    monkeypatch.setattr("hlox.jax.pjrt.client.Device.copy_of", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jax.device_put(normal(3))


def test_a_process_starts_on_hlox_and_exits_with_work_in_flight():
    status, output, errors = run_script(
        """
        import threading, time, jax

        class Late:
            "Dies while Python shuts down, and lingers so that one of the threads comes back from its run."

            def __del__(self, sleep=time.sleep):
                self.array.delete()
                sleep(0.5)

        print(jax.default_backend(), jax.device_count())
        started = threading.Semaphore(0)

        @jax.jit
        def count(end):
            jax.debug.callback(started.release)
            return jax.lax.while_loop(lambda v: v[0] < end, lambda v: (v[0] + 1, v[1] / 3 + 1), (0, 1.0))

        late = Late()
        late.array, late.cycle = count(1)[1], late
        for end in 2**31 - 1, 5 * 10**7:
            threading.Thread(target=count, args=(end,), daemon=True).start()
        for _ in range(3):
            started.acquire()
        time.sleep(0.05)
        """,
        HLOX_DEVICE="cpu",
        HLOX_DEVICE_COUNT="3",
    )
    assert (status, output) == (0, "hlox 3\n"), errors


def test_python_exits_while_daemon_threads_keep_making_calls():
    status, _, errors = run_script("""
        import threading, jax, numpy as np

        step, started = jax.jit(lambda x: x + 1), threading.Semaphore(0)

        def work():
            step(np.ones(4))
            started.release()
            while True:
                np.asarray(step(np.ones(4)))

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
            started.acquire()
    """)
    assert status == 0, errors


def test_python_exits_while_a_native_thread_that_it_joins_is_dropping_an_executable():
    """As jaxlib's compiling threads do. This one starts after every other exit hook, and never gets the GIL."""
    status, output, errors = run_script("""
        import atexit, ctypes, os, sys

        libc, thread, owner = ctypes.PyDLL(None), ctypes.c_size_t(), object()
        executable = (ctypes.py_object * 3)(None, None, owner)
        arguments = (ctypes.c_size_t * 3)(0, 0, ctypes.addressof(executable))

        @atexit.register
        def start():
            sys.setswitchinterval(100)
            libc.pthread_create(ctypes.byref(thread), None, destroy, arguments)
            libc.usleep(100_000)

        class Client:
            def __del__(self, join=libc.pthread_join, write=os.write, thread=thread):
                write(1, b"joined %d" % join(thread, None))

        import jax
        from hlox.jax.pjrt import plugin

        jax.devices()
        destroy, client = ctypes.c_size_t(plugin.library()._code["Executable_Destroy"]), Client()
        sys.client = client
    """)
    assert (status, output) == (0, "joined 0"), errors


def test_jax_is_unchanged_unless_hlox_is_asked_for():
    status, output, errors = run_script(
        """
        import sys, jax.extend.backend
        print("hlox" in jax.extend.backend.backends(), sorted(m for m in sys.modules if m.startswith("hlox")))
        """,
        JAX_PLATFORMS="",
    )
    assert (status, output) == (0, "False []\n"), errors
    assert "hlox" not in errors


def test_a_missing_private_name_is_explained():
    _, _, errors = run_script("""
        import jax._src.interpreters.mlir as mlir, jax
        del mlir._platforms_with_donation
        jax.devices()
    """)
    assert "_platforms_with_donation, which jaxlib" in errors
    assert "hlox is tested with jax 0.10 to 0.12" in errors


@pytest.mark.parametrize(("name", "value"), [("HLOX_DEVICE", "tpu"), ("HLOX_DEVICE_COUNT", "0")])
def test_a_bad_setting_is_explained(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{name} is '{value}'"):
        pytest.importorskip("jaxlib.xla_client").make_c_api_client("hlox")


@pytest.mark.parametrize(("setting", "compiles"), [("", [True, False]), ("off", [False])])
def test_a_small_program_starts_as_a_draft_unless_told_not_to(setting, compiles):
    status, output, errors = run_script(
        """
        import jax, numpy as np
        from hlox.backends.cpu import assemble, drafts

        seen, plain, drafts._PATIENCE_SECONDS = [], assemble.assemble, 1e-12
        assemble.assemble = lambda *given, **how: seen.append(how["draft"]) or plain(*given, **how)
        step, x = jax.jit(lambda x: x + 1, donate_argnums=0), jax.device_put(np.zeros(2))
        print(step(step(step(x))), seen)
        """,
        HLOX_DEVICE="cpu",
        HLOX_DRAFTS=setting,
    )
    assert (status, output) == (0, f"[3. 3.] {compiles}\n"), errors


def test_private_names_stay_in_one_module():
    sources = Path(hlox.__file__).parent.rglob("*.py")
    users = [path.name for path in sources if any(name in path.read_text() for name in ("jax._", "jaxlib._"))]
    assert users == ["jaxlib_bridge.py"]
