"""Narrow floats and integers of under 8 bits, between their stored bits and a register.

Everything is integer arithmetic unless the target converts the type by itself, because LLVM would
otherwise call helper functions that nobody defines. The bits are those that `ml_dtypes` stores.
"""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from hlox.hlo import dtypes
from hlox.hlo.dtypes import BF16, F8E8M0FNU, F16, F32, S8, S32, U8, U16, U32, DType
from hlox.kernel.builder import Builder
from hlox.kernel.ir import Expr

_DEEPEST_MOVE = 64
_MANTISSA = 23
_BIAS = 127


class Specials(enum.Enum):
    """Which codes of a format are not finite numbers."""

    IEEE = enum.auto()
    """The largest exponent holds the infinities and NaNs."""
    ALL_ONES = enum.auto()
    """The largest magnitude is NaN, and so is the result of an overflow."""
    MINUS_ZERO = enum.auto()
    """The code of -0 is NaN, and so is the result of an overflow."""
    NONE = enum.auto()
    """An overflow saturates."""


class Format(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials

    @property
    def sign(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.mantissa_bits)


@functools.cache
def format_of(dtype: DType) -> Format:
    """The layout of any float type."""
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    if dtype.bits < 8:
        specials = Specials.NONE
    elif dtype.name.endswith("fnuz"):
        specials = Specials.MINUS_ZERO
    else:
        specials = Specials.ALL_ONES if "fn" in dtype.name else Specials.IEEE
    return Format(info.nexp, info.nmant, 1 - info.minexp, specials)


def wrap(k: Builder, value: Expr, dtype: DType) -> Expr:
    """An s8 or u8 wrapped into the range of the narrower integer type."""
    low = value & ((1 << dtype.bits) - 1)
    sign = 1 << (dtype.bits - 1)
    return (low ^ sign) - sign if dtype.is_signed else low


def encode(k: Builder, value: Expr, dtype: DType) -> Expr:
    """The stored bits of a register's value, as u8 or u16. Floats round to nearest, ties to even."""
    stored = dtypes.unsigned(8 * dtype.itemsize)
    if dtype.is_integer:
        return k.bitcast(value, U8) & ((1 << dtype.bits) - 1)
    if (known := _moved_bits(k, value, dtype, _DEEPEST_MOVE)) is not None:
        return known
    if dtype in k.target.conversions:
        return k.pure("narrow", stored, (value,), dtype)
    if dtype is BF16:
        bits = k.bitcast(value, U32)
        nearest = bits + 0x7FFF + ((bits >> 16) & 1)
        return k.cast(k.select(k.ne(value, value), bits | 0x400000, nearest) >> 16, U16)
    code = _encode_scale(k, value) if dtype is F8E8M0FNU else _encode_float(k, value, format_of(dtype))
    return k.cast(code, stored)


def _moved_bits(k: Builder, value: Expr, dtype: DType, depth: int) -> Expr | None:
    """The bits of a value that has only been chosen among stored ones. They keep a NaN's payload."""
    if (known := k.encodings.get((value, dtype))) is not None:
        return known
    if value.op == "const":
        stored = dtypes.unsigned(8 * dtype.itemsize)
        with np.errstate(all="ignore"):
            return k.const(stored, np.array(value.data, np.float32).astype(dtype.numpy).view(stored.numpy))
    if value.op != "select" or not depth:
        return None
    condition, if_true, if_false = value.args
    first = _moved_bits(k, if_true, dtype, depth - 1)
    if first is None or (second := _moved_bits(k, if_false, dtype, depth - 1)) is None:
        return None
    k.encodings[value, dtype] = k.select(condition, first, second)
    return k.encodings[value, dtype]


def decode(k: Builder, raw: Expr, dtype: DType) -> Expr:
    """The value that stored bits stand for. Encoding it again gives `raw` back at no cost."""
    if dtype.is_integer:
        return wrap(k, k.bitcast(raw, S8) if dtype.is_signed else raw, dtype)
    if raw.op == "const":
        number = float(np.array(raw.data, raw.dtype.numpy).view(dtype.numpy))
        if not math.isnan(number):  # A constant would lose a NaN's payload.
            return k.const(F32, number)
    if dtype is BF16:
        value = k.bitcast(k.cast(raw, U32) << 16, F32)
    elif dtype in k.target.conversions:
        value = k.pure("widen", F32, (raw,), dtype)
    elif dtype is F8E8M0FNU:
        value = _decode_scale(k, k.cast(raw, S32))
    else:
        value = _decode_float(k, k.cast(raw, S32), format_of(dtype))
    k.encodings[value, dtype] = raw
    return value


def with_own_nan(k: Builder, value: Expr) -> Expr:
    """The value of a stored f16 with its NaN's sign and payload, which a GPU's own widening drops."""
    raw = k.encodings.get((value, F16)) if k.target.is_gpu else None
    return value if raw is None else _decode_float(k, k.cast(raw, S32), format_of(F16))


def _encode_float(k: Builder, value: Expr, form: Format) -> Expr:
    dropped = _MANTISSA - form.mantissa_bits
    size = abs(value)
    bits = k.bitcast(size, S32)
    rebias = (_BIAS - form.bias) << _MANTISSA
    normal = (bits + ((1 << (dropped - 1)) - 1 - rebias) + ((bits >> dropped) & 1)) >> dropped
    # Adding a number whose last place is the smallest subnormal makes the processor do the rounding.
    anchor = 1 - form.bias + dropped
    subnormal = k.bitcast(size + 2.0**anchor, S32) - ((anchor + _BIAS) << _MANTISSA)
    code = k.select(size < 2.0 ** (1 - form.bias), subnormal, normal)
    sign = (k.bitcast(value, S32) >> 31) & form.sign
    is_nan = k.ne(value, value)
    match form.specials:
        case Specials.IEEE:
            quiet = form.infinity | 1 << (form.mantissa_bits - 1)
            return k.select(is_nan, quiet, k.min(code, form.infinity)) | sign
        case Specials.ALL_ONES:
            return k.min(code, form.sign - 1) | sign
        case Specials.MINUS_ZERO:
            return k.select(code >= form.sign, form.sign, k.select(k.eq(code, 0), 0, code | sign))
        case Specials.NONE:
            return k.select(is_nan, sign ^ form.sign, k.min(code, form.sign - 1) | sign)


def _decode_float(k: Builder, code: Expr, form: Format) -> Expr:
    size = code & (form.sign - 1)
    aligned = size << (_MANTISSA - form.mantissa_bits)
    normal = k.bitcast(aligned + ((_BIAS - form.bias) << _MANTISSA), F32)
    subnormal = k.cast(size, F32) * 2.0 ** (1 - form.bias - form.mantissa_bits)
    value = k.select(size < (1 << form.mantissa_bits), subnormal, normal)
    if form.specials is Specials.IEEE:
        value = k.select(size >= form.infinity, k.bitcast(aligned | 0x7F800000, F32), value)
    elif form.specials is Specials.ALL_ONES:
        value = k.select(k.eq(size, form.sign - 1), math.nan, value)
    elif form.specials is Specials.MINUS_ZERO:
        value = k.select(k.eq(code, form.sign), math.nan, value)
    sign = (code & form.sign) << (31 - form.exponent_bits - form.mantissa_bits)
    return k.bitcast(k.bitcast(value, S32) | sign, F32)


def _encode_scale(k: Builder, value: Expr) -> Expr:
    """f8e8m0fnu holds powers of two only: ties go up, and what is not positive is NaN."""
    nearest = k.min((k.bitcast(value, S32) + (1 << (_MANTISSA - 1))) >> _MANTISSA, 0xFF)
    return k.select(value > 0, k.select(value < 1.5 * 2.0**-_BIAS, 0, nearest), 0xFF)


def _decode_scale(k: Builder, code: Expr) -> Expr:
    power = k.bitcast(k.max(code << _MANTISSA, 1 << (_MANTISSA - 1)), F32)
    return k.select(k.eq(code, 0xFF), math.nan, power)
