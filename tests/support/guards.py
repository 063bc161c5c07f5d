"""Runs the CPU's generated code with a guard page beside every buffer, on hostile arguments.

Each buffer that the scheduler would pack into the arena gets a mapping of its own, and arguments and
constants are read-only. The run is in a child process, so a stray access is reported and not fatal.
"""

from __future__ import annotations

import ctypes
import faulthandler
import mmap
import os
import random
import re
import signal
import warnings
from unittest import mock

import numpy as np

import hlox
from hlox.backends.cpu import native, pipeline
from hlox.backends.cpu.driver import write_driver
from hlox.backends.cpu.thunks import PythonThunk
from hlox.hlo import Module, Shape
from hlox.kernel import jit
from hlox.ops import Trait, has_trait
from hlox.ops.verifier import check_runnable
from hlox.options import Options
from hlox.runtime import schedule
from hlox.runtime.schedule.placement import place
from hlox.runtime.thunks import Allocation, Space
from hlox.runtime.values import arrays_in, flatten
from support import catalogue, fuzz, random_ops
from support.differential import INDEX_TYPES, TYPES, with_edges
from support.rewrites import module_of

_GUARD_BYTES = 1 << 24
"""Wide, so that an access which is off by whole rows does not land in another mapping."""
_CONTEXT_WORDS = 16
_DEADLOCK_SECONDS = 300
_CLAIMS = {"gather": "indices_are_sorted=true", "scatter": "indices_are_sorted=true, unique_indices=true"}
_INDEXING = [
    n for n in catalogue.SELF_CONTAINED if re.match("gather|scatter|dynamic-|sort|topk|ragged-dot", n)
]
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class NotNative(Exception):
    """The program calls into Python or meets other devices, which a bare run cannot do."""


class Guarded:
    """A verified module, compiled for the CPU with every buffer apart."""

    def __init__(self, module: Module, **options) -> None:
        check_runnable(module)
        if module.replicas * module.partitions > 1 or any(
            has_trait(i, Trait.COLLECTIVE) for c in module.computations for i in c.instructions
        ):
            raise NotNative
        self._module, self._options, target = module.clone(), Options(**options), jit.host_target()
        pipeline.optimise(self._module, target, self._options)
        with mock.patch.object(schedule, "place", _place_apart):
            self._program = pipeline.plan(self._module, target, self._options)
        self._driver = write_driver(self._program, target)
        if any(isinstance(thunk, PythonThunk) for thunk in self._driver.host_thunks):
            raise NotNative
        code = jit.compile_object(self._driver.text, target, draft=self._options.draft)
        self._code = jit.load(code, ["run"], native.library().symbols)

    def run(
        self, arguments: list, *, guard_after: bool, seconds: int = 60
    ) -> list[np.ndarray] | signal.Signals:
        """The arrays of the result, or the signal that ended the run. Buffers touch one of their guards."""
        parameters = self._module.entry.parameters
        given = [
            array for p, value in zip(parameters, arguments) for array in flatten(value, p.shape, p.name)
        ]
        donated = [p.attrs["number"] in self._options.donate for p in parameters for _ in arrays_in(p.shape)]
        blocks = []
        for each in self._program.allocations:
            is_argument = each.space is Space.ARGUMENT
            content = given[each.number] if is_argument else each.literal
            is_fixed = content is not None and not (is_argument and donated[each.number])
            blocks.append(_Block(each.nbytes, content, is_fixed, guard_after))
        device = np.zeros(3, np.uint32)
        addresses = [*(block.address for block in blocks), device.ctypes.data]
        table = np.array(addresses + [address.value for address in self._driver.addresses], np.uint64)
        context = np.zeros(_CONTEXT_WORDS, np.uint64)
        context[0] = table.ctypes.data
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if child == 0:
            faulthandler.disable()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_DEADLOCK_SECONDS)
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            os._exit(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._code["run"])(context.ctypes.data))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status < 0:
            return signal.Signals(-status)
        assert status == 0, f"the run ended with status {status}"
        return [blocks[result.allocation.index].read(result.shape) for result in self._program.results]

    def fault(self, arguments: list, seconds: int = 60) -> signal.Signals | None:
        """The signal that ends a run with the guards after the buffers, or one with them before."""
        outcomes = (self.run(arguments, guard_after=side, seconds=seconds) for side in (True, False))
        return next((outcome for outcome in outcomes if isinstance(outcome, signal.Signals)), None)


