"""The CPU's FFT along the last dimension, for lengths with small prime factors.

A task takes one row at a time through Stockham's algorithm, which needs no bit reversal: each pass
reads one scratch buffer in order and writes the other. Real and imaginary parts are kept apart, so
the arithmetic needs no shuffles. A real transform is a complex one of half the length, with the
even samples as real parts and the odd ones as imaginary, and one more pass to tell them apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hlox.codegen.butterflies import Butterflies
from hlox.codegen.frame import Frame
from hlox.codegen.heroes import Hero, Intake
from hlox.hlo import Computation, Instruction
from hlox.hlo.integers import ceil_div, round_up
from hlox.kernel import elements
from hlox.kernel.builder import Builder
from hlox.kernel.elements import Complex
from hlox.kernel.index import Index, IndexLike, unflatten
from hlox.kernel.routine import Routine
from hlox.kernel.target import Target
from hlox.options import Options

_RADICES = (8, 4, 2, 61, 59, 53, 47, 43, 41, 37, 31, 29, 23, 19, 17, 13, 11, 7, 5, 3)
_MAX_ROW_BYTES = 256 << 10
"""Two buffers of this size go on the stack, and fit in the second-level cache."""
_LARGEST_UNROLLED = 5
_TASK_WORK = 1 << 15
_MAX_TASKS = 32
_LARGEST_SCALAR_DRAFT = 1 << 18
"""A draft of up to this many elements does without vectors, which nearly halves its compile."""


def find_fft(fft: Instruction) -> Hero | None:
    length = fft.attrs["fft_length"]
    if len(length) == 1 and takes_each_axis(fft):
        return Hero(_generate, (Intake.ANYTHING,), epilogue=True)
    return None


def takes_each_axis(fft: Instruction) -> bool:
    """Whether the generator could do the transform one dimension at a time."""
    *outer, last = fft.attrs["fft_length"]
    is_real = fft.attrs["fft_type"] in ("RFFT", "IRFFT")
    if is_real and last % 2:
        return False
    longest = _MAX_ROW_BYTES // (2 * fft.shape.dtype.real.itemsize)
    return all(0 < n <= longest and is_smooth(n) for n in (*outer, last // 2 if is_real else last))


def is_smooth(length: int) -> bool:
    return math.prod(_radices(length)) == length


def _radices(length: int) -> list[int]:
    """The radix of each pass. Their product falls short of a length with a large prime factor."""
    radices = []
    for radix in _RADICES:
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    if radices.count(8) > 1 and 2 in radices:  # A pass of 2 does too little, so 8 * 2 becomes 4 * 4.
        radices[radices.index(2) - 1 : radices.index(2) + 1] = 4, 4
    # The first pass is quickest with an even radix, so 8 and 4 come first, then the odd ones, then 2.
    return sorted(radices, key=lambda radix: (radix == 2, radix % 2))


def _is_looped(radix: int) -> bool:
    return radix % 2 == 1 and radix > _LARGEST_UNROLLED


def _generate(computation: Computation, fft: Instruction, target: Target, options: Options) -> Routine:
    rows, length = math.prod(fft.shape.dims[:-1]), fft.attrs["fft_length"][0]
    tasks = max(1, min(rows * length * length.bit_length() // _TASK_WORK, _MAX_TASKS))
    chunk = ceil_div(rows, tasks)
    frame = Frame(computation, target, options, ceil_div(rows, chunk))
    k = frame.k
    lanes = (
        1 if options.draft and fft.shape.size <= _LARGEST_SCALAR_DRAFT else target.lanes(fft.shape.dtype.real)
    )
    arithmetic = Butterflies(k, fused=not options.strict)
    with k.loop(k.smaller(k.task * chunk + chunk, rows), "row", start=k.task * chunk) as row:
        _Row(frame, fft, unflatten(row, fft.shape.dims[:-1]), arithmetic, lanes).emit()
    return Routine([[frame.call("fft")]])


def roots_of_unity(turns: np.ndarray[Any, Any], period: int) -> np.ndarray[Any, Any]:
    """exp(2 pi i * turns / period). Quarter turns are taken out exactly, so 1, i, -1 and -i are exact."""
    quarters = (8 * turns + period) // (2 * period)
    rest = (4 * turns - quarters * period) * (math.pi / 2 / period)
    roots: np.ndarray[Any, Any] = np.exp(1j * rest) * np.array([1, 1j, -1, -1j])[quarters % 4]
    return roots


class _Planes:
    """Complex scratch, as a plane of real parts and one of imaginary parts."""

    def __init__(self, k: Builder, fft: Instruction, size: int) -> None:
        # A pass goes through many streams a power of two apart. The gap keeps the planes in other cache sets.
        self._k, self._pitch = k, round_up(size, 16) + 80
        self._buffer = k.scratch("row", fft.shape.dtype.real, 2 * self._pitch)

    def get(self, at: Index | int) -> Complex:
        return Complex(self._k.fetch(self._buffer, at), self._k.fetch(self._buffer, at + self._pitch))

    def put(self, at: Index | int, value: Complex) -> None:
        self._k.store(self._buffer, at, value.real)
        self._k.store(self._buffer, at + self._pitch, value.imag)


class _Row:
    """Emits the transform of one row. `_data` holds it between passes, and `_spare` is free."""

    def __init__(
        self, frame: Frame, fft: Instruction, row: Sequence[Index], arithmetic: Butterflies, lanes: int
    ) -> None:
        self._frame, self._k, self._fft, self._row, self._arithmetic = frame, frame.k, fft, row, arithmetic
        self._kind, (self._length,) = fft.attrs["fft_type"], fft.attrs["fft_length"]
        self._size = self._length // 2 if self._kind in ("RFFT", "IRFFT") else self._length
        self._sign = 1 if self._kind in ("IFFT", "IRFFT") else -1
        self._dtype, self._lanes = fft.shape.dtype.real, lanes
        self._data, self._spare = (_Planes(self._k, fft, self._size + 1) for _ in range(2))

    def emit(self) -> None:
        self._load()
        done = 1
        for radix in _radices(self._size):
            (self._first_pass if done == 1 else self._later_pass)(radix, done)
            self._data, self._spare, done = self._spare, self._data, done * radix
        self._store()

    @contextmanager
    def _vectors(self, count: int) -> Iterator[tuple[Index, Index, int]]:
        """Covers `range(count)`, giving a vector's start, the lane and the width. The last may overlap."""
        k, width = self._k, min(self._lanes, 1 << count.bit_length() - 1)
        with k.vector(width) as lane, k.loop(ceil_div(count, width)) as step:
            yield k.smaller(step * width, count - width), lane, width

    def _roots(self, turns: np.ndarray[Any, Any], period: int) -> Callable[[Index], Complex]:
        """Reads a table of the roots of unity with these exponents."""
        roots = roots_of_unity(self._sign * turns.ravel(), period)
        table = self._k.table(np.concatenate([roots.real, roots.imag]).astype(self._dtype.numpy))
        return lambda at: Complex(self._k.load(table, at), self._k.load(table, at + roots.size))

    def _butterfly(
        self, radix: int, at: Index, root: Callable[[IndexLike], Complex] | None
    ) -> Iterator[tuple[IndexLike, Complex]]:
        maths, sign = self._arithmetic, self._sign
        values = [self._data.get(at + j * (self._size // radix)) for j in range(radix)]
        for j, value in (
            maths.transform_in_a_loop(values, sign)
            if _is_looped(radix)
            else enumerate(maths.transform(values, sign))
        ):
            yield j, value if root is None or j == 0 else maths.multiply(value, root(j - 1))

    def _first_pass(self, radix: int, _: int) -> None:
        """Each lane has its own roots, and its outputs lie side by side, so the vectors are interleaved."""
        k, count = self._k, self._size // radix
        roots = self._roots(np.outer(np.arange(1, radix), np.arange(count)), self._size)
        with self._vectors(count) as (start, lane, width):
            at = start + lane
            results = self._butterfly(radix, at, (lambda j: roots(at + j * count)) if count > 1 else None)
            if _is_looped(radix) or width == 1:
                for j, value in results:
                    self._spare.put(at * radix + j, value)
            else:
                for j, value in enumerate(_interleaved(k, [value for _, value in results], width)):
                    self._spare.put(start * radix + j * width + lane, value)

    def _later_pass(self, radix: int, done: int) -> None:
        """The lanes run across the `done` smaller transforms that earlier passes made, which share roots."""
        count = self._size // (radix * done)
        roots = self._roots(np.outer(np.arange(count), np.arange(1, radix)), count * radix)
        with self._k.loop(count) as group, self._vectors(done) as (start, lane, _):
            root = (lambda j: roots(group * (radix - 1) + j)) if count > 1 else None
            for j, value in self._butterfly(radix, group * done + start + lane, root):
                self._spare.put((group * radix + j) * done + start + lane, value)

    def _load(self) -> None:
        k, size = self._k, self._size

        def operand(at: Index) -> Any:
            return self._frame.lowering.element(self._fft.operands[0], (*self._row, at))

        with self._vectors(size + (self._kind == "IRFFT")) as (start, lane, width):
            if self._kind == "RFFT":
                halves = [operand(start * 2 + offset + lane) for offset in (0, width)]
                if width > 1:
                    halves = [k.permute(range(first, 2 * width, 2), *halves) for first in (0, 1)]
                self._data.put(start + lane, Complex(*halves))
            else:
                self._data.put(start + lane, operand(start + lane))
        if self._kind == "IRFFT":
            for end in (0, size):
                self._data.put(end, Complex(self._data.get(end).real, k.const(self._dtype, 0)))
            with self._vectors(size) as (start, lane, _):
                self._spare.put(start + lane, self._mirrored(start + lane))
            self._data, self._spare = self._spare, self._data

    def _mirrored(self, at: Index) -> Complex:
        value, far = self._data.get(at), self._data.get(self._size - at)
        root = self._roots(np.arange(self._size + 1), self._length)(at)
        return self._arithmetic.unpair(value, far, root, self._sign)

    def _store(self) -> None:
        k, size = self._k, self._size
        scale = 1 / self._length if self._sign > 0 else 0.5 if self._kind == "RFFT" else 1
        if self._kind == "RFFT":
            self._data.put(size, self._data.get(0))
        with self._vectors(size + (self._kind == "RFFT")) as (start, lane, width):
            value = self._mirrored(start + lane) if self._kind == "RFFT" else self._data.get(start + lane)
            value = Complex(value.real * scale, value.imag * scale)
            if self._kind != "IRFFT":
                self._frame.finish_element(self._fft, (*self._row, start + lane), value)
                return
            for j, samples in enumerate(_interleaved(k, list(value), width) if width > 1 else value):
                self._frame.finish_element(self._fft, (*self._row, start * 2 + j * width + lane), samples)


def _interleaved(k: Builder, vectors: list[Any], width: int) -> list[Any]:
    """Rearranges vectors to run through their first lanes, their second, and so on."""
    if len(vectors) % 2:
        order = [number * width + lane for lane in range(width) for number in range(len(vectors))]
        return [
            elements.map_parts(lambda *parts, at=at: k.permute(order[at : at + width], *parts), *vectors)
            for at in range(0, len(order), width)
        ]
    half = len(vectors) // 2
    orders = [[start + lane // 2 + lane % 2 * width for lane in range(width)] for start in (0, width // 2)]
    for _ in range(half.bit_length()):
        vectors = [
            elements.map_parts(
                lambda a, b, order=order: k.permute(order, a, b), vectors[n], vectors[n + half]
            )
            for n in range(half)
            for order in orders
        ]
    return vectors
