"""Loads, stores and atomics, in the cheapest form that the lanes' addresses and the mask allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hlox.hlo.dtypes import PRED, DType
from hlox.kernel.llvm import indices
from hlox.kernel.llvm.code import SCALARS, Code, Value, integer, vector_type, zeros

_WIDEST_SPAN = 4
"""Lanes that lie within this many vectors are loaded whole and shuffled."""

_VECTOR_ATOMICS = {
    ("add", "float"): ("v{}.f32", "f"),
    ("add-f16", "i16"): ("noftz.v{}.f16", "h"),
    ("add-bf16", "i16"): ("noftz.v{}.bf16", "h"),
}
"""For the sums that a GPU can do on a vector: PTX's suffix, less the lanes, and LLVM's register class."""
_NARROW_SUMS = {"add-f16": "half", "add-bf16": "bfloat"}


class Memory(NamedTuple):
    """A buffer's address. `is_constant` says that nothing writes it while the kernel runs."""

    pointer: Value
    alignment: int
    is_constant: bool


class Place:
    """The elements that one access names: one for all lanes, or one for each."""

    def __init__(self, code: Code, memory: Memory, parts: indices.Parts, dtype: DType) -> None:
        self.code, self.memory, self.parts, self.dtype = code, memory, parts, dtype
        self.scalar = "i8" if dtype is PRED else SCALARS[dtype]
        self.offsets = parts.offsets
        self.is_uniform = not parts.varying and len(set(parts.offsets)) == 1
        moved = indices.total(code, parts.uniform, indices.width(code, parts, is_vector=False))
        self._base = memory.pointer if moved is None else self._step(memory.pointer, moved)

    def _step(self, pointer: Value, count: Value) -> Value:
        text = f"getelementptr {self.scalar}, {pointer}, {count}"
        return self.code.pure(text, pointer.scalar, count.lanes, max(pointer.depth, count.depth))

    def pointer(self, offset: int) -> Value:
        return self._step(self._base, integer("i64", offset)) if offset else self._base

    def alignment(self, offset: int) -> int:
        return math.gcd(self.memory.alignment, math.gcd(self.parts.alignment, offset) * self.dtype.itemsize)

    def pointers(self) -> Value:
        """The address for each lane."""
        scalar = indices.width(self.code, self.parts, is_vector=True)
        return self._step(
            self._base, indices.with_offsets(self.code, self.parts.varying, self.offsets, scalar)
        )

    @property
    def element_alignment(self) -> int:
        return min(self.memory.alignment, self.dtype.itemsize)


def load(place: Place, mask: Value | None, *, ordered: bool = False, volatile: bool = False) -> Value:
    """Reads the active lanes for which `mask` holds, giving zero where it does not."""
    value = _Reader(place, ordered or not place.memory.is_constant, volatile).read(mask)
    return place.code.binary("icmp ne", value, integer("i8", 0), "i1") if place.dtype is PRED else value


