"""The text of one function's body, with value numbering and hoisting done as it is written.

Doing both here is nearly free, and leaves LLVM less to read and fewer passes to run.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hlox.hlo.dtypes import F32, F64, PRED, DType
from hlox.kernel.ir import REGISTER_TYPES
from hlox.kernel.target import Target

SCALARS = {dtype: f"i{dtype.bits}" for dtype in REGISTER_TYPES} | {PRED: "i1", F32: "float", F64: "double"}
"""LLVM's type for each of ours, in registers."""


def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


class Value:
    """An LLVM operand; `str` gives it with its type. It is varying if it has more than one lane.

    `depth` is that of the region which defines it. `known` holds the lanes of an integer constant.
    """

    __slots__ = ("depth", "known", "lanes", "name", "scalar", "type")

    def __init__(
        self, name: str, scalar: str, lanes: int = 1, depth: int = 0, known: tuple[int, ...] | None = None
    ) -> None:
        self.name, self.scalar, self.lanes, self.depth, self.known = name, scalar, lanes, depth, known
        self.type = scalar if lanes == 1 else f"<{lanes} x {scalar}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def integers(scalar: str, lanes: Sequence[int]) -> Value:
    """An integer constant, which is uniform if its lanes are all alike."""
    if len(set(lanes)) == 1:
        return integer(scalar, lanes[0])
    text = ", ".join([f"{scalar} {int(lane)}" for lane in lanes])
    return Value(f"<{text}>", scalar, len(lanes), 0, tuple(lanes))


def integer(scalar: str, value: int) -> Value:
    return Value(str(int(value)), scalar, 1, 0, (int(value),))


def constant(dtype: DType, value: float) -> Value:
    if dtype.is_float:
        return Value("0x" + struct.pack(">d", value).hex().upper(), SCALARS[dtype])
    return integer(SCALARS[dtype], int(value))


_FLOAT_ZEROS = {constant(F32, 0.0).name: 0, constant(F32, -0.0).name: -(2**31)}
"""The bits of each as an f32."""


def zeros(scalar: str, lanes: int) -> Value:
    return Value("zeroinitializer", scalar, lanes)


