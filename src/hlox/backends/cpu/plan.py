"""The records from which the native entry point makes a call: `%Plan` and `%Spec` in native/python.ll."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlox.hlo import Shape
from hlox.hlo.dtypes import U8
from hlox.runtime.thunks import Allocation, Space
from hlox.runtime.values import HostArray


class CallPlans:
    """A plan for each device, with all the memory that the plans point into.

    `results` has the index of each result's allocation, and `shapes` the arguments' shapes and then
    the results'. A call's *outputs* are its results and then its arena.
    """

    def __init__(
        self,
        run: int,
        allocations: Sequence[Allocation],
        results: Sequence[int],
        shapes: Sequence[Shape],
        donated: Sequence[bool],
        addresses: Sequence[int],
    ) -> None:
        self._kept: list[HostArray] = []
        arguments = len(donated)
        arenas = [allocation for allocation in allocations if allocation.space is Space.ARENA]
        outputs = [*results, *(arena.index for arena in arenas)]
        self.positions = {slot: position for position, slot in enumerate([*range(arguments), *outputs])}
        """For the index of an allocation, its array's place among a call's arguments and outputs."""
        shapes = [*shapes, *(Shape(U8, (arena.nbytes,)) for arena in arenas)]
        sizes = self._keep(np.array([size for shape in shapes for size in shape.dims], np.int64))
        flags = [*donated, *(slot < arguments for slot in outputs)]
        specs: list[int] = []
        for shape, slot, flag in zip(shapes, [*range(arguments), *outputs], flags, strict=True):
            specs += [id(shape.dtype.numpy), shape.rank, sizes, shape.nbytes, slot, flag]
            sizes += 8 * shape.rank
        self._run, self._addresses = run, addresses
        self.table_length = len(allocations) + 1 + len(addresses)
        self._bases = [0 if a.literal is None else self._keep(a.literal) for a in allocations]
        self._specs = [self._words(specs), arguments, len(outputs)]
        self._results, self._donates = len(results), any(donated)

    def plan(self, replica: int, partition: int, device: int, *, bare: bool = False) -> int:
        """The address of a new plan. With `bare`, the call gives its one result rather than a tuple."""
        record = self._keep(np.array([replica, partition, device], np.uint32))
        table = [*self._bases, record, *self._addresses]
        results = -1 if bare else self._results
        return self._words([self._run, self._words(table), len(table), *self._specs, results, self._donates])

    def _words(self, words: list[int]) -> int:
        return self._keep(np.array(words, np.int64))

    def _keep(self, array: HostArray) -> int:
        self._kept.append(array)
        return int(array.ctypes.data)
