"""From a schedule to object code."""

from __future__ import annotations

import functools

from hlox.backends.cpu.binary import Binary
from hlox.backends.cpu.driver import Driver
from hlox.kernel import jit
from hlox.kernel.target import Target
from hlox.runtime import cache
from hlox.runtime.program import Program


def assemble(
    program: Program, driver: Driver, target: Target, *, draft: bool = False, will_be_cached: bool = False
) -> Binary:
    """Compiles a driver. `will_be_cached` says that the caller stores a binary that is self-contained."""
    results = [result.allocation.index for result in program.results]
    binary = Binary([], program.allocations, results, driver.addresses, driver.host_thunks, draft)
    compile_text = jit.compile_object if will_be_cached and binary.is_self_contained else cache.object_code
    binary.code = [compile_text(driver.text, target, draft=draft)]
    binary.code += [_subroutine(text, target, draft) for text in driver.subroutines]
    return binary


@functools.lru_cache(maxsize=256)
def _subroutine(text: str, target: Target, draft: bool) -> bytes:
    return cache.object_code(text, target, draft=draft)
