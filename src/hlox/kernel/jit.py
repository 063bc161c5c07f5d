"""Runs LLVM: from the text of a module to assembly or object code, and from that to callable addresses.

Every function here may be called from any thread. Each call into LLVM is made under `process_lock`, so that
the child of a fork never finds llvmlite's own lock held, and `uninterrupted`, since llvmlite can crash otherwise.
"""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hlox.concurrency import built_once, lock_if_free, process_lock
from hlox.hlo.dtypes import F16
from hlox.interrupts import uninterrupted
from hlox.kernel.ptx_repairs import repaired
from hlox.kernel.target import Target
from hlox.options import OptionError

_SSE4 = "+sse4.2,+popcnt"
_AVX2 = _SSE4 + ",+avx,+avx2,+bmi2,+f16c,+fma"
_AVX512 = _AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
_X86_PROCESSORS = {
    **dict.fromkeys(["x86-64-v2", "nehalem"], _SSE4),
    **dict.fromkeys(["x86-64-v3", "haswell", "skylake", "znver2", "znver3"], _AVX2),
    **dict.fromkeys(["x86-64-v4", "skylake-avx512", "icelake-server", "sapphirerapids", "znver4"], _AVX512),
}

_LIBRARIES_PER_LINKER = 32

_library_numbers = itertools.count()
_loaded: dict[int, tuple[Any, Any]] = {}
"""By each library's number, the tracker that frees its code and the linker that must outlive that."""
_unwanted: list[int] = []


class LinkError(RuntimeError):
    """Object code could not be loaded, most likely because it needs a symbol that nothing defines."""


@built_once
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def cpu_target(triple: str, processor: str, features: str | None = None) -> Target:
    """A CPU by LLVM's names. Without `features`, an x86 processor must be one of a few well-known ones."""
    if not triple.startswith("x86"):
        conversions = frozenset({F16} if triple.startswith(("aarch64", "arm64")) else ())
        return Target(triple, processor, features or "", 16, 32, conversions)
    if features is None:
        if processor not in _X86_PROCESSORS:
            raise OptionError(f"unknown processor {processor!r}: choose from {', '.join(_X86_PROCESSORS)}")
        features = _X86_PROCESSORS[processor]
    present = features.split(",")
    size, registers = (64, 32) if "+avx512vl" in present else (32, 16) if "+avx" in present else (16, 16)
    return Target(
        triple, processor, features, size, registers, frozenset({F16} if "+f16c" in present else ())
    )


def host_target() -> Target:
    """This machine's CPU, or the lesser one that the environment variable `HLOX_CPU` names."""
    return _host_target(os.environ.get("HLOX_CPU", ""))


@built_once
def _host_target(processor: str) -> Target:
    llvm = _llvm()
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not say, and the processor's name then implies them.
        features = ""
    host = cpu_target(triple, llvm.get_host_cpu_name(), features)
    if not processor:
        return host
    target = cpu_target(triple, processor)
    missing = [feature[1:] for feature in target.features.split(",") if feature and not host.has(feature[1:])]
    if missing:
        raise OptionError(f"HLOX_CPU={processor} needs {', '.join(missing)}, which this machine lacks")
    return target


@functools.cache
def _machine(target: Target, level: int = 2) -> Any:
    kind = _llvm().Target.from_triple(target.triple)
    relocation = "default" if target.is_gpu else "pic"
    return kind.create_target_machine(target.processor, target.features, level, relocation, "default")


@functools.cache
def _passes() -> Any:
    """One pass manager serves every compile, since llvmlite never frees one."""
    passes = _llvm().create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


@contextmanager
def _parse(text: str, target: Target) -> Iterator[Any]:
    """The verified module, in a context of its own."""
    llvm = _llvm()
    with (
        process_lock,
        uninterrupted(),
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
        module.verify()
        yield module


@contextmanager
def _optimise(text: str, target: Target) -> Iterator[Any]:
    """The module after the few passes that the emitter leaves work for."""
    llvm = _llvm()
    with _parse(text, target) as module:
        with (
            llvm.create_pipeline_tuning_options(speed_level=1) as tuning,
            llvm.create_pass_builder(_machine(target), tuning) as builder,
        ):
            _passes().run(module, builder)
        yield module


def optimised(text: str, target: Target) -> str:
    """The module as the code generator gets it."""
    with _optimise(text, target) as module:
        return str(module)


def assembly(text: str, target: Target) -> str:
    """The module as assembly text, which for a GPU is PTX."""
    with _optimise(text, target) as module:
        listing = str(_machine(target).emit_assembly(module))
    return repaired(listing) if target.is_gpu else listing


def compile_object(text: str, target: Target, *, draft: bool = False) -> bytes:
    """The module as position-independent object code, which holds no address and so can be cached.

    A `draft` is not optimised. It compiles in about a third of the time, and runs up to five times slower.
    """
    with (_parse if draft else _optimise)(text, target) as module:
        return bytes((_machine(target, level=0) if draft else _machine(target)).emit_object(module))


class Library:
    """Loaded code; `library[name]` is the address of an export. The code is freed with this object."""

    def __init__(self, number: int, tracker: Any, linker: Any) -> None:
        self._tracker = tracker
        _loaded[number] = tracker, linker
        weakref.finalize(self, _unload, number).atexit = False

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])


def _unload(*numbers: int) -> None:
    """Frees these libraries, and earlier ones. If another thread is in LLVM, leaves them to the next call."""
    _unwanted.extend(numbers)
    with lock_if_free() as is_held:
        while is_held and _unwanted:
            tracker, _its_linker = _loaded.pop(_unwanted.pop())
            tracker.close()


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps some memory for each library that it ever held, so each serves only a few."""
    return _llvm().create_lljit_compiler(use_jit_link=True)


def load(
    code: bytes | Sequence[bytes], exports: Iterable[str], symbols: Mapping[str, int] | None = None
) -> Library:
    """Links object code, or several pieces of it together, against `symbols` and the C library.

    Raises `LinkError` if a symbol is missing, whose name LLVM itself writes to standard error.
    """
    builder = _llvm().JITLibraryBuilder().add_current_process()
    for piece in [code] if isinstance(code, bytes) else code:
        builder.add_object_img(piece)
    for name, address in (symbols or {}).items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    with process_lock, uninterrupted():
        _unload()
        try:
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            return Library(number, builder.link(linker, f"hlox{number}"), linker)
        except RuntimeError as error:
            raise LinkError(f"cannot load compiled code: {error}") from None
