"""The CPU backend: fused vector kernels, and a schedule that runs as native code on a thread pool.

The compiler proper is imported only when it is needed, which a program found in the cache spares.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from hlox.backends.cpu.binary import Binary
from hlox.backends.cpu.drafts import MOST_LINES, DraftExecutable, suits_a_draft
from hlox.backends.cpu.executable import CpuExecutable
from hlox.concurrency import importing
from hlox.hlo import Module, machine
from hlox.kernel import jit
from hlox.options import Options
from hlox.runtime import cache
from hlox.runtime.executable import Executable
from hlox.runtime.fingerprint import environment, program_key
from hlox.runtime.program import Program
from hlox.runtime.thunks import Thunk


def compile_module(module: Module, options: Options, device: str) -> Executable:
    build = _Build(module, options)
    return build.from_cache() or build.afresh()


class _Build:
    """Makes one program's executable, and later the one that replaces a draft, in the cache too."""

    def __init__(self, module: Module, options: Options) -> None:
        self._module, self._options = module, options
        self._target = target = jit.host_target()
        self._store = cache.Cache.current()
        processor = f"{target.triple} {target.processor} {target.features}"
        self._key = self._store and program_key(module, options, processor)
        self._environment = environment()

    def from_cache(self) -> Executable | None:
        if not (self._store and self._key and (sections := self._store.load(self._key))):
            return None
        binary = Binary.from_sections(sections)
        # The entry may come from a machine with more memory. The refusal needs a real compile.
        if sum(allocation.nbytes for allocation in binary.allocations) > machine.host_memory():
            return None
        return self._loaded(binary, self._plan_late)

    def _plan_late(self) -> Program:
        if environment() != self._environment:
            self._key = None  # The passes may now give something other than what the key stands for.
        return plan_module(self._module.clone(), self._options, machine.host_memory())

    def afresh(self) -> Executable:
        with importing():
            from hlox.backends.cpu import pipeline

        pipeline.optimise(self._module, self._target, self._options)
        return self._generate(self._module, draft=self._options.draft and suits_a_draft(self._module))

    def _generate(self, optimised: Module, *, draft: bool = False) -> Executable:
        with importing():
            from hlox.backends.cpu import pipeline
            from hlox.backends.cpu.assemble import assemble
            from hlox.backends.cpu.driver import write_driver

        options = dataclasses.replace(self._options, draft=draft)
        program = pipeline.plan(optimised, self._target, options, machine.host_memory())
        driver = write_driver(program, self._target, apart=True)
        if draft and driver.text.count("\n") > MOST_LINES:
            return self._generate(optimised)
        binary = assemble(program, driver, self._target, draft=draft, will_be_cached=bool(self._key))
        if self._store and self._key and binary.is_self_contained:
            self._store.store(self._key, binary.sections())
        return self._loaded(binary, lambda: program)

    def _loaded(self, binary: Binary, plan: Callable[[], Program]) -> Executable:
        if binary.is_draft:
            return DraftExecutable(self._module, binary, plan, self._options, self._generate)
        return CpuExecutable(self._module, binary, plan, self._options)


def describe(module: Module, options: Options, stage: str) -> str:
    with importing():
        from hlox.backends.cpu import stages

    return stages.describe(module, options, stage)


def listings(thunk: Thunk) -> dict[str, str]:
    with importing():
        from hlox.backends.cpu import stages

    return stages.listings(thunk)


def plan_module(module: Module, options: Options, memory_limit: int | None = None) -> Program:
    with importing():
        from hlox.backends.cpu import pipeline

    target = jit.host_target()
    pipeline.optimise(module, target, options)
    return pipeline.plan(module, target, options, memory_limit)
