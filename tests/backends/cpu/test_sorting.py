"""The CPU's sorts and top-k, at sizes that reach each method."""

import numpy as np
import pytest

import hlox
from support.differential import TYPES, check_compiled, with_edges
from support.irregular import by_first, comparator, sort_text, topk_text
from support.rewrites import module_of

REAL_TYPES = TYPES[:-1]


def numbered(dims):
    return np.arange(np.prod(dims), dtype=np.int32).reshape(dims)


@pytest.mark.parametrize("dtype", REAL_TYPES)
def test_keys_of_every_type_sort_stably(dtype):
    for dims, direction in (((3, 21), "LT"), ((2, 301), "GT")):
        types = [dtype, "s32"]
        text, less = sort_text(types, dims, 1), by_first(types, direction)
        check_compiled(text, None, numbered(dims), helpers=less, draw=with_edges)


@pytest.mark.parametrize(
    ("dims", "axis"), [((1,), 0), ((70, 2), 1), ((3, 7, 8), 1), ((5, 9, 3), 1), ((200, 7), 0), ((67, 600), 1)]
)
def test_any_dimension_sorts_with_any_payload(dims, axis):
    types = ["f32", "c64", "bf16"]
    check_compiled(sort_text(types, dims, axis), helpers=by_first(types), draw=with_edges)


@pytest.mark.parametrize("length", [50, 500])
def test_later_keys_break_ties(length):
    types = ["s8", "f64", "s32"]
    less = comparator(types, """first = pred[] compare(a0, b0), direction=GT
        same = pred[] compare(a0, b0), direction=EQ
        second = pred[] compare(a1, b1), direction=LT
        then = pred[] and(same, second)
        ROOT r = pred[] or(first, then)""")  # fmt: skip
    zeros = np.random.default_rng(0).choice([0.0, -0.0, 1.0, -1e300], length)
    check_compiled(sort_text(types, [length], 0), None, zeros, numbered([length]), helpers=less)


@pytest.mark.parametrize(("dims", "axis"), [((1,), 0), ((4, 37), 1), ((130, 3), 0)])
def test_a_comparator_without_a_key_merges(dims, axis):
    types = ["s32", "f16", "s32"]
    less = comparator(types, """gap = s32[] subtract(a2, b2)
        zero = s32[] constant(0)
        ROOT r = pred[] compare(gap, zero), direction=LT""")  # fmt: skip
    check_compiled(sort_text(types, dims, axis), numbered(dims), helpers=less)
    check_compiled(sort_text(types, dims, axis), None, None, numbered(dims), helpers=by_first(types, "GE"))


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_comparator_that_is_no_order_still_permutes(device):
    module = module_of(sort_text(["s32"], [333], 0), by_first(["s32"], "NE"))
    assert sorted(hlox.compile(module, device)(numbered([333]))) == list(range(333))


@pytest.mark.parametrize(
    ("dtype", "dims", "direction"),
    [
        ("f32", (70001,), "LT"),
        ("s64", (2, 66000), "LT"),
        ("s32", (9, 33000), "LT"),
        ("f32", (2, 70001), "LE"),
    ],
)
def test_long_rows(dtype, dims, direction):
    types = [dtype, "s32"]
    module = module_of(sort_text(types, dims, len(dims) - 1), by_first(types, direction))
    scale = 2**40 if dtype == "s64" else 1000
    x = (np.random.default_rng(0).standard_normal(dims) * scale).astype(
        module.entry.parameters[0].shape.dtype.numpy
    )
    values, places = hlox.compile(module)(x, numbered(dims))
    np.testing.assert_array_equal(values, np.sort(x))
    np.testing.assert_array_equal(x.ravel()[places], values)
    if direction == "LT":
        np.testing.assert_array_equal(places % dims[-1], np.argsort(x, kind="stable"))


@pytest.mark.parametrize("dtype", ["pred", "s4", "u8", "s32", "u64", "bf16", "f32", "f64"])
def test_topk_of_every_type(dtype):
    check_compiled(topk_text(dtype, (3, 1003), 5, largest=dtype != "s32"), draw=with_edges)


@pytest.mark.parametrize(
    ("dims", "count"), [((9, 8), 2), ((5003, 33), 8), ((5,), 5), ((2, 700), 300), ((2, 300001), 7)]
)
def test_topk_of_any_share(dims, count):
    check_compiled(topk_text("f32", dims, count), draw=with_edges)


@pytest.mark.parametrize("count", [1, 40, 130])
def test_topk_of_data_that_defeats_the_threshold(count):
    steps = np.arange(20000, dtype=np.float32)
    clustered = np.where(steps % 32 == 3, steps, -steps)
    rows = np.stack([steps, -steps, 0 * steps, clustered, np.random.default_rng(0).permutation(steps)])
    check_compiled(topk_text("f32", rows.shape, count), rows)


@pytest.mark.parametrize("dtype", ["s32", "s64"])
def test_topk_of_short_rows_keeps_the_worst_keys_in_order(dtype):
    lowest = np.iinfo(np.int32 if dtype == "s32" else np.int64).min
    rows = np.where(np.random.default_rng(0).random((40, 6)) < 0.7, lowest, 1).astype(f"int{dtype[1:]}")
    check_compiled(topk_text(dtype, rows.shape, 4), rows)
