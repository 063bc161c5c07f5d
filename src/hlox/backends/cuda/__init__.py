"""The backend for NVIDIA GPUs, and `cuda-sim`, which runs the same schedule on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hlox.backends.cuda.pipeline import build_program
from hlox.backends.cuda.stages import describe, listings
from hlox.concurrency import importing
from hlox.hlo import Module
from hlox.kernel.target import gpu_target
from hlox.options import Options
from hlox.runtime.executable import Executable
from hlox.runtime.program import Program
from hlox.runtime.values import aligned_copy

__all__ = ["compile_module", "describe", "device_put", "listings", "plan_module"]


def compile_module(module: Module, options: Options, device: str) -> Executable:
    if device == "cuda-sim":
        with importing():
            from hlox.backends.cuda.simulated import SimulatedExecutable

        return SimulatedExecutable(build_program(module, options, gpu_target()), options)
    with importing():
        from hlox.backends.cuda.device.executable import compile_for_gpu

    return compile_for_gpu(module, options)


def plan_module(module: Module, options: Options) -> Program:
    """For an H100 whose libraries take every call."""
    return build_program(module, options, gpu_target())


def device_put(array: Any, device: str) -> Any:
    return aligned_copy(array) if device == "cuda-sim" else _uploader()(array)


@functools.cache
def _uploader() -> Callable[[Any], Any]:
    with importing():
        from hlox.backends.cuda.device.array import to_device
        from hlox.backends.cuda.device.gpu import Gpu

    return lambda array: to_device(array, Gpu.get())
