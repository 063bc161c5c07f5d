"""The CPU backend: fused vector kernels, and a schedule that runs as native code on a thread pool.

The compiler proper is imported only when it is needed, which a program found in the cache spares.
"""

from __future__ import annotations

from collections.abc import Callable

from hlox.backends.cpu.binary import Binary
from hlox.backends.cpu.drafts import DraftExecutable, suits_a_draft
from hlox.backends.cpu.executable import CpuExecutable
from hlox.concurrency import importing
from hlox.hlo import Module, machine
from hlox.kernel import jit
from hlox.options import Options
from hlox.runtime import cache
from hlox.runtime.executable import Executable
from hlox.runtime.fingerprint import program_key
from hlox.runtime.program import Program
from hlox.runtime.thunks import Thunk


def compile_module(module: Module, options: Options, device: str) -> Executable:
    target = jit.host_target()
    store = cache.Cache.current()
    key = store and program_key(module, options, f"{target.triple} {target.processor} {target.features}")

    def keep(binary: Binary) -> None:
        if store and key and binary.is_self_contained:
            store.store(key, binary.sections())

    def loaded(binary: Binary, plan: Callable[[], Program]) -> Executable:
        if binary.is_draft:
            return DraftExecutable(module, binary, plan, options, keep)
        return CpuExecutable(module, binary, plan, options)

    if store and key and (sections := store.load(key)):
        binary = Binary.from_sections(sections)
        # The entry may come from a machine with more memory. The refusal needs a real compile.
        if sum(allocation.nbytes for allocation in binary.allocations) <= machine.host_memory():
            return loaded(binary, lambda: _program(module.clone(), options))

    with importing():
        from hlox.backends.cpu.assemble import assemble

    program = _program(module, options)
    draft = options.drafts and suits_a_draft(program)
    binary = assemble(program, target, draft=draft, will_be_cached=bool(key))
    keep(binary)
    return loaded(binary, lambda: program)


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


def _program(module: Module, options: Options) -> Program:
    return plan_module(module, options, machine.host_memory())
