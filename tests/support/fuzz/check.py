"""Makes a program from a seed, and compares a device's results for it with the interpreter's."""

import dataclasses
from typing import NamedTuple
from unittest import mock

import numpy as np

import hlox
from hlox.compiler import compile_with
from hlox.hlo import Layout, Module
from hlox.options import Options
from hlox.passes.dead_code import remove_dead_code
from support.fuzz.program import TYPES, Program

LIMITS = (30, 300, 300, 3000, 3000, 30_000, 30_000, 300_000)
"""Rough sizes for a program's arrays. The largest reach the threaded, split and tiled paths."""

OPTIONAL_PASSES = (
    "conditional-simplifier", "contract-multiply-add", "cse", "dce", "dot-to-reduce", "expand-select-and-scatter",
    "inline-small-matrices", "loop-invariant-motion", "simplify", "sorts-to-topk", "while-simplifier",
    "windows-to-scans",
)  # fmt: skip
"""Passes of every backend that a user may turn off. The later stages then meet what they would have removed."""


class Case(NamedTuple):
    """`tolerances` has the largest error that each result may have."""

    text: str
    arguments: list
    tolerances: list
    options: dict


def generate(seed, largest=LIMITS[-1]):
    rng = np.random.default_rng(seed)
    p = Program(rng, 1)
    p.limit = min(p.choose(LIMITS), largest)
    p.values.append(p.fresh(p.dims(p.integer(1, 3)), p.choose(TYPES)))
    p.grow(p.choose((3, 6, 10, 15, 25)))
    unused = [value for value in p.values if not value.x.users]
    results = unused[-8:] + [p.pick() for _ in range(p.integer(not unused, 2))]
    entry = p.b.finish(p.b.tuple(*(value.x for value in results)))
    remove_dead_code(entry)
    for instruction in entry.instructions:
        if instruction.shape.rank > 1 and instruction.opcode != "constant" and p.chance(0.1):
            layout = Layout(tuple(p.shuffled(list(range(instruction.shape.rank)))))
            instruction.shape = dataclasses.replace(instruction.shape, layout=layout)
    options = {"strict": p.chance(0.1), "donate": tuple(p.subset(len(p.arguments))) if p.chance(0.2) else ()}
    if p.chance(0.15):
        options["disable_passes"] = tuple(name for name in OPTIONAL_PASSES if p.chance(0.4))
    return Case(
        str(Module(f"random_{seed}", entry)), p.arguments, [2 * value.error for value in results], options
    )


def mismatch(case, device):
    """Says how the device's results differ from the interpreter's, or returns None."""
    module = hlox.parse(case.text)
    wanted = hlox.compile(module, device="interpreter")(*case.arguments)
    executable = hlox.compile(module, device=device, tf32=False, **case.options)
    # The second run finds the buffers as the first left them.
    for _ in range(1 if device == "cuda-sim" else 2):
        arguments = [hlox.device_put(argument.copy(), device) for argument in case.arguments]
        if problem := _first_difference(executable(*arguments), wanted, case):
            return problem
        for number, (after, before) in enumerate(zip(arguments, case.arguments)):
            if number not in case.options["donate"] and np.asarray(after).tobytes() != before.tobytes():
                return f"argument {number} was changed"
    return None


def mismatch_of_draft(case, device):
    """Says where a draft's bits are not those of the final code, but for a NaN's. Any program gets a draft."""
    module, options = hlox.parse(case.text), Options.of(**case.options)
    with mock.patch.multiple("hlox.backends.cpu", suits_a_draft=lambda _: True, MOST_LINES=np.inf):
        draft = compile_with(module, device, dataclasses.replace(options, draft=True))
    assert draft.final is None
    results, wanted = (
        executable(*[argument.copy() for argument in case.arguments])
        for executable in (draft, compile_with(module, device, options))
    )
    for number, pair in enumerate(zip(results, wanted, strict=True)):
        got, want = (
            np.where(x == x, x, np.array(np.nan).astype(x.dtype)) if (x != x).any() else x for x in pair
        )
        if got.tobytes() != want.tobytes():
            return f"result {number} {_difference(*pair, 0) or 'has another zero or NaN'}"
    return None


def shuffled_passes(seed):
    """Some passes' names in a random order, with commas between."""
    return ",".join(np.random.default_rng(seed).choice(hlox.passes.names(), 12))


def mismatch_after(case, names):
    """As `mismatch`, for the interpreter's results after the passes that `names` lists.

    Anybody can run a pass by its name, so it may not count on another having run first.
    """
    module = hlox.parse(case.text)
    wanted = hlox.compile(module, device="interpreter")(*case.arguments)
    for name in names.split(","):
        options = {"row_bytes": 0, "total_bytes": 0} if name == "online-softmax" else {}
        hlox.passes.run_pipeline(module, [hlox.passes.get(name, **options)], verify=True)
    return _first_difference(hlox.compile(module, device="interpreter")(*case.arguments), wanted, case)


def _first_difference(results, wanted, case):
    for number, (got, want, tolerance) in enumerate(zip(results, wanted, case.tolerances, strict=True)):
        if problem := _difference(np.asarray(got), want, tolerance):
            return f"result {number} {problem}"
    return None


def _difference(got, want, tolerance):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    # Shrinking can lay bare a NaN or an infinity.
    wrong = (got != want) & ((got == got) | (want == want))
    if tolerance:
        with np.errstate(invalid="ignore"):
            wrong &= ~(np.abs(got.astype(complex) - want.astype(complex)) <= tolerance)
    if not wrong.any():
        return None
    first = tuple(int(n) for n in np.argwhere(np.atleast_1d(wrong))[0])[: want.ndim]
    extent = f"{wrong.sum()} of {wrong.size} are off by over {tolerance:.2g}"
    return f"has {got[first]} for {want[first]} at {list(first)}; {extent}"
