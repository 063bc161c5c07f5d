"""Passes by name."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

from hlox.concurrency import imported
from hlox.options import OptionError, unknown
from hlox.passes.pipeline import Pass

# Each entry is "module:function" under `hlox.passes`. The function takes the pass's options as
# keywords and returns the pass; the first line of its docstring is the summary.
_FACTORIES = {
    "algebraic-simplifier": "simplify:algebraic_simplifier",
    "all-reduce-combiner": "collectives.combining:all_reduce_combiner",
    "all-reduce-reassociate": "collectives.rewrites:all_reduce_reassociate",
    "ar-crs-combiner": "collectives.ar_crs:ar_crs_combiner",
    "batch-scan-products": "loops.batching:batch_scan_products",
    "conditional-simplifier": "conditionals:conditional_simplifier",
    "constant-folding": "simplify:constant_folding",
    "contract-multiply-add": "products:contract_multiply_add",
    "convert-before-all-reduce": "collectives.rewrites:convert_before_all_reduce",
    "cse": "cse:cse",
    "dce": "dead_code:dce",
    "dot-to-reduce": "products:dot_to_reduce",
    "expand-batch-norm": "expanders.batch_norm:expand_batch_norm",
    "expand-custom-calls": "expanders.custom_calls:expand_custom_calls",
    "expand-dots": "expanders.dots:expand_dots",
    "expand-fft": "expanders.fft:expand_fft",
    "expand-linear-algebra": "expanders.linear_algebra:expand_linear_algebra",
    "expand-rng": "expanders.rng:expand_rng",
    "expand-rng-bits": "expanders.generators:expand_rng_bits",
    "expand-scan": "expanders.scan:expand_scan",
    "expand-select-and-scatter": "expanders.select_and_scatter:expand_select_and_scatter",
    "flatten-call-graph": "inlining:flatten_call_graph",
    "inline": "inlining:inline",
    "inline-small-matrices": "expanders.small_matrices:inline_small_matrices",
    "loop-invariant-motion": "loops.motion:loop_invariant_motion",
    "online-softmax": "softmax:online_softmax",
    "overlap-collectives": "collectives.overlap:overlap_collectives",
    "reduce-scatter-creator": "collectives.rewrites:reduce_scatter_creator",
    "remove-empty-arrays": "empty_arrays:remove_empty_arrays",
    "remove-layouts": "layouts:remove_layouts",
    "simplify": "simplify:simplify",
    "sorts-to-topk": "idioms:sorts_to_topk",
    "tuple-simplifier": "simplify:tuple_simplifier",
    "while-simplifier": "loops.simplify:while_simplifier",
    "windows-to-scans": "idioms:windows_to_scans",
}

_registered: dict[str, Callable[..., Pass]] = {}

Function = TypeVar("Function", bound=Callable[..., bool])


def register(name: str) -> Callable[[Function], Function]:
    """A decorator that makes a function into a pass that `get` and `hlox opt --plugin` know by `name`.

    The function edits the module that it is given and returns whether it changed anything. Its further
    parameters are the pass's options, and the first line of its docstring is the summary.
    A later function takes the name over, unless it is a built-in pass's.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise OptionError(f'a pass needs a name without spaces, as in @register("my-pass"), not {name!r}')
    if name in _FACTORIES:
        raise OptionError(f"there is a built-in pass named {name} already")

    def add(function: Function) -> Function:
        options = inspect.Signature(list(inspect.signature(function).parameters.values())[1:])

        def factory(**chosen: Any) -> Pass:
            try:
                options.bind(**chosen)
            except TypeError as error:
                raise OptionError(f"pass {name} is {error}") from None
            return Pass(name, lambda module: function(module, **chosen))

        factory.__doc__ = function.__doc__
        factory.__signature__ = options  # type: ignore[attr-defined]
        _registered[name] = factory
        return function

    return add


def names() -> list[str]:
    """The names that `get` knows."""
    return sorted(_FACTORIES | _registered)


def get(name: str, **options: Any) -> Pass:
    """The pass called `name`. Raises `ValueError` for a name or an option that does not exist."""
    known = option_names(name) if options else []
    for option in options:
        if option not in known:
            takes = f"its options are {', '.join(known)}" if known else "it takes none"
            raise OptionError(f"pass {name} has no option {option!r}; {takes}")
    return _factory(name)(**options)


def option_names(name: str) -> list[str]:
    """The keywords that `get` accepts for this pass."""
    return list(inspect.signature(_factory(name)).parameters)


def summary(name: str) -> str:
    """What the pass does, in one line."""
    return (inspect.getdoc(_factory(name)) or name).splitlines()[0]


def _factory(name: str) -> Callable[..., Pass]:
    if name in _registered:
        return _registered[name]
    if name not in _FACTORIES:
        raise unknown("pass named", name, names())
    module, function = _FACTORIES[name].split(":")
    factory: Callable[..., Pass] = getattr(imported(f"hlox.passes.{module}"), function)
    return factory
