"""Drafts: small programs that start on unoptimised machine code, and get LLVM's best once they prove busy.

Op-by-op JAX compiles hundreds of programs and runs most for microseconds, so optimising them costs more
than it saves. A draft is made from the same LLVM text as the final code, which leaves LLVM no freedom
in rounding. So both give the same results, but for the sign and payload of a NaN.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from hlox.analysis import cost
from hlox.backends.cpu import native
from hlox.backends.cpu.binary import Binary, object_files
from hlox.backends.cpu.executable import CpuExecutable
from hlox.concurrency import process_lock
from hlox.hlo import Module
from hlox.kernel import jit
from hlox.options import Options
from hlox.runtime.context import DeviceContext
from hlox.runtime.program import Program
from hlox.runtime.thunks import KernelThunk, WhileThunk

_MOST_KERNELS = 4
"""Keeps the pause for the final code short, and leaves alone the functions that were jitted for speed."""
_MOST_WORK = 1 << 26
"""In bytes moved. One run of a larger draft would lose about what its compile had saved."""
_FLOPS_PER_BYTE = 8
_PATIENCE_SECONDS = 0.01
"""How long a draft runs in all before it is replaced, which takes about as long again."""


def suits_a_draft(program: Program) -> bool:
    """Whether the program is small, and a run of it is sure to be brief."""
    thunks = list(program.thunks.walk())
    if program.module.replicas * program.module.partitions > 1:
        return False
    if any(isinstance(thunk, WhileThunk) for thunk in thunks):
        return False
    kernels = [thunk.instruction for thunk in thunks if isinstance(thunk, KernelThunk) and thunk.instruction]
    work = (cost.bytes_moved(kernel) + cost.flops(kernel) // _FLOPS_PER_BYTE for kernel in kernels)
    return len(kernels) <= _MOST_KERNELS and sum(work) <= _MOST_WORK


class DraftExecutable(CpuExecutable):
    """Times its calls until it has replaced its code. It then hands the final binary to `keep`."""

    def __init__(
        self,
        module: Module,
        binary: Binary,
        plan: Callable[[], Program],
        options: Options,
        keep: Callable[[Binary], None],
    ) -> None:
        super().__init__(module, binary, plan, options)
        self._keep = keep
        self._seconds_left = _PATIENCE_SECONDS
        self._target = jit.host_target()
        self._untimed_call, self._call = self._call, self._timed_call

    @property
    def is_final(self) -> bool:
        return not self._binary.is_draft

    def finish(self) -> None:
        """Replaces the draft's code. That stays loaded, since another thread may be running it."""
        with process_lock:
            if self.is_final:
                return
            code = object_files(self._binary.sources, self._target, is_kept=self._binary.is_self_contained)
            self._final_code = jit.load(code, ["run"], native.library().symbols)
            self._plans.redirect(self._final_code["run"])
            self._call = self._untimed_call
            self._binary = dataclasses.replace(self._binary, code=code, sources=[])
        self._keep(self._binary)

    @staticmethod  # A bound method would make a cycle, and keep a dropped program until a collection.
    def _timed_call(
        plan: int, arguments: tuple[Any, ...], draft: DraftExecutable, context: DeviceContext, flag: int
    ) -> Any:
        # A call never waits for another thread's compile.
        if draft._seconds_left <= 0 and process_lock.acquire(blocking=False):
            try:
                draft.finish()
            finally:
                process_lock.release()
        began = time.perf_counter()
        results = draft._untimed_call(plan, arguments, draft, context, flag)
        draft._seconds_left -= time.perf_counter() - began
        return results
