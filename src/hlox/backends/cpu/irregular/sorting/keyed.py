"""Stable sorts by ordinals, whose time does not depend on the order of the input.

The radix sorts move 64-bit *entries*: a position above a word of the key. Keys of several words
are sorted word by word, the least significant first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hlox.backends.cpu.idioms.loops import in_batches, sweep
from hlox.backends.cpu.idioms.memory import Strip, TaskMemory
from hlox.backends.cpu.idioms.tasks import Split, tasks_for
from hlox.backends.cpu.irregular.sorting.rows import Order, Rows
from hlox.codegen.frame import Frame
from hlox.hlo import dtypes
from hlox.hlo.dtypes import PRED, S32, S64, U32, U64
from hlox.hlo.integers import ceil_div, round_up
from hlox.kernel import elements
from hlox.kernel.builder import Builder
from hlox.kernel.elements import Cell, Element
from hlox.kernel.index import Index, IndexLike, as_index
from hlox.kernel.ir import Expr
from hlox.kernel.routine import Call, Routine

Ordinals = Callable[[Index], list[Expr]]
"""Gives the keys at a position."""

_MOST_INSERTED = 8
"""How many keys of the best elements so far fit in registers."""
_LONGEST_COUNTED = 256
_COST = 16
"""The work of sorting one element, in the units of `tasks_for`."""
_BUCKETS = 256


def sort_by_keys(rows: Rows) -> Routine:
    if rows.are_few_and_long:
        return _sort_in_phases(rows)
    split = rows.split(_COST, 2 * rows.length * U64.itemsize)
    frame = rows.frame(split.parts)
    memory = TaskMemory(frame, rows.workspace)
    for row in rows.each(frame, split):
        order = find_order(frame.k, memory, rows.length, partial(rows.ordinals, frame, row), rows.key_bits)
        rows.write(frame, row, order, rows.kept)
    return rows.routine(frame.call(rows.hero.opcode))


def find_order(
    k: Builder, memory: TaskMemory, count: IndexLike, ordinals: Ordinals, bits: Sequence[int]
) -> Order:
    """Sorts the positions in `range(count)` within one task. There must be at least one."""
    count = as_index(count)
    return (_by_counting if count.high <= _LONGEST_COUNTED else _by_radix)(k, memory, count, ordinals, bits)


def signed(k: Builder, ordinal: Expr) -> Expr:
    """An ordinal as a signed number in the same order, which is what x86 can compare in vectors."""
    return k.bitcast(ordinal + (1 << (ordinal.dtype.bits - 1)), dtypes.signed(ordinal.dtype.bits))


def _precedes(k: Builder, a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    result = k.const(PRED, False)
    for x, y in zip(a[::-1], b[::-1]):
        result = (x < y) | (k.eq(x, y) & result)
    return result


def _by_counting(
    k: Builder, memory: TaskMemory, count: Index, ordinals: Ordinals, bits: Sequence[int]
) -> Order:
    """An element's rank is the number of others that precede it: quadratic, but without a branch."""
    lanes = min(4 * k.target.lanes(S32), 1 << (count.high - 1).bit_length())
    size = round_up(count.high, lanes)
    columns = [memory.strip("key", S64 if width > 32 else S32, size) for width in bits]
    ranks, free, order = (memory.strip(name, S32, size) for name in ("rank", "free", "order"))
    for at in sweep(k, count, k.target.lanes(S32)):
        for column, key in zip(columns, ordinals(at)):
            column.set(at, signed(k, key))
    with k.loop((count + lanes - 1) // lanes, "block") as block, k.vector(lanes) as lane:
        at = block * lanes + lane
        own, rank = [column.get(at) for column in columns], k.variable("rank", k.const(S32, 0))
        with k.loop(count, "other") as other:
            before = _precedes(k, [column.get(other) for column in columns], own)
            k.assign(rank, k.read(rank) + k.cast(before, S32))
        ranks.set(at, k.read(rank))
        free.set(at, k.value_of(at, S32))
    # Equals share a rank, and take the places from there on in turn.
    for batch in in_batches(k, count, 4):
        places = [_take_place(free, rank) for rank in [ranks.position(at, count.high) for at in batch]]
        for at, place in zip(batch, places):
            order.set(k.index_of(place, 0, count.high - 1), k.value_of(at, S32))
    return lambda rank: order.position(rank, count.high)


def _take_place(free: Strip, bucket: Index) -> Expr:
    place: Expr = free.get(bucket)
    free.set(bucket, place + 1)
    return place


def suits_insertion(rows: Rows) -> bool:
    """Insertion costs more for each element than a filter, but nothing for each row."""
    few_kept = 0 < rows.kept * len(rows.key_bits) <= _MOST_INSERTED
    return few_kept and rows.count >= rows.target.lanes(S32) and rows.length * (rows.kept + 4) <= 4096


def sort_by_insertion(rows: Rows) -> Routine:
    """Gives each lane a row, and keeps the best elements so far in order in registers.

    It goes backwards, so a new element wins a tie, also with the worst of all keys that a slot starts with.
    """
    lanes, kept = rows.target.lanes(S32), rows.kept
    split = Split.into(rows.count, tasks_for(rows.count * rows.length * 4), lanes)
    frame = rows.frame(split.parts)
    k, (first, count) = frame.k, split.part(frame.k, frame.k.task)
    order = Strip.local(k, "order", S32, kept * lanes)

    def insert(slots: Sequence[Element], row: Index, at: Index) -> list[Element]:
        """The slots, which hold keys and then a position, with one more among them and the last gone."""
        new = (*(signed(k, key) for key in rows.ordinals(frame, row, at)), k.value_of(at, S32))
        merged, displaced = [], new
        for slot in slots:
            stays = _precedes(k, slot[:-1], new[:-1])
            merged.append(elements.select(k, stays, slot, displaced))
            displaced = elements.select(k, stays, new, slot)
        return merged

    with k.loop((count + lanes - 1) // lanes, "group") as group:
        start = first + group * lanes
        # The last group steps back rather than leave lanes idle, but writes only its own rows.
        base = k.smaller(start, rows.count - lanes) if rows.count % lanes else start
        with k.vector(lanes) as lane:
            worst = [signed(k, k.const(U64 if bits > 32 else U32, -1)) for bits in rows.key_bits]
            best = Cell(k, "best", ((*worst, k.const(S32, 0)),) * kept)
            with k.loop(rows.length) as step:
                best.set(tuple(insert(best.get(), base + lane, rows.length - 1 - step)))
            for rank, slot in enumerate(best.get()):
                order.set(rank * lanes + lane, slot[-1])
        with k.loop(lanes, "row", start=start - base) as row:
            rows.write(frame, base + row, lambda rank: order.position(rank * lanes + row, rows.length), kept)
    return rows.routine(frame.call(rows.hero.opcode))


class _Word(NamedTuple):
    """`digits` bytes of one key, from bit `shift` up."""

    key: int
    shift: int
    digits: int


def _words(bits: Sequence[int]) -> Iterator[_Word]:
    for key in reversed(range(len(bits))):
        for shift in range(0, bits[key], 32):
            yield _Word(key, shift, ceil_div(min(32, bits[key] - shift), 8))


def _position(entries: Strip, length: int, turns: int, at: Index) -> Index:
    """The position in an entry that has been rotated down by `turns` bytes."""
    return entries.k.index_of(entries.k.cast(entries.get(at) >> 32 - 8 * turns, S32), 0, length - 1)


def _load_word(entries: Strip, word: _Word, ordinals: Ordinals, at: Index, source: Index) -> None:
    k = entries.k
    key = k.cast(k.cast(ordinals(source)[word.key] >> word.shift, U32), U64)
    entries.set(at, k.value_of(source, U64) << 32 | key)


def _digit(k: Builder, entry: Expr, number: IndexLike) -> Index:
    return k.index_of(k.cast(entry >> k.value_of(as_index(number) * 8, U64), S64) & 255, 0, 255)


def _count_digits(entries: Strip, count: Index, counts: Strip, digits: int) -> None:
    """Fills `counts` with a histogram for each of the lowest `digits` bytes."""
    k = entries.k
    for at in sweep(k, digits * _BUCKETS, k.target.lanes(U32)):
        counts.set(at, k.const(U32, 0))
    for batch in in_batches(k, count, 8 // digits):
        for entry in [entries.get(at) for at in batch]:
            for number in range(digits):
                bucket = _digit(k, entry, number) + number * _BUCKETS
                counts.set(bucket, counts.get(bucket) + 1)


def _distribute(
    source: Strip, count: Index, target: Strip, length: int, starts: Strip, digit: Index | None
) -> None:
    """Moves each entry to the next free place in its bucket.

    Without `digit` it takes the lowest and rotates the next into its place, so every pass has the same code.
    """
    k = source.k
    for batch in in_batches(k, count, 6):
        entries = [source.get(at) for at in batch]
        places = [_take_place(starts, _digit(k, entry, 0 if digit is None else digit)) for entry in entries]
        for entry, place in zip(entries, places):
            at = k.index_of(place, 0, length - 1)
            target.set(at, entry >> 8 | entry << 56 if digit is None else entry)


def _by_radix(k: Builder, memory: TaskMemory, count: Index, ordinals: Ordinals, bits: Sequence[int]) -> Order:
    size = count.high
    entries, counts = memory.strip("entries", U64, 2 * size), Strip.local(k, "counts", U32, 4 * _BUCKETS)
    side = k.variable("side", k.const(S64, 0))

    def halves() -> tuple[Strip, Strip]:
        """The half that holds the entries, and the other."""
        offset = k.index_of(k.read(side), 0, size)
        return entries.after(offset), entries.after(size - offset)

    for number, word in enumerate(_words(bits)):
        current, _ = halves()
        for at in sweep(k, count, 1 if number else k.target.lanes(U32)):
            _load_word(current, word, ordinals, at, _position(current, size, 0, at) if number else at)
        _count_digits(current, count, counts, word.digits)
        with k.loop(word.digits, "digit") as digit:
            (current, other), starts = halves(), counts.after(digit * _BUCKETS)
            # A digit that is the same in every entry needs no pass.
            with k.when(k.ne(starts.get(_digit(k, current.get(0), digit)), k.value_of(count, U32))):
                total = k.variable("total", k.const(U32, 0))
                with k.loop(_BUCKETS, "bucket") as bucket:
                    before, own = k.read(total), starts.get(bucket)
                    starts.set(bucket, before)
                    k.assign(total, before + own)
                _distribute(current, count, other, size, starts, digit)
                k.assign(side, size - k.read(side))
    return partial(_position, halves()[0], size, 0)


def _sort_in_phases(rows: Rows) -> Routine:
    """For each digit, one phase counts within chunks of each row and the next moves the chunks' entries."""
    length = rows.length
    chunks = Split.into(length, tasks_for(length, 16), 64)
    sides = [rows.workspace.reserve(U64, rows.count * length) for _ in range(2)]
    histograms = rows.workspace.reserve(U32, rows.count * chunks.parts * _BUCKETS)

    def begin(split: Split) -> tuple[Frame, Index, Index]:
        frame = rows.frame(rows.count * split.parts)
        return frame, frame.k.task // split.parts, frame.k.task % split.parts

    def count_phase(word: _Word | None, turns: int) -> Call:
        """Loads `word` first, if there is one. Before the first word there have been no `turns`."""
        frame, row, chunk = begin(chunks)
        k, (start, count) = frame.k, chunks.part(frame.k, chunk)
        entries = Strip.of(frame, sides[0], row * length + start)
        if word is not None:
            for at in sweep(k, count, 1 if turns else k.target.lanes(U32)):
                source = _position(entries, length, turns, at) if turns else start + at
                _load_word(entries, word, partial(rows.ordinals, frame, row), at, source)
        _count_digits(entries, count, Strip.of(frame, histograms, k.task * _BUCKETS), 1)
        return frame.call("sort_count")

    def move_phase() -> Call:
        frame, row, chunk = begin(chunks)
        k, (start, count) = frame.k, chunks.part(frame.k, chunk)
        counts = Strip.of(frame, histograms, row * chunks.parts * _BUCKETS)
        starts, total = Strip.local(k, "starts", U32, _BUCKETS), k.variable("total", k.const(U32, 0))
        with k.loop(_BUCKETS, "bucket") as bucket, k.loop(chunks.parts, "chunk") as other:
            before = k.read(total)
            with k.when(k.equal(other, chunk)):
                starts.set(bucket, before)
            k.assign(total, before + counts.get(other * _BUCKETS + bucket))
        source, target = (Strip.of(frame, side, row * length) for side in sides)
        _distribute(source.after(start), count, target, length, starts, None)
        return frame.call("sort_move")

    phases, turns = [], 0
    for word in _words(rows.key_bits):
        for digit in range(word.digits):
            phases += [count_phase(None if digit else word, turns), move_phase()]
            sides.reverse()
        turns = word.digits
    wanted = Split.into(rows.kept, chunks.parts)
    frame, row, chunk = begin(wanted)
    start, count = wanted.part(frame.k, chunk)
    rows.write(
        frame, row, partial(_position, Strip.of(frame, sides[0], row * length), length, turns), count, start
    )
    return rows.routine(*phases, frame.call(rows.hero.opcode))
