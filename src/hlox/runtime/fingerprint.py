"""A cache key for a whole compile, quicker to compute than the module's text."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from typing import Any

import numpy as np

from hlox.hlo import Computation, Module, Shape
from hlox.hlo.ir import post_order
from hlox.ops.custom_calls.registry import routine_of
from hlox.options import Options
from hlox.runtime import cache

_WATCHING_THE_PASSES = ("HLOX_DUMP_TO", "HLOX_VERIFY_PASSES")
_NO_EFFECT_ON_CODE = frozenset(
    {
        "HLOX_CACHE",
        "HLOX_DEVICE",
        "HLOX_DEVICE_COUNT",
        "HLOX_DRAFTS",
        "HLOX_THREADS",
        "HLOX_TIMEOUT",
        "HLOX_TRACEBACK",
    }
)
"""Or none that the options and the processor do not already show."""


def program_key(module: Module, options: Options, processor: str) -> str | None:
    """Equal for compiles that give the same code, whatever their names and metadata.

    None if the compile must really happen, because somebody wants to see its passes run.
    """
    is_watched = options.dump_to or options.observer or options.on_remark
    if is_watched or any(os.environ.get(name) for name in _WATCHING_THE_PASSES):
        return None
    settings = {**dataclasses.asdict(options), "disable_passes": sorted(options.disable_passes)}
    settings |= environment()
    numbers: dict[Any, int] = {}
    lines = [repr((settings, module.replicas, module.partitions, _text(module.attrs.items(), numbers)))]
    for computation in post_order([module.entry], Computation.callees):
        for instruction in computation.instructions:
            numbers[instruction] = len(numbers)
            edges = [numbers[x] for x in instruction.operands], [numbers[x] for x in instruction.after]
            attributes = _text(instruction.attrs.items(), numbers) if instruction.attrs else ""
            if instruction.opcode == "custom-call":  # A user may have replaced a built-in target.
                attributes += f" {routine_of(instruction)}"
            lines.append(f"{instruction.opcode} {instruction.shape.text()} {edges} {attributes}")
        numbers[computation] = len(numbers)
        lines.append(f"root {numbers[computation.root]}")
    return cache.key("program", processor, "\n".join(lines))


def environment() -> dict[str, str]:
    """The variables that may change what a compile gives."""
    names = sorted(name for name in os.environ if name.startswith("HLOX_") and name not in _NO_EFFECT_ON_CODE)
    return {name: os.environ[name] for name in names}


def _text(attributes: Any, numbers: dict[Any, int]) -> str:
    return " ".join([f"{name}={_value(value, numbers)}" for name, value in attributes if name != "metadata"])


def _value(value: Any, numbers: dict[Any, int]) -> str:
    if type(value) is tuple:
        return f"({','.join([_value(inner, numbers) for inner in value])})"
    if isinstance(value, Computation):
        return f"@{numbers[value]}"
    if isinstance(value, Shape):
        return value.text()
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        # A uniform literal may be a view of one element, and huge.
        stored = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        return f"{stored.shape}{hashlib.sha256(stored.tobytes()).hexdigest()}"
    return repr(value)