class Code:
    """A stack of regions, each the body of a loop or a branch, that are still being written.

    A region's text joins its parent's only when it is complete, so whatever is added to the parent
    in the meantime comes before it. That is how values leave loops. None leaves a branch.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.is_gpu = target.is_gpu
        self.is_x86 = target.triple.startswith("x86")
        self.depth = 0
        self.lines: list[str] = []
        self.lanes = 1
        """The width of the vector loop being written."""
        self.mask: Value | None = None
        """The lanes that are active, of which there is at least one. None means all."""
        self.declarations: set[str] = set()
        """Of the globals that it names, such as the C library's functions."""
        self._regions = [self.lines]
        self._numbered: dict[str, Value] = {}
        self._numbered_in: list[list[str]] = [[]]
        self._branch_depth = 0
        self._certain_depth = 0
        self._count = 0
        self._untruncated: dict[str, Value] = {}

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def start_block(self) -> str:
        """Falls through into a new basic block, so that a phi can name it."""
        label = self.label()
        self.lines.append(f"  br label %{label}\n{label}:")
        return label

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def here(self, instruction: str, scalar: str, lanes: int = 1) -> Value:
        """An instruction that must run at this point."""
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return Value(name, scalar, lanes, self.depth)

    def allocate(self, what: str) -> Value:
        name = self.fresh()
        self._regions[0].insert(0, f"  {name} = alloca {what}")
        return Value(name, "ptr")

    def pure(self, instruction: str, scalar: str, lanes: int, depth: int, *, may_trap: bool = False) -> Value:
        """An instruction whose deepest operand has `depth`, placed as far out as it can go.

        One that `may_trap` stays within any loop that might not run at all.
        """
        value = self._numbered.get(instruction)
        if value is None:
            floor = self._certain_depth if may_trap else self._branch_depth
            if depth < floor:
                depth = floor
            self._count += 1
            name = f"%v{self._count}"
            self._regions[depth].append(f"  {name} = {instruction}")
            self._numbered_in[depth].append(instruction)
            value = self._numbered[instruction] = Value(name, scalar, lanes, depth)
        return value

    @contextmanager
    def region(self, *, is_loop: bool = False, always_runs: bool = False) -> Iterator[list[str]]:
        """Collects lines, which the caller then adds to the enclosing region."""
        saved = self._branch_depth, self._certain_depth
        self.depth += 1
        self.lines = []
        self._regions.append(self.lines)
        self._numbered_in.append([])
        if not is_loop:
            self._branch_depth = self.depth
        if not always_runs:
            self._certain_depth = self.depth
        yield self.lines
        for instruction in self._numbered_in.pop():
            del self._numbered[instruction]
        self._regions.pop()
        self.lines = self._regions[-1]
        self.depth -= 1
        self._branch_depth, self._certain_depth = saved

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        """Runs what is written inside where a uniform condition holds."""
        with self.region() as body:
            yield
        self.branch(condition, body, [])

    def branch(self, condition: Value, then: list[str], otherwise: list[str]) -> None:
        first, end = self.label(), self.label()
        second = self.label() if otherwise else end
        self.lines += [f"  br {condition}, label %{first}, label %{second}\n{first}:", *then]
        if otherwise:
            self.lines += [f"  br label %{end}\n{second}:", *otherwise]
        self.lines.append(f"  br label %{end}\n{end}:")

    def value_if(self, condition: Value, compute: Callable[[], Value]) -> Value:
        """What `compute` gives where a uniform condition holds, and zero without running it elsewhere."""
        before = self.start_block()
        with self.only_if(condition):
            value = compute()
            inside = self.start_block()
        choices = f"[{value.name}, %{inside}], [zeroinitializer, %{before}]"
        return self.here(f"phi {value.type} {choices}", value.scalar, value.lanes)

    # Pure instructions. Uniform operands are broadcast to match varying ones.

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes >= lanes:
            return value
        if value.name[0] != "%":
            return Value(f"splat ({value})", value.scalar, lanes, 0, value.known and value.known * lanes)
        kind = vector_type(value.scalar, lanes)
        first = self.pure(f"insertelement {kind} poison, {value}, i32 0", value.scalar, lanes, value.depth)
        spread = f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(spread, value.scalar, lanes, first.depth)

    def binary(self, op: str, a: Value, b: Value, scalar: str = "", *, may_trap: bool = False) -> Value:
        if a.lanes != b.lanes:
            a, b = self.splat(a, b.lanes), self.splat(b, a.lanes)
        depth = a.depth if a.depth > b.depth else b.depth
        text = f"{op} {a.type} {a.name}, {b.name}"
        return self.pure(text, scalar or a.scalar, a.lanes, depth, may_trap=may_trap)

    def convert(self, op: str, value: Value, scalar: str) -> Value:
        if value.scalar == scalar:
            return value
        return self.pure(
            f"{op} {value} to {vector_type(scalar, value.lanes)}", scalar, value.lanes, value.depth
        )

    def resize(self, value: Value, scalar: str, *, signed: bool = True) -> Value:
        """An integer at another width."""
        if value.scalar == scalar:
            return value
        wide = self._untruncated.get(value.name)
        if wide is not None and signed and wide.scalar == scalar:
            return wide
        narrower = int(scalar[1:]) < int(value.scalar[1:])
        return self.convert("trunc" if narrower else "sext" if signed else "zext", value, scalar)

    def fit(self, value: Value, scalar: str) -> Value:
        """A signed integer at another width that is known to hold it, so that widening it again is free."""
        resized = self.resize(value, scalar)
        if value.scalar == "i64" and resized is not value:
            self._untruncated[resized.name] = value
        return resized

    def unary(self, op: str, value: Value) -> Value:
        return self.pure(f"{op} {value}", value.scalar, value.lanes, value.depth)

    def intrinsic(self, name: str, *values: Value, flags: str = "") -> Value:
        """An intrinsic that works lane by lane. LLVM's parser declares it and works out its suffix."""
        lanes = max([value.lanes for value in values])
        spread = [self.splat(value, lanes) for value in values]
        text = f"call {spread[0].type} @llvm.{name}({', '.join(map(str, spread))}{flags})"
        return self.pure(text, values[0].scalar, lanes, max([value.depth for value in spread]))

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        if condition.known and condition.lanes == 1:
            return a if condition.known[0] else b
        lanes = max(condition.lanes, a.lanes, b.lanes)
        a, b = self.splat(a, lanes), self.splat(b, lanes)
        return self.pure(
            f"select {condition}, {a}, {b}", a.scalar, lanes, max(condition.depth, a.depth, b.depth)
        )

    def order(self, predicate: str, a: Value, b: Value) -> Value:
        """Whether one float is below or above another, by one of `fcmp`'s predicates.

        LLVM turns `x < 0 ? x : 0` into the processor's minimum, which only on x86 gives 0 for -0. It finds
        that select in any type and through casts, so it is the comparison that hides its zero.
        """
        return self.binary(f"fcmp {predicate}", self._hiding_zero(a), self._hiding_zero(b), "i1")

    def _hiding_zero(self, value: Value) -> Value:
        """The same float, but off x86 LLVM cannot see that it is a constant zero."""
        if self.is_x86 or value.name not in _FLOAT_ZEROS:
            return value
        bits = self.opaque(integer("i32", _FLOAT_ZEROS[value.name]))
        return self.convert("fpext", self.convert("bitcast", bits, "float"), value.scalar)

    def opaque(self, value: Value) -> Value:
        """The same 32-bit integers, about which LLVM knows nothing. It costs no instruction."""
        copy = 'call i32 asm "", "=r,0"({}) memory(none) nounwind'
        lanes = [self.extract(value, lane) for lane in range(value.lanes)]
        return self.assemble([self.pure(copy.format(lane), "i32", 1, lane.depth) for lane in lanes])

    def fence(self, value: Value) -> Value:
        """The same floats, which LLVM does not combine with how they were made. It costs no instruction."""
        return self.intrinsic("arithmetic.fence", value)

    def extract(self, value: Value, lane: int) -> Value:
        if value.lanes == 1:
            return value
        if value.known:
            return integer(value.scalar, value.known[lane])
        return self.pure(f"extractelement {value}, i32 {lane}", value.scalar, 1, value.depth)

    def assemble(self, parts: Sequence[Value]) -> Value:
        """A vector of these scalars."""
        if len(parts) == 1:
            return parts[0]
        whole = Value("poison", parts[0].scalar, len(parts))
        for lane, part in enumerate(parts):
            text = f"insertelement {whole}, {part}, i32 {lane}"
            whole = self.pure(text, whole.scalar, whole.lanes, max(whole.depth, part.depth))
        return whole

    def shuffle(self, sources: Sequence[Value], lanes: Sequence[int]) -> Value:
        """Picks lanes from vectors of one width, laid end to end. The result has two lanes or more."""
        width = sources[0].lanes
        is_wide = sources[0].scalar == "i8" and max(width, len(lanes)) > 32 and self.target.has("avx512bw")
        if is_wide and list(lanes) != list(range(width)):
            # LLVM may never finish with a shuffle of 64 bytes that come from arithmetic, and it moves
            # arithmetic from after a shuffle to before it.
            return self._fence_bytes(self._shuffle([self._fence_bytes(each) for each in sources], lanes))
        return self._shuffle(sources, lanes)

    def _fence_bytes(self, value: Value) -> Value:
        padded = self._shuffle([value], [*range(value.lanes), *[value.lanes] * (-value.lanes % 16)])
        count = padded.lanes // 4
        floats = self.pure(f"bitcast {padded} to <{count} x float>", "float", count, padded.depth)
        back = self.pure(f"bitcast {self.fence(floats)} to {padded.type}", "i8", padded.lanes, floats.depth)
        return self._shuffle([back], range(value.lanes))

    def _shuffle(self, sources: Sequence[Value], lanes: Sequence[int]) -> Value:
        width = sources[0].lanes
        while len(sources) > 2:
            padded = [*sources, sources[-1]] if len(sources) % 2 else sources
            sources = [
                self._shuffle(padded[at : at + 2], range(2 * width)) for at in range(0, len(padded), 2)
            ]
            width *= 2
        a, b = sources[0], sources[-1]
        if list(lanes) == list(range(width)):
            return a
        picks = ", ".join([f"i32 {lane}" for lane in lanes])
        text = f"shufflevector {a}, {b}, <{len(lanes)} x i32> <{picks}>"
        return self.pure(text, a.scalar, len(lanes), max(a.depth, b.depth))

    def any(self, mask: Value) -> Value:
        if mask.known:
            return integer("i1", any(mask.known))
        if mask.lanes == 1:
            return mask
        return self.pure(f"call i1 @llvm.vector.reduce.or({mask})", "i1", 1, mask.depth)

    def both(self, first: Value | None, second: Value) -> Value:
        """The lanes in both masks. `second` may be poison where `first` is false."""
        if first is None:
            return second
        if first.known and second.known:
            lanes = max(first.lanes, second.lanes)
            pairs = zip(first.known * (lanes // first.lanes), second.known * (lanes // second.lanes))
            return integers("i1", [a and b for a, b in pairs])
        return self.select(first, second, integer("i1", 0))
