"""From a schedule to object code."""

from __future__ import annotations

from hlox.backends.cpu.binary import Binary, object_files
from hlox.backends.cpu.driver import write_driver
from hlox.kernel.target import Target
from hlox.runtime.program import Program


def assemble(
    program: Program, target: Target, *, draft: bool = False, will_be_cached: bool = False
) -> Binary:
    """Compiles a program. `will_be_cached` says that the caller stores a binary that is self-contained."""
    driver = write_driver(program, target, apart=True)
    sources = [driver.text, *driver.subroutines]
    results = [result.allocation.index for result in program.results]
    binary = Binary([], program.allocations, results, driver.addresses, driver.host_thunks)
    is_kept = will_be_cached and binary.is_self_contained
    binary.code = object_files(sources, target, draft=draft, is_kept=is_kept)
    binary.sources = sources if draft else []
    return binary