class _Block:
    """Memory between two guards, shared with the child. What has no content starts out as all ones."""

    def __init__(self, nbytes: int, content: np.ndarray | None, is_fixed: bool, guard_after: bool) -> None:
        usable = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, usable + 2 * _GUARD_BYTES), np.uint8)
        start = _GUARD_BYTES + (usable - nbytes if guard_after else 0)
        self._bytes, self.address = whole[start : start + nbytes], whole.ctypes.data + start
        self._bytes[:] = 0xFF if content is None else np.frombuffer(content.tobytes(), np.uint8)
        access = mmap.PROT_READ if is_fixed else mmap.PROT_READ | mmap.PROT_WRITE
        assert not _mprotect(whole.ctypes.data, whole.size, 0)
        assert not _mprotect(whole.ctypes.data + _GUARD_BYTES, usable, access)

    def read(self, shape: Shape) -> np.ndarray:
        return np.frombuffer(self._bytes.tobytes(), shape.dtype.numpy).reshape(shape.dims)


def _place_apart(buffers, liveness, alignment, _lend_results):
    allocations, places = place(buffers, liveness, alignment, False)
    allocations = [each for each in allocations if each.space is not Space.ARENA]
    for buffer, (home, _) in places.items():
        if home.space is Space.ARENA:
            allocations.append(Allocation(len(allocations), Space.ARENA, buffer.nbytes))
            places[buffer] = allocations[-1], 0
    return allocations, places


def hostile_value(shape: Shape, rng: np.random.Generator):
    """Unsorted integers that repeat, lie just outside any size or at the ends of their type; NaN and such."""
    if shape.is_tuple:
        return tuple(hostile_value(element, rng) for element in shape.elements)
    if not shape.is_array:
        return None
    with np.errstate(all="ignore"):
        values = with_edges(shape, rng)
    if shape.dtype.is_integer:
        spread = rng.integers(-2, 2 ** rng.integers(1, 19, shape.dims)).astype(values.dtype)
        return np.where(rng.random(shape.dims) < 0.4, spread, values).astype(values.dtype)
    return values


def with_false_claims(module: Module) -> Module:
    """A copy in which every gather and scatter says that its indices are sorted and unique."""
    text = re.sub(r", (indices_are_sorted|unique_indices)=\w+", "", str(module))
    return hlox.parse(re.sub(r" (gather|scatter)\([^()]*\)", lambda op: f"{op[0]}, {_CLAIMS[op[1]]}", text))


def program(seed: int) -> Module:
    """In turn: an op with random attributes, an entry of the catalogue at a random size, a random program."""
    rng = random.Random(seed)
    if seed % 3 == 0:
        generators = [random_ops.gather, random_ops.scatter, rng.choice(random_ops.GENERATORS)]
        return module_of(*rng.choice(generators)(rng))
    if seed % 3 == 1:
        return hlox.parse(fuzz.generate(seed).text)
    while True:
        sizes = rng.choice([1, 2, 7, 33, 260, 3001]), rng.choice([1, 3, 16, 19, 67, 130])
        names = rng.choice([_INDEXING, catalogue.SELF_CONTAINED])
        if module := catalogue.verified(rng.choice(names), rng.choice(TYPES), sizes):
            return hlox.parse(str(module).replace("%at = s32", f"%at = {rng.choice(INDEX_TYPES)}"))


def fault_in(module: Module, seed: int, seconds: int = 60) -> signal.Signals | None:
    """Runs a verified module with false claims on hostile arguments; gives the signal, if one ends it.

    Raises `HloError` or `NotNative` if the module cannot be run so.
    """
    rng, parameters = np.random.default_rng(seed), module.entry.parameters
    donate = tuple(range(len(parameters))) if rng.random() < 0.3 else ()
    guarded = Guarded(with_false_claims(module), donate=donate, draft=seed % 4 == 0)
    return guarded.fault([hostile_value(parameter.shape, rng) for parameter in parameters], seconds)


def simulate(module: Module, seed: int) -> None:
    """The same on `cuda-sim`, which raises if one of the GPU's kernels leaves an array."""
    rng = np.random.default_rng(seed)
    executable = hlox.compile(with_false_claims(module), "cuda-sim")
    executable(*[hostile_value(parameter.shape, rng) for parameter in module.entry.parameters])
