"""Passes arrays between hlox and the rest of a JAX program, without a copy where that is safe."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from hlox.formats import jaxlib_bridge
from hlox.hlo import Shape
from hlox.runtime import dlpack
from hlox.runtime.values import HostArray, aligned_copy

jax = jaxlib_bridge.require_jax("hlox.jit")

_results: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()
"""By address, the memory of the results that a later call may be able to overwrite."""


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def reader(aval: Any, shape: Shape, device: str) -> Callable[[Any], Any]:
    """Turns an argument of this type into something that an executable takes."""
    dtype = shape.dtype.numpy

    def on_host(value: Any) -> Any:
        return np.asarray(value, dtype)

    def anywhere(value: Any) -> Any:
        return value if isinstance(value, jax.Array) and _is_on_a_gpu(value) else on_host(value)

    read = anywhere if device == "cuda" else on_host
    return (lambda keys: read(jax.random.key_data(keys))) if is_key(aval) else read


def writer(aval: Any, shape: Shape, device: str) -> Callable[[Any], Any]:
    """Turns a result into a JAX array of this type on JAX's default device."""
    if aval.dtype == jax.dtypes.float0:  # The gradient of an integer, which JAX too gives as a NumPy array.
        return lambda _: np.zeros(aval.shape, aval.dtype)
    if is_key(aval):
        write = writer(jax.core.ShapedArray(shape.dims, shape.dtype.numpy), shape, device)
        kinds: list[Any] = []  # jax 0.10.0 takes no key's type here, and tells its kind only from a key.
        jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), aval)
        return lambda array: jax.random.wrap_key_data(write(array), impl=kinds[0])
    with jax.ensure_compile_time_eval():
        home = jax.device_put(np.float32(0))
    plain = jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)
    make = jaxlib_bridge.array_maker(plain, home.sharding)
    if device == "cpu":
        return make
    if device == "cuda" and _is_on_a_gpu(home) and shape.dtype in dlpack.TYPE_CODES and shape.size:
        return lambda array: make(jax.dlpack.from_dlpack(array))
    return lambda array: make(aligned_copy(np.asarray(array)))


def note_result(array: HostArray) -> None:
    """Lets `surrender` recognise the memory of this result, if it comes back as a donation."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    _results[array.ctypes.data] = owner


def surrender(value: Any, read: Callable[[Any], Any], shape: Shape) -> HostArray:
    """Deletes a donated JAX array, and gives its value in memory that a run may overwrite.

    That is its own memory if hlox made it and nothing else still sees it, such as a NumPy view or an
    XLA computation in flight.
    """
    address = 0 if is_key(value) or len(value.devices()) > 1 else value.unsafe_buffer_pointer()
    owner = _results.get(address)
    if owner is None:
        copy = aligned_copy(read(value))
        value.delete()
        return copy
    value.delete()
    jaxlib_bridge.release_dropped_arrays()
    unshared = np.empty(0)  # How many references a lone local has depends on the version of Python.
    is_alone = sys.getrefcount(owner) == sys.getrefcount(unshared)
    view = np.ndarray(shape.dims, shape.dtype.numpy, owner, address - owner.ctypes.data)
    return view if is_alone else aligned_copy(view)


def _is_on_a_gpu(array: Any) -> bool:
    devices = array.devices()
    return len(devices) == 1 and next(iter(devices)).platform == "gpu"
