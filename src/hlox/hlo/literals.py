"""The values of constants, to and from HLO text. Both ways keep every bit, NaN payloads included."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlox.hlo.attributes import Elided
from hlox.hlo.dtypes import F32, F64, PRED, U64, DType, float_info, from_numpy, integer_range
from hlox.hlo.shapes import Dims, Shape

_NUMBER = r"[^\s,{}()]++(?:\(0x[0-9a-fA-F]++\))?"
_REAL = re.compile(_NUMBER)
_COMPLEX = re.compile(rf"\(\s*+({_NUMBER})\s*+,\s*+({_NUMBER})\s*+\)")
_SEPARATORS = re.compile(r"[\s,]+")
_NAN = re.compile(r"-?nan\((0x[0-9a-fA-F]+)\)")
_MAX_IMPLIED = 2**24
"""The most elements that a lone number may stand for."""
_MOST_EMPTY_ROWS = 64
"""An empty array has a pair of braces for each row. With more it is elided, which loses nothing."""
_FEW_FLOATS = 64
"""Looking for repeats among so few costs more than spelling them."""


def parse_array(text: str, shape: Shape) -> NDArray[Any]:
    """The read-only array that `text`, without comments, spells. Raises `ValueError` with the reason."""
    dtype = shape.dtype
    element = _COMPLEX if dtype.is_complex else _REAL
    words = element.findall(text)
    if words == [text] and shape.dims and 0 < shape.size <= _MAX_IMPLIED:
        # XLA reads a lone number as the first element, and makes the others zero.
        array = np.zeros(shape.dims, dtype.numpy)
        array.flat[0] = parse_array(text, Shape(dtype))
        array.flags.writeable = False
        return array
    if len(words) != shape.size:
        kind = "(real, imaginary) pairs" if dtype.is_complex else "elements"
        raise ValueError(f"{shape} has {shape.size} {kind}, but this constant lists {len(words)}")
    if not _is_nested_as(_SEPARATORS.sub("", element.sub("x", text)), shape.dims):
        raise ValueError(f"the braces of this constant do not nest as the dimensions of {shape} do")
    if dtype.is_complex:
        array = _parse_floats([part for pair in words for part in pair], dtype.real).view(dtype.numpy)
    elif dtype.is_float:
        array = _parse_floats(words, dtype)
    elif dtype is PRED:
        array = _parse_truths(words)
    else:
        array = _parse_integers(words, dtype)
    array = array.reshape(shape.dims)
    array.flags.writeable = False
    return array


def _is_nested_as(outline: str, dims: Dims) -> bool:
    """Whether `outline`, with an `x` for each element, has the braces of an array of these sizes."""
    expected = "x"
    for size in reversed(dims[: dims.index(0) + 1] if 0 in dims else dims):
        if len(expected) * size > len(outline):
            return False
        expected = "{" + expected * size + "}"
    return outline == expected


def _parse_truths(words: list[str]) -> NDArray[Any]:
    for word in words:
        if word not in ("true", "false") and not word.isdecimal():
            raise ValueError(f"a pred is true or false, not {word[:40]}")
    return np.array([word.lstrip("0") not in ("", "false") for word in words], np.bool_)


def _parse_integers(words: list[str], dtype: DType) -> NDArray[Any]:
    values = []
    low, high = integer_range(dtype)
    for word in words:
        try:
            values.append(int(word))
        except ValueError:
            raise ValueError(f"{word[:40]} is not an integer, as {dtype} needs") from None
        if dtype is U64 and -(2**63) <= values[-1] < 0:  # XLA reads all integers as s64.
            values[-1] += 2**64
        if not low <= values[-1] <= high:
            raise ValueError(f"{word[:40]} is outside the range of {dtype}, {low} to {high}")
    return np.array(values, np.int64 if dtype.is_signed else np.uint64).astype(dtype.numpy)


def _parse_floats(words: list[str], dtype: DType) -> NDArray[Any]:
    values = []
    payloads = {}
    for word in words:
        try:
            values.append(float(word))
        except ValueError:
            if not (nan := _NAN.fullmatch(word)):
                raise ValueError(f"{word[:40]} is not a number") from None
            payloads[len(values)] = int(nan[1], 16)
            values.append(float(word.partition("(")[0]))
    wide = np.array(values, np.float64)
    with np.errstate(all="ignore"):
        array = wide.astype(dtype.numpy)
        not_finite = np.flatnonzero(~np.isfinite(array)).tolist()
    for position in not_finite:
        if not words[position].lstrip("+-")[0].isalpha():  # It is in digits, not inf or nan.
            raise ValueError(f"{words[position][:40]} is outside the range of {dtype}")
    for position, payload in payloads.items():
        mask = _payload_mask(dtype)
        if not 0 < payload <= mask:
            raise ValueError(f"{words[position][:40]} is not a NaN that {dtype} can hold")
        bits = array.view(f"u{dtype.itemsize}")
        bits[position] = int(bits[position]) & ~mask | payload
    return array


def _payload_mask(dtype: DType) -> int:
    """The bits in which NaNs differ, or 0 for a type with no choice of NaN."""
    with np.errstate(all="ignore"):
        follows_ieee = np.isinf(np.array(np.inf).astype(dtype.numpy))
    return (1 << int(float_info(dtype.numpy).nmant)) - 1 if follows_ieee else 0


def format_literal(value: Any) -> str:
    """A constant's value as it stands between the parentheses."""
    if isinstance(value, Elided):
        return "{...}"
    if value is None:
        return "token"
    if isinstance(value, tuple):
        return f"({', '.join(map(format_literal, value))})"
    array = np.asarray(value)
    dims = array.shape
    if array.size:
        items = format_elements(array)
    else:
        dims = dims[: dims.index(0)]
        if math.prod(dims) > _MOST_EMPTY_ROWS:
            return "{...}"
        items = ["{}"] * math.prod(dims)
    for size in reversed(dims):
        items = ["{" + ", ".join(items[start : start + size]) + "}" for start in range(0, len(items), size)]
    return items[0]