class _Reader:
    def __init__(self, place: Place, ordered: bool, volatile: bool) -> None:
        self.code, self.place, self.ordered, self.volatile = place.code, place, ordered, volatile

    def read(self, mask: Value | None) -> Value:
        code, place = self.code, self.place
        if mask is not None and mask.lanes == 1:
            if mask.known:
                return self.read(None) if mask.known[0] else self._zero()
            return code.value_if(mask, lambda: self.read(None))
        if place.is_uniform and mask is None:
            return self._plain(place.offsets[0], 1)
        if place.is_uniform and mask is not None:
            return code.select(mask, self.read(code.any(code.both(code.mask, mask))), self._zero())
        active = code.mask if mask is None else code.both(code.mask, mask)
        if place.parts.varying:
            return self._gather(active)
        if active is not None and not active.known:
            return self._masked(active)
        wanted = [True] * code.lanes if active is None else code.splat(active, code.lanes).known or ()
        offsets = [offset for offset, on in zip(place.offsets, wanted) if on]
        if not offsets:
            return self._zero()
        value = self._known([offset if on else offsets[0] for offset, on in zip(place.offsets, wanted)])
        return value if mask is None else code.select(mask, value, self._zero())

    def _zero(self) -> Value:
        return Value("0.0" if self.place.dtype.is_float else "0", self.place.scalar)

    def _emit(self, text: str, lanes: int, depth: int) -> Value:
        if self.ordered:
            return self.code.here(text, self.place.scalar, lanes)
        return self.code.pure(text, self.place.scalar, lanes, depth, may_trap=True)

    def _plain(self, offset: int, lanes: int) -> Value:
        place = self.place
        pointer, kind = place.pointer(offset), vector_type(place.scalar, lanes)
        text = f"load {'volatile ' * self.volatile}{kind}, {pointer}, align {place.alignment(offset)}"
        # This asks for a GPU's non-coherent cache. A CPU kernel may be inlined beside one that writes here.
        if self.code.is_gpu and not self.ordered:
            text += ", !invariant.load !{}"
        return self._emit(text, lanes, pointer.depth)

    def _known(self, offsets: list[int]) -> Value:
        """Reads these elements, and nothing beyond the first and the last of them."""
        code, lanes, low = self.code, len(offsets), min(offsets)
        span = max(offsets) - low + 1
        if span == 1:
            return self._plain(low, 1)
        if span <= lanes:
            return code.shuffle([self._plain(low, span)], [offset - low for offset in offsets])
        if span > _WIDEST_SPAN * lanes or code.is_gpu:
            return self._scattered(offsets)
        starts = [min(start, span - lanes) for start in range(0, span, lanes)]
        picks = [(at := offset - low) // lanes * lanes + at - starts[at // lanes] for offset in offsets]
        return code.shuffle([self._plain(low + start, lanes) for start in starts], picks)

    def _scattered(self, offsets: list[int]) -> Value:
        """Elements that lie far apart: run by run if they form equal runs, or else one by one."""
        code, wanted = self.code, set(offsets)
        starts = sorted(offset for offset in wanted if offset - 1 not in wanted)
        length = len(wanted) // len(starts)
        covered = [start + step for start in starts for step in range(length)]
        if length == 1 or code.is_gpu or set(covered) != wanted:
            return code.assemble([self._plain(offset, 1) for offset in offsets])
        runs = [self._plain(start, length) for start in starts]
        return code.shuffle(runs, [covered.index(offset) for offset in offsets])

    def _masked(self, mask: Value) -> Value:
        code, place = self.code, self.place
        if code.is_gpu:
            loads = [functools.partial(self._plain, offset, 1) for offset in place.offsets]
            return code.assemble(
                [code.value_if(code.extract(mask, at), each) for at, each in enumerate(loads)]
            )
        spread = _spread(code, place.offsets, mask)
        if spread is None:
            return self._gather(mask)
        if not mask.known and code.is_x86 and place.dtype.itemsize >= 4 and not code.target.has("avx512f"):
            spread = _never_constant(code, spread, place.dtype.bits)
        low = min(place.offsets)
        pointer, nothing = place.pointer(low), zeros(place.scalar, spread.lanes)
        address = f"{pointer.type} align {place.element_alignment} {pointer.name}"
        text = f"call {nothing.type} @llvm.masked.load({address}, {spread}, {nothing})"
        wide = self._emit(text, spread.lanes, max(pointer.depth, spread.depth))
        # LLVM would merge a select on the same mask with the load, at the select's place, even past a store.
        wide = code.unary("freeze", wide)
        return code.shuffle([wide], [offset - low for offset in place.offsets])

    def _gather(self, mask: Value | None) -> Value:
        code, place = self.code, self.place
        pointers, nothing = place.pointers(), zeros(place.scalar, code.lanes)
        if mask is not None and not mask.known and not code.is_gpu and not _has_gathers(code, place.dtype):
            # LLVM would branch for each lane, and take minutes over a wide vector. Idle lanes read a zero instead.
            code.declarations.add("@zero = private constant i64 0")
            pointers, mask = code.select(mask, pointers, Value("@zero", "ptr")), None
        mask = code.splat(mask or integer("i1", 1), code.lanes)
        addresses = f"{pointers.type} align {place.element_alignment} {pointers.name}"
        text = f"call {nothing.type} @llvm.masked.gather({addresses}, {mask}, {nothing})"
        return self._emit(text, code.lanes, max(pointers.depth, mask.depth))


def _has_gathers(code: Code, dtype: DType) -> bool:
    return code.target.has("avx512f") and dtype.itemsize >= 4


def _never_constant(code: Code, mask: Value, bits: int) -> Value:
    """LLVM keeps only the signs of an AVX load's mask. If it then proves constant, any lane but 0 passes for true."""
    whole, real = f"i{bits}", "float" if bits == 32 else "double"
    hidden = code.fence(code.convert("bitcast", code.convert("sext", mask, whole), real))
    return code.binary("icmp slt", code.convert("bitcast", hidden, whole), integer(whole, 0), "i1")


def _spread(code: Code, offsets: Sequence[int], mask: Value) -> Value | None:
    """The mask for one access that covers all the offsets, if they are distinct and close together."""
    lanes, low = len(offsets), min(offsets)
    vectors = (max(offsets) - low) // lanes + 1
    if vectors > _WIDEST_SPAN or len(set(offsets)) < lanes:
        return None
    owner = {offset - low: lane for lane, offset in enumerate(offsets)}
    return code.shuffle([mask, zeros("i1", lanes)], [owner.get(at, lanes) for at in range(vectors * lanes)])


def store(place: Place, values: Sequence[Value], *, streaming: bool = False) -> None:
    """Writes the active lanes. With several values, each goes one element after the one before."""
    code = place.code
    if place.dtype is PRED:
        values = [code.convert("zext", value, "i8") for value in values]
    if place.is_uniform:
        if values[0].lanes > 1:
            raise ValueError("a store at a uniform index needs a uniform value")
        _write(place, place.offsets[0], values[0])
        return
    lanes, mask = code.lanes, code.mask
    values = [code.splat(value, lanes) for value in values]
    if place.parts.varying:
        _scatter(place, values[0])
        return
    # Where each element comes from, among the values laid end to end. Later lanes win.
    wanted = mask.known if mask is not None and mask.known else [True] * lanes
    source = {
        offset + number: number * lanes + lane
        for number in range(len(values))
        for lane, offset in enumerate(place.offsets)
        if wanted[lane]
    }
    low = min(source)
    span = range(low, max(source) + 1)
    is_dense = len(source) == len(span) > 1
    if mask is not None and not mask.known:
        if not is_dense or len(source) < lanes * len(values):
            _scatter(place, values[0])
            return
        value = code.shuffle(values, [source[at] for at in span])
        spread = code.shuffle([mask], [source[at] % lanes for at in span])
        pointer = place.pointer(low)
        address = f"{pointer.type} align {place.element_alignment} {pointer.name}"
        code.do(f"call void @llvm.masked.store({value}, {address}, {spread})")
    elif is_dense:
        value = code.shuffle(values, [source[at] for at in span])
        (_stream if streaming and code.is_x86 else _write)(place, low, value)
    else:
        for at, pick in source.items():
            _write(place, at, code.extract(values[pick // lanes], pick % lanes))


def _write(place: Place, offset: int, value: Value) -> None:
    place.code.do(f"store {value}, {place.pointer(offset)}, align {place.alignment(offset)}")


def _stream(place: Place, offset: int, value: Value) -> None:
    """Stores past the cache, which x86 can do only for whole, aligned registers."""
    code, size = place.code, place.code.target.vector_bytes
    if value.lanes * place.dtype.itemsize % size:
        _write(place, offset, value)
        return
    pointer = place.pointer(offset)
    excess = code.binary("and", code.convert("ptrtoint", pointer, "i64"), integer("i64", size - 1))
    code.branch(
        code.binary("icmp eq", excess, integer("i64", 0), "i1"),
        [f"  store {value}, {pointer}, align {size}, !nontemporal !{{i32 1}}"],
        [f"  store {value}, {pointer}, align {place.alignment(offset)}"],
    )


def _scatter(place: Place, value: Value) -> None:
    code, pointers = place.code, place.pointers()
    mask = code.splat(code.mask or integer("i1", 1), code.lanes)
    addresses = f"{pointers.type} align {place.element_alignment} {pointers.name}"
    code.do(f"call void @llvm.masked.scatter({value}, {addresses}, {mask})")


def atomic(place: Place, operation: str, operands: Sequence[Value]) -> Value:
    """Updates memory once for each active lane, in order, and gives the old values."""
    code = place.code
    if (operation, place.scalar) in _VECTOR_ATOMICS and _fits_vector_atomic(place):
        return _add_vector(place, operands[0], *_VECTOR_ATOMICS[operation, place.scalar])
    pointers = place.pointer(place.offsets[0]) if place.is_uniform else place.pointers()
    if place.dtype is PRED:
        operands = [code.convert("zext", operand, "i8") for operand in operands]
    old = []
    for lane in range(code.lanes):

        def update(lane: int = lane) -> Value:
            scalars = [code.extract(operand, lane) for operand in operands]
            return _update(code, code.extract(pointers, lane), place.dtype, operation, scalars)

        old.append(update() if code.mask is None else code.value_if(code.extract(code.mask, lane), update))
    return code.convert("trunc", code.assemble(old), SCALARS[place.dtype])


def _fits_vector_atomic(place: Place) -> bool:
    code, first = place.code, place.offsets[0]
    is_whole = code.mask is None and not place.parts.varying and code.lanes in (2, 4)
    return (
        code.target.has_vector_atomics
        and is_whole
        and place.memory.pointer.scalar == "ptr addrspace(1)"
        and place.offsets == tuple(range(first, first + code.lanes))
        and place.alignment(first) >= place.dtype.itemsize * code.lanes
    )


def _add_vector(place: Place, operand: Value, name: str, register: str) -> Value:
    """LLVM has no form of this instruction."""
    code, lanes = place.code, place.code.lanes
    old, new = (", ".join(f"${first + lane}" for lane in range(lanes)) for first in (0, lanes + 1))
    text = f"atom.relaxed.gpu.global.add.{name.format(lanes)} {{{old}}}, [${lanes}], {{{new}}};"
    constraints = ",".join([f"={register}"] * lanes + ["l"] + [register] * lanes + ["~{memory}"])
    arguments = [place.pointer(place.offsets[0]), *(code.extract(operand, lane) for lane in range(lanes))]
    kind = f"{{{', '.join([place.scalar] * lanes)}}}"
    call = f'call {kind} asm sideeffect "{text}", "{constraints}"({", ".join(map(str, arguments))})'
    found = code.here(call, kind)
    return code.assemble([code.here(f"extractvalue {found}, {lane}", place.scalar) for lane in range(lanes)])


def _update(code: Code, pointer: Value, dtype: DType, operation: str, operands: list[Value]) -> Value:
    scalar, bits = operands[0].scalar, f"i{dtype.bits}"
    order = 'syncscope("device") monotonic' if code.is_gpu else "acq_rel"
    if operation == "compare-exchange":
        expected, new = [code.convert("bitcast", operand, bits) for operand in operands]
        pair = code.here(f"cmpxchg {pointer}, {expected}, {new} {order} monotonic", f"{{{bits}, i1}}")
        return code.convert("bitcast", code.here(f"extractvalue {pair}, 0", bits), scalar)
    if operation in _NARROW_SUMS:
        addend = code.convert("bitcast", operands[0], _NARROW_SUMS[operation])
        return code.convert(
            "bitcast", code.here(f"atomicrmw fadd {pointer}, {addend} {order}", addend.scalar), scalar
        )
    if operation == "exchange":
        operation = "xchg"
    elif dtype.is_float:
        operation = "fadd" if operation == "add" else f"f{operation}imum"
    elif operation in ("min", "max") and not dtype.is_signed:
        operation = "u" + operation
    return code.here(f"atomicrmw {operation} {pointer}, {operands[0]} {order}", scalar)
