"""A compiled program without its HLO: all that a run needs, and what the cache keeps."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hlox.backends.cpu.thunks import Address
from hlox.runtime.cache import MOST_CONSTANT_BYTES
from hlox.runtime.thunks import Allocation, Space, Thunk
from hlox.runtime.values import aligned_copy


@dataclass
class Binary:
    """`code` has the object files to link, and `results` the index of each result's allocation.

    `Tables` describes `addresses` and `host_thunks`.
    """

    code: list[bytes]
    allocations: list[Allocation]
    results: list[int]
    addresses: list[Address] = field(default_factory=list)
    host_thunks: list[Thunk] = field(default_factory=list)
    is_draft: bool = False

    @property
    def is_self_contained(self) -> bool:
        """Whether it is worth caching whole: not tied to this process, and not mostly constants."""
        constants = sum(a.nbytes for a in self.allocations if a.space is Space.CONSTANT)
        return not self.addresses and not self.host_thunks and constants <= MOST_CONSTANT_BYTES

    def sections(self) -> list[bytes]:
        literals = [allocation.literal for allocation in self.allocations if allocation.literal is not None]
        allocations = [(a.space.value, a.nbytes, a.number) for a in self.allocations]
        header = json.dumps([allocations, self.results, len(self.code), self.is_draft])
        return [header.encode(), *self.code, *(literal.tobytes() for literal in literals)]

    @staticmethod
    def from_sections(sections: Sequence[bytes]) -> Binary:
        header, *rest = sections
        records, results, files, is_draft = json.loads(header)
        code, literals = rest[:files], iter(rest[files:])
        allocations = [Allocation(i, Space(space), *numbers) for i, (space, *numbers) in enumerate(records)]
        for allocation in allocations:
            if allocation.space is Space.CONSTANT:
                allocation.literal = aligned_copy(np.frombuffer(next(literals), np.uint8))
        return Binary(code, allocations, results, is_draft=is_draft)