def format_elements(array: NDArray[Any]) -> list[str]:
    """The text of each element, in row-major order."""
    dtype = from_numpy(array.dtype)
    flat = array.ravel()
    if dtype is PRED:
        return ["true" if element else "false" for element in flat.tolist()]
    if dtype.is_integer:
        return [str(element) for element in flat.tolist()]
    if dtype.is_complex:
        parts = _format_floats(flat.view(dtype.real.numpy), dtype.real)
        return [f"({real}, {imaginary})" for real, imaginary in zip(parts[::2], parts[1::2])]
    return _format_floats(flat, dtype)


def _format_floats(flat: NDArray[Any], dtype: DType) -> list[str]:
    """Spells each distinct value once, since a long constant often has only a few."""
    if flat.size <= _FEW_FLOATS:
        return _spell_floats(flat, dtype)
    bits, places = np.unique(flat.view(f"u{dtype.itemsize}"), return_inverse=True)
    words = _spell_floats(bits.view(flat.dtype), dtype)
    return [words[place] for place in places.tolist()]


def _spell_floats(flat: NDArray[Any], dtype: DType) -> list[str]:
    with np.errstate(all="ignore"):
        wide = flat.astype(np.float64)
        if dtype is F64:
            words = [repr(element) for element in wide.tolist()]
        elif dtype is F32:
            words = [str(element) for element in flat]
            # Readers round to f64 first, which takes a rare shortest spelling to a neighbour.
            for position in np.flatnonzero(np.array(words, np.float64).astype(np.float32) != flat):
                words[position] = repr(float(wide[position]))
        else:
            words = [f"{element:g}" for element in wide.tolist()]
    for position in np.flatnonzero(np.isnan(wide)):
        mask = _payload_mask(dtype)
        payload = int(flat.view(f"u{dtype.itemsize}")[position]) & mask
        sign = "-" if np.signbit(wide[position]) else ""
        words[position] = f"{sign}nan" if payload == (mask + 1) // 2 else f"{sign}nan({payload:#x})"
    return [word.removesuffix(".0") for word in words]
