"""How JAX lowers its primitives for hlox, and how the host callbacks among them get called."""

from __future__ import annotations

import functools
import re
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from hlox import custom_calls
from hlox.formats import jaxlib_bridge
from hlox.hlo import ExecutionError, HloError, Instruction, Module
from hlox.hlo.attributes import Quoted, Raw
from hlox.jax import PLATFORM

Callback = Callable[..., Any]

CALLBACK_TARGET = "hlox.jax_callback"

_XLA_CALLBACK = re.compile(r"xla_ffi(_partitioned)?_python_cpu_callback")
_CALLBACK_LIST = re.compile(r'hlox\.callbacks="([\d ]+)"')

_ASK_FOR_THE_PLATFORM = frozenset({"cond", "io_callback", "platform_index", "pure_callback"})
"""Primitives with one rule for all platforms, which refuses those that it has not heard of."""
_SHORT = frozenset({"argmax", "argmin", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"})
"""Reductions that JAX would put in a function of their own, which doubles the time that jaxlib takes to convert."""
_WORKAROUNDS = frozenset(
    {"conv_general_dilated", "dot_general", "erfc", "random_gamma", "random_gamma_grad", "threefry2x32"}
)
"""Primitives whose rule for the CPU avoids a weakness of XLA's. The common rule suits hlox better."""

_callbacks: weakref.WeakValueDictionary[int, Callback] = weakref.WeakValueDictionary()


@functools.cache
def install() -> None:
    """Lets JAX lower for hlox. On every device that means the CPU's linear algebra and callbacks."""
    jaxlib_bridge.borrow_cpu_rules(PLATFORM, _borrows, _describe_callbacks)
    custom_calls.register(CALLBACK_TARGET, replace=True)(_call_back)


def bind_callbacks(module: Module) -> list[Callback]:
    """Points the module's host callbacks at their functions, which last only as long as the result."""
    listed = _CALLBACK_LIST.search(module.attrs.get("frontend_attributes", Raw("")).text)
    numbers = [int(number) for number in listed[1].split()] if listed else []
    callbacks = []
    for computation in module.computations:
        for instruction in computation.instructions:
            if _XLA_CALLBACK.fullmatch(instruction.attrs.get("custom_call_target", "")):
                callbacks.append(_bind(instruction, numbers))
    return callbacks


def _borrows(primitive: str, cpu_has_rule: bool) -> bool:
    return primitive in _ASK_FOR_THE_PLATFORM | _SHORT or (cpu_has_rule and primitive not in _WORKAROUNDS)


def _describe_callbacks(callbacks: list[Callback]) -> dict[str, str]:
    """JAX hands no callbacks to a plugin, so the module names them by their identities."""
    _callbacks.update({id(callback): callback for callback in callbacks})
    return {"hlox.callbacks": " ".join(str(id(callback)) for callback in callbacks)}


def _bind(instruction: Instruction, numbers: list[int]) -> Callback:
    call = custom_calls.Call(instruction)
    index = call.option("index", int)
    callback = _callbacks.get(numbers[index]) if index < len(numbers) else None
    if callback is None:
        raise HloError(instruction.span, "this host callback was not lowered for hlox in this process")
    instruction.attrs["custom_call_target"] = Quoted(CALLBACK_TARGET)
    instruction.attrs["backend_config"] = Quoted(numbers[index])
    return callback


def _call_back(call: custom_calls.Call, *operands: Any) -> Any:
    callback = _callbacks[int(call.config)]
    try:
        # The operands die with this call, and a callback may keep what it gets.
        results = callback(*[None if operand is None else np.array(operand) for operand in operands])
    except Exception as error:
        details = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        raise ExecutionError(f"a host callback failed:\n{details}") from error
    return tuple(results) if call.shape.is_tuple else results[0]
