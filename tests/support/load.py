"""Programs and measures for the tests, and the benchmark, that put the CPU runtime under load."""

from __future__ import annotations

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal  # Not lazily, since a fork could catch that import half done.

import hlox

ADD = "ENTRY main {\nx = f32[4] parameter(0)\ny = f32[4] parameter(1)\nROOT z = f32[4] add(x, y)\n}"

ENDLESS = """
test {
  x = f32[SIZE] parameter(0)
  first = f32[1] slice(x), slice={[0:1]}
  value = f32[] reshape(first)
  limit = f32[] constant(-2)
  ROOT go = pred[] compare(value, limit), direction=GT
}
step {
  x = f32[SIZE] parameter(0)
  ROOT y = f32[SIZE] sine(x)
}
ENTRY main {
  x = f32[SIZE] parameter(0)
  ROOT y = f32[SIZE] while(x), condition=test, body=step
}"""
"""Ends at once if the first element is below -2, and otherwise never."""


def threaded_program(rows: int = 512, scale: float = 0.5) -> str:
    """A dot, a row reduction and a full one, all large enough for the pool, with temporaries between."""
    return f"""
    sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
    ENTRY main {{
      x = f32[{rows},384] parameter(0)
      w = f32[384,384] parameter(1)
      scale = f32[] constant({scale})
      scales = f32[{rows},384] broadcast(scale), dimensions={{}}
      h = f32[{rows},384] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
      scaled = f32[{rows},384] multiply(h, scales)
      y = f32[{rows},384] sine(scaled)
      z = f32[{rows},384] dot(y, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
      zero = f32[] constant(0)
      columns = f32[384] reduce(z, zero), dimensions={{0}}, to_apply=sum
      total = f32[] reduce(y, zero), dimensions={{0,1}}, to_apply=sum
      ROOT all = (f32[{rows},384], f32[384], f32[]) tuple(y, columns, total)
    }}"""


def threaded_arguments(seed: int, rows: int = 512) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, 384), np.float32), rng.standard_normal((384, 384), np.float32)


def same_bits(got: tuple[np.ndarray, ...], want: tuple[np.ndarray, ...]) -> bool:
    return [x.tobytes() for x in got] == [x.tobytes() for x in want]


def in_a_new_process(code: str, **environment: str) -> list[str]:
    """The words that `code` prints. It must succeed, and write no errors."""
    preamble = "import os, signal, threading, time, numpy as np, hlox\nfrom support.load import *\n"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-W", "ignore", "-c", preamble + textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def in_a_child(function: Callable[[], int], seconds: int = 60) -> int:
    """Forks, and gives the child's exit code: what `function` returns there, or minus SIGALRM if it hangs."""
    with warnings.catch_warnings(action="ignore"):  # Python and JAX both warn of a fork among threads.
        child = os.fork()
    if child == 0:
        code = 255
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            code = function()
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def compile_and_run(seed: int) -> None:
    """One of a few small programs that between them use a kernel, a collective and LAPACK."""
    size = 5 + seed % 4
    x, shape = 4 * np.eye(size, dtype=np.float32), f"f32[{size},{size}]"
    op, replicas, factor = [
        ("add(x, x)", 1, 2),
        ("all-reduce(x), to_apply=sum", 2, 2),
        ("cholesky(x), lower=true", 1, 0.5),
    ][seed % 3]
    text = f"""sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
        ENTRY main {{ x = {shape} parameter(0)  ROOT y = {shape} {op} }}"""
    results = hlox.compile(hlox.parse(text), replicas=replicas).run([(x,)] * replicas)
    assert_array_equal(results, [factor * x] * replicas)


def forks_among_busy_threads(count: int) -> int:
    """How many of `count` children fail to compile and run, when forked while other threads do nothing else."""
    stop, interval, thresholds = threading.Event(), sys.getswitchinterval(), gc.get_threshold()

    def keep_busy(seed: int) -> None:
        while not stop.is_set():
            compile_and_run(seed := seed + 1)

    def child(seed: int) -> int:
        compile_and_run(seed)
        return not gc.isenabled()

    with ThreadPoolExecutor(3) as threads:
        try:
            sys.setswitchinterval(1e-5)
            gc.set_threshold(20, 2)
            busy = [threads.submit(keep_busy, seed) for seed in range(3)]
            failures = sum(in_a_child(partial(child, seed)) != 0 for seed in range(count))
        finally:
            stop.set()
            sys.setswitchinterval(interval)
            gc.set_threshold(*thresholds)
    for thread in busy:
        thread.result()
    return failures


def resident_bytes() -> int:
    """Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def thread_count() -> int:
    """Linux only. Counts native threads too."""
    return len(os.listdir("/proc/self/task"))
