"""hlox: an XLA-compatible compiler and runtime for CPUs and NVIDIA GPUs.

docs/python-api.md lists all that is public. Names load on first use, so importing the package costs little.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from hlox.concurrency import imported

if TYPE_CHECKING:
    from hlox import analysis, custom_calls, hlo, passes
    from hlox.compiler import compile, device_put
    from hlox.formats import load, parse
    from hlox.hlo import DeviceError, ExecutionError, HloError, Module
    from hlox.jax.functions import jit
    from hlox.ops.verifier import verify
    from hlox.runtime.array import Array
    from hlox.runtime.executable import Executable

__version__ = "0.1.0"

__all__ = [
    "Array",
    "DeviceError",
    "Executable",
    "ExecutionError",
    "HloError",
    "Module",
    "analysis",
    "compile",
    "custom_calls",
    "device_put",
    "hlo",
    "jit",
    "load",
    "parse",
    "passes",
    "verify",
]

_HOMES = {
    "Array": "hlox.runtime.array",
    "DeviceError": "hlox.hlo",
    "Executable": "hlox.runtime.executable",
    "ExecutionError": "hlox.hlo",
    "HloError": "hlox.hlo",
    "Module": "hlox.hlo",
    "compile": "hlox.compiler",
    "device_put": "hlox.compiler",
    "jit": "hlox.jax.functions",
    "load": "hlox.formats",
    "parse": "hlox.formats",
    "verify": "hlox.ops.verifier",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'hlox' has no attribute {name!r}")
    if name == "jit" and importlib.util.find_spec("jax") is None:
        # Only a call says that JAX is missing, so that `from hlox import *` and `help(hlox)` work without it.
        return lambda *args, **options: imported(_HOMES[name]).jit(*args, **options)
    value = getattr(imported(_HOMES[name]), name) if name in _HOMES else imported(f"hlox.{name}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
