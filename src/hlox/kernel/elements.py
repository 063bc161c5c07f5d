"""How an element of any HLO type is held in registers and in memory.

In registers a narrow float is an f32, an integer of under 8 bits is an s8 or u8 within its range,
and a complex number is a pair. In memory every element looks as it does in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hlox.hlo import dtypes
from hlox.hlo.dtypes import F32, S8, U8, DType
from hlox.kernel import narrow
from hlox.kernel.builder import Builder
from hlox.kernel.index import IndexLike
from hlox.kernel.ir import REGISTER_TYPES, Buffer, Expr, Variable


class Complex(NamedTuple):
    real: Expr
    imag: Expr


Element = Any
"""An `Expr`, a `Complex`, or for an instruction of tuple shape a plain tuple of those."""


def register_type(dtype: DType) -> DType:
    """The type in which an element, or each part of a complex one, is computed."""
    if dtype.real in REGISTER_TYPES:
        return dtype.real
    return F32 if dtype.is_float else S8 if dtype.is_signed else U8


def storage(dtype: DType, count: int) -> tuple[DType, int]:
    """The type and size of a buffer that holds `count` elements."""
    if dtype.is_complex:
        return dtype.real, 2 * count
    return dtype if dtype in REGISTER_TYPES else dtypes.unsigned(8 * dtype.itemsize), count


def parts(element: Element) -> Iterator[Expr]:
    if isinstance(element, Expr):
        yield element
    else:
        for inner in element:
            yield from parts(inner)


def map_parts(function: Callable[..., Any], *elements: Element) -> Element:
    """Applies `function` to the matching expressions of elements that have one structure."""
    if not isinstance(elements[0], tuple):
        return function(*elements)
    mapped = [map_parts(function, *inner) for inner in zip(*elements, strict=True)]
    return Complex(*mapped) if isinstance(elements[0], Complex) else tuple(mapped)


def constant(k: Builder, dtype: DType, value: Any) -> Element:
    """An element from a Python or NumPy scalar that `dtype` can hold. A NaN keeps its payload."""
    if dtype.is_complex:
        return Complex(constant(k, dtype.real, value.real), constant(k, dtype.real, value.imag))
    if dtype.is_float and math.isnan(value):
        bits = dtypes.unsigned(8 * dtype.itemsize)
        raw = k.const(bits, np.asarray(value, dtype.numpy).view(bits.numpy))
        return k.bitcast(raw, dtype) if dtype in REGISTER_TYPES else narrow.decode(k, raw, dtype)
    return k.const(register_type(dtype), float(value) if dtype.is_float else int(value))


def select(k: Builder, condition: Expr, if_true: Element, if_false: Element) -> Element:
    return map_parts(lambda a, b: k.select(condition, a, b), if_true, if_false)


def rounded(k: Builder, element: Element, dtype: DType) -> Element:
    """The element as it would come back from memory: without any excess precision."""
    if dtype.real in REGISTER_TYPES:
        return element
    return narrow.decode(k, narrow.encode(k, element, dtype), dtype)


def load(
    k: Builder,
    buffer: Buffer,
    dtype: DType,
    position: IndexLike,
    mask: Expr | None = None,
    *,
    ordered: bool = False,
) -> Element:
    """Element number `position` of a buffer laid out by `storage`; `ordered` fetches it."""
    read = k.fetch if ordered else k.load
    if dtype.is_complex:
        return Complex(read(buffer, position * 2, mask), read(buffer, position * 2 + 1, mask))
    raw = read(buffer, position, mask)
    return raw if dtype in REGISTER_TYPES else narrow.decode(k, raw, dtype)


def store(
    k: Builder,
    buffer: Buffer,
    dtype: DType,
    position: IndexLike,
    element: Element,
    *,
    streaming: bool = False,
) -> None:
    if dtype.is_complex:
        k.let(element.imag)  # It may be computed from the memory that the first store overwrites.
        k.store(buffer, position * 2, element.real)
        k.store(buffer, position * 2 + 1, element.imag)
    else:
        raw = element if dtype in REGISTER_TYPES else narrow.encode(k, element, dtype)
        k.store(buffer, position, raw, streaming=streaming)


def table(k: Builder, values: np.ndarray[Any, Any]) -> Buffer:
    """A constant array as a buffer that `load` can read."""
    stored, _ = storage(dtypes.from_numpy(values.dtype), values.size)
    return k.table(np.ascontiguousarray(values).reshape(-1).view(stored.numpy))


class Cell:
    """A mutable element: one kernel variable for each of its parts."""

    def __init__(self, k: Builder, name: str, initial: Element, *, uniform: bool = False) -> None:
        self._k = k
        self._variables = map_parts(lambda part: k.variable(name, part, uniform=uniform), initial)

    def get(self) -> Element:
        return map_parts(self._k.read, self._variables)

    def set(self, element: Element) -> None:
        def assign(variable: Variable, part: Expr) -> None:
            self._k.assign(variable, part)

        map_parts(assign, self._variables, element)
