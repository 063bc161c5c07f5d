"""Finds the selects that clamp a float, and hides their bounds from LLVM.

LLVM takes a second clamp to the same constant for a repeat, though only that one may replace a NaN.
It can find the first through variables and casts, and a constant in disguise, so every clamp hides its bound.
"""

from __future__ import annotations

import numpy as np

from hlox.hlo.dtypes import BF16, F16, F32, F64, PRED
from hlox.hlo.ir import post_order
from hlox.kernel.ir import Expr
from hlox.kernel.llvm.code import Code, Value

_FLOATS_OF_WIDTH = {16: (F16, BF16), 32: (F32,), 64: (F64,)}


def hidden_bound(code: Code, bound: Value) -> Value:
    """The same float, or the same bits of one, with its value hidden. It costs no instruction."""
    if bound.scalar in ("float", "double"):
        return code.fence(bound)
    bits, real = ("i64", "double") if bound.scalar == "i64" else ("i32", "float")
    hidden = code.fence(code.convert("bitcast", code.resize(bound, bits, signed=False), real))
    return code.resize(code.convert("bitcast", hidden, bits), bound.scalar)


def may_compare(test: Expr, bound: Expr) -> bool:
    """Whether `test` may rest on the order of some float and `bound`, or its negative.

    A constant `bound` may also be an integer with that float's bits, which is how f16 and bf16 are held.
    """
    if not bound.dtype.is_float and (bound.op != "const" or bound.dtype.bits not in _FLOATS_OF_WIDTH):
        return False
    for expr in post_order([test], lambda expr: [x for x in expr.args if not x.dtype.is_float]):
        if expr.op in ("lt", "le") and expr.args[0].dtype.is_float:
            if any(_may_be_alike(argument, bound) for argument in expr.args):
                return True
        elif expr.op == "read" and expr.dtype is PRED and _may_be_constant_float(bound):
            return True
    return False


def _may_be_alike(expr: Expr, bound: Expr) -> bool:
    if expr.op == bound.op == "const":
        value = np.array(bound.data, bound.dtype.numpy)
        readings = [bound.dtype] if bound.dtype.is_float else _FLOATS_OF_WIDTH[bound.dtype.bits]
        return any(abs(expr.data) == abs(float(value.view(dtype.numpy))) for dtype in readings)
    return expr is bound or (expr.op in ("const", "read") and _may_be_constant_float(bound))


def _may_be_constant_float(bound: Expr) -> bool:
    return bound.op in ("const", "read") and (bound.dtype.is_float or bound.dtype.bits == 16)
