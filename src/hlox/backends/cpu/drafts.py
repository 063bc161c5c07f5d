"""Drafts: small programs that start on code which is quick to compile, and get the best once they are busy.

Op-by-op JAX compiles hundreds of programs and runs most for microseconds, so optimising them costs more
than it saves. A draft must do the same arithmetic in the same order as the final code. LLVM is given no
freedom in rounding, so the two then differ at most in the sign and payload of a NaN, and in what reads those.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from typing import Any

from hlox.analysis import cost
from hlox.backends.cpu.binary import Binary
from hlox.backends.cpu.executable import CpuExecutable
from hlox.concurrency import lock_if_free
from hlox.hlo import Module
from hlox.ops.custom_calls import routine_of
from hlox.options import Options
from hlox.runtime.executable import Executable
from hlox.runtime.program import Program

_PLAIN = frozenset(
    {
        "bitcast",
        "constant",
        "copy",
        "fft",
        "fusion",
        "get-tuple-element",
        "parameter",
        "reshape",
        "triangular-solve",
        "tuple",
    }
)
"""Beside LAPACK, what a draft may hold. These do not loop, and compiling them later finds nothing changed."""
_MOST_FUSIONS = 4
_MOST_FUSED_INSTRUCTIONS = 500
"""These keep the pause for the final code short, and leave alone most functions that were jitted for speed."""
MOST_LINES = 1500
"""Of LLVM IR. Unoptimised code takes up to about 50 bytes of stack for each, and a thread may have little."""
_MOST_WORK = 1 << 26
"""In bytes moved. One run of a larger draft would lose about what its compile had saved."""
_FLOPS_PER_BYTE = 8
_PATIENCE_SECONDS = 0.01
"""How long a draft runs in all before it is replaced, which takes about as long again."""
_RETRY_SECONDS = 1.0


def suits_a_draft(module: Module) -> bool:
    """Whether an optimised module is small, and a run of its kernels is sure to be brief."""
    instructions = module.entry.instructions
    fusions = [instruction for instruction in instructions if instruction.opcode == "fusion"]
    return (
        module.replicas == module.partitions == 1
        and len(fusions) <= _MOST_FUSIONS
        and sum(len(f.attrs["calls"].instructions) for f in fusions) <= _MOST_FUSED_INSTRUCTIONS
        and all(instruction.opcode in _PLAIN or routine_of(instruction) for instruction in instructions)
        and sum(cost.bytes_moved(f) + cost.flops(f) // _FLOPS_PER_BYTE for f in fusions) <= _MOST_WORK
    )


class DraftExecutable(CpuExecutable):
    """Times its calls, and before long hands them to `final`, which `finish` makes of the optimised module."""

    def __init__(
        self,
        module: Module,
        binary: Binary,
        plan: Callable[[], Program],
        options: Options,
        finish: Callable[[Module], Executable],
    ) -> None:
        super().__init__(module, binary, plan, options)
        self.final: Executable | None = None
        self._finish = finish
        self._seconds_left = _PATIENCE_SECONDS

    def __call__(self, *arguments: Any) -> Any:
        if self._seconds_left <= 0 and (final := self.final or self._try_to_finish()):
            return final(*arguments)
        began = time.perf_counter()
        results = super().__call__(*arguments)
        self._seconds_left -= time.perf_counter() - began
        return results

    def _try_to_finish(self) -> Executable | None:
        """Rather than wait for another thread's compile, or fail with its own, a call stays with the draft."""
        with lock_if_free() as is_held:
            if is_held and not self.final:
                try:
                    self.final = self._finish(self.module.clone())
                except Exception as error:  # Such as a lack of memory or of stack, which may pass.
                    self._seconds_left = _RETRY_SECONDS
                    warnings.warn(f"hlox keeps running a draft, for now: {error!r}", RuntimeWarning, 1)
        return self.final
