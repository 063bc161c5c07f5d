"""The parser of HLO text. It checks syntax and names, and leaves the rest to the verifier."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from hlox.formats.scanner import GAP, NAME, Scanner, strip_comments
from hlox.formats.values import READERS, READERS_BY_OPCODE
from hlox.hlo import Computation, HloError, Instruction, Module, Shape, Source, Span
from hlox.hlo.attributes import ANNOTATIONS, ELIDED, STRING, Raw
from hlox.hlo.backend_config import json_config, trip_count_in
from hlox.hlo.collector import collector_paused
from hlox.hlo.errors import suggestion
from hlox.hlo.ir import CALLEE_KEYS, CALLEE_LIST_KEYS
from hlox.hlo.limits import MAX_DEVICES, MAX_INFERRED_PARTS, MAX_NESTING
from hlox.hlo.literals import parse_array
from hlox.hlo.shapes import TOKEN_SHAPE
from hlox.ops import OPS
from hlox.ops.verifier import infer_shape

SEVERAL_MODULES = "a second module starts here, and hlox reads one at a time; give each a file of its own"

_HEADER = re.compile(rf"{GAP}(HloModule)(?![\w.\-])")
_MODULE_NAME = re.compile(rf"{GAP}%?([^\s,:{{}}/][^\s,{{}}/]*+)")
_TABLES = re.compile(
    rf"{GAP}((?:\s*+(?:FileNames|FunctionNames|FileLocations|StackFrames)(?![\w.\-]|\s*+[={{(])"
    rf"(?:\s++[0-9]++\s++(?:{STRING}|\{{[^{{}}]*+\}}))*+)++)"
)
_ENTRY = re.compile(rf"{GAP}ENTRY(?![\w.\-])")
_DEFINITION = re.compile(rf"{GAP}(ROOT(?![\w.\-]){GAP})?%?({NAME}){GAP}={GAP}")
_INLINE_COMPUTATION = re.compile(rf"\{{{_DEFINITION.pattern}")
_OPCODE = re.compile(rf"{GAP}(?!b\()({NAME}){GAP}\(")
_PLAIN_OPERANDS = re.compile(rf"%?{NAME}(?:, %?{NAME})*+\)")
_TUPLE_INDEX = re.compile(r"#([0-9]{1,9})")
_PARAMETER_NUMBER = re.compile(rf"{GAP}([0-9]{{1,9}}){GAP}\)")
_KEY = re.compile(rf"{GAP},{GAP}({NAME}){GAP}={GAP}")
_BARE = rf'(?:[^\s,()\[\]{{}}"/]++|{STRING})*+'
_FLAT_VALUE = re.compile(rf'(?:\{{(?:[^()\[\]{{}}"/]++|{STRING})*+\}})?{_BARE}')
_MESH_TAIL = re.compile(r"(?:\s*+,?\s*+device_ids\s*+=[^{}]*+)?\s*+\{[^{}]*+\}")
_SCALAR = re.compile(r"[^\s,(){}/]*+(?:\(0x\w++\))?")
# A literal may follow its shape, and only the space before it tells `{0}` from a layout.
_LITERAL_SHAPE = re.compile(rf"{GAP}\w++\[[^\]]*+\](?:\{{[^{{}}]*+\}})?\s++")
_ARROW = re.compile(rf"{GAP}->")

_NEED_SHAPE = frozenset({"bitcast", "bitcast-convert", "broadcast", "convert", "custom-call", "reshape"})
"""Ops for which the operand's shape would pass as the result's, though it is hardly what was meant."""
_WRAPPER_KEYS = ANNOTATIONS | {"async_execution_thread", "backend_config", "output_to_operand_aliasing"}
"""The attributes of a shorthand such as `dot-start` that are not the wrapped op's."""


def parse_module(source: Source, start: int, end: int) -> Module:
    """The module in `source.text[start:end]`."""
    with collector_paused():
        return _Parser(source, start, end).module()


class _Parser(Scanner):
    def __init__(self, source: Source, start: int, end: int) -> None:
        super().__init__(source, start, end)
        self.computations: dict[str, Computation] = {}
        self.scope = Computation("")
        self._loose: Computation | None = None
        self._implied_parameters = itertools.count()
        self._unnamed: Counter[str] = Counter()
        self._values: dict[tuple[Callable[[str], Any] | None, str], Any] = {}

    # Modules and computations

    def module(self) -> Module:
        name, attrs = None, {}
        if header := self.match(_HEADER):
            found = self.match(_MODULE_NAME)
            if found is None:
                raise self.expected("the module's name")
            name, attrs = found[1].removesuffix(":"), self.attributes("HloModule")
        tables = self.match(_TABLES)
        entry = self.entry()
        module = Module(name or f"module_{entry.name}", entry)
        module.declared = list(self.computations.values())
        module.replicas, module.partitions = attrs.pop("replica_count", 1), attrs.pop("num_partitions", 1)
        if header and not 0 < module.replicas <= module.replicas * module.partitions <= MAX_DEVICES:
            raise HloError(self.span(*header.span(1)), f"a module runs on 1 to {MAX_DEVICES} devices")
        module.attrs = attrs
        module.tables = tables[1] if tables else ""
        return module

    def entry(self) -> Computation:
        """Reads every computation. The entry is the one that says so, or else the last."""
        entry = last = None
        while self.peek() or last is None:
            start = self.position
            is_entry = self.match(_ENTRY) or self.sees(_DEFINITION)
            if self.match(_HEADER) or (is_entry and entry):
                raise HloError(self.span(start), SEVERAL_MODULES)
            last = self.loose_instructions() if self.sees(_DEFINITION) else self.computation()
            entry = last if is_entry else entry
        return entry or last

    def loose_instructions(self) -> Computation:
        """Instructions with no braces around them."""
        self._loose = Computation("main", self.span(self.position))
        self.body(self._loose, closer="")
        return self._loose

    def computation(self) -> Computation:
        if self.peek() == "{":
            name, span = "main", self.span(self.position)
        else:
            name, span = self.name("a computation")
        if name in self.computations:
            raise _defined_twice("computation", name, span, self.computations[name].span)
        computation = Computation(name, span)
        result = self.signature() if self.accept("(") else None
        self.expect("{", f"'{{' to open the computation {name}")
        self.body(computation, closer="}")
        root = computation.root
        if result is not None and not _compatible(result, root.shape):
            raise HloError(span, f"{name} is declared to return {result}, but its root is {root.shape}")
        computation.attrs = self.attributes("")
        self.computations[name] = computation
        return computation

    def signature(self) -> Shape:
        """Reads `name: shape, ...) -> shape` and returns the last. Like XLA, it trusts the parameters."""
        for _ in self.items(")"):
            self.name("a parameter's name")
            self.expect(":")
            self.shape()
        if not self.match(_ARROW):
            raise self.expected("'->' and the result's shape")
        return self.shape()

    def body(self, computation: Computation, closer: str) -> None:
        outer, self.scope = self.scope, computation
        root = last = None
        while found := self.match(_DEFINITION):
            name = found[2]
            if earlier := computation.get(name):
                raise _defined_twice("instruction", name, self.span(*found.span(2)), earlier.span)
            last = self.instruction(name)
            if found[1]:
                if root is not None:
                    raise HloError(self.span(*found.span(1)), f"{root.name} is the ROOT already")
                root = last
        if last is None:
            raise self.expected("an instruction such as 'x = f32[2] parameter(0)'")
        self.expect(closer, "an instruction or '}'" if closer else "an instruction")
        computation.root = root or last
        self.scope = outer
        _name_elements(computation)

    # Instructions

    def instruction(self, name: str | None, shape: Shape | None = None) -> Instruction:
        """Reads from after the `=`, and adds the instruction to the scope.

        One without a name stands in a list of operands, where it cannot have attributes.
        """
        if shape is None and not self.sees(_OPCODE):
            shape = self.shape()
        found = self.match(_OPCODE)
        if found is None:
            raise self.expected("an opcode and its operands, such as add(x, y)")
        opcode, span = found[1], self.span(*found.span(1))
        wrapped = None if opcode in OPS else self.wrapped_opcode(opcode, span)

        operands: list[Instruction] = []
        attrs: dict[str, Any] = {}
        if opcode not in ("parameter", "constant"):
            operands = self.operands()
        elif shape is None:
            raise HloError(span, f"a {opcode} needs its shape, as in f32[2] {opcode}(...)")
        elif opcode == "constant":
            attrs["literal"] = self.literal(shape)
            self.expect(")")
        elif number := self.match(_PARAMETER_NUMBER):
            attrs["number"] = int(number[1])
        else:
            raise self.expected("the parameter's number")
        if name is None:
            name = f"{opcode}.anon.{self._unnamed[opcode]}".removesuffix(".0")
            self._unnamed[opcode] += 1
        else:
            self.attributes(wrapped or opcode, attrs)

        instruction = Instruction(
            opcode, shape or _guess_shape(operands), operands, attrs, name=name, span=span
        )
        instruction.after = attrs.pop("control-predecessors", ())
        if wrapped:
            _expand_shorthand(instruction, wrapped)
        elif opcode == "while":
            count = trip_count_in(json_config(attrs.get("backend_config")))
            if count is not None:
                attrs["known_trip_count"] = count
        if shape is None or opcode == "recv-done":  # XLA ignores the shape that a recv-done declares.
            instruction.shape = self.inferred_shape(instruction)
        return self.scope.add(instruction)

    @staticmethod
    def inferred_shape(instruction: Instruction) -> Shape:
        opcode = instruction.opcode
        if opcode in _NEED_SHAPE:
            raise HloError(instruction.span, f"{opcode} needs its shape, as in x = f32[2] {opcode}(...)")
        shape = infer_shape(instruction)
        level, parts = [shape], 0
        for _ in range(MAX_NESTING + 1):
            if (parts := parts + sum(len(each.elements) for each in level)) > MAX_INFERRED_PARTS:
                problem = f"has more than {MAX_INFERRED_PARTS} parts, so its shape must be written out"
                raise HloError(instruction.span, f"this tuple {problem}")
            if not (level := [element for each in level for element in each.elements]):
                return shape
        raise HloError(instruction.span, f"this nests deeper than the limit of {MAX_NESTING}")

    @staticmethod
    def wrapped_opcode(opcode: str, span: Span) -> str:
        """`dot` for `dot-start`, `dot-update` and `dot-done`. Any other opcode is unknown."""
        wrapped, _, step = opcode.rpartition("-")
        if wrapped in OPS and step in ("start", "update", "done"):
            return wrapped
        raise HloError(span, f"unknown opcode {opcode[:40]}{suggestion(opcode, OPS)}")

    def operands(self) -> list[Instruction]:
        """Reads from after the `(`."""
        if plain := _PLAIN_OPERANDS.match(self.text, self.position):
            found = list(map(self.scope.get, plain[0][:-1].replace("%", "").split(", ")))
            if None not in found:
                self.position = plain.end()
                return found  # type: ignore[return-value]
        return [self.operand() for _ in self.items(")")]

    def operand(self) -> Instruction:
        """A name or an instruction written in place, either with its shape or without."""
        shape = self.shape() if self.sees_shape() else None
        if self.sees(_OPCODE):
            with self.nested():
                return self.instruction(None, shape)
        name, span = self.name("an operand")
        undefined = self.scope.get(name) is None and not self.sees(_TUPLE_INDEX)
        if undefined and shape is not None and self.scope is self._loose:
            # A line copied out of a dump: what it reads becomes its parameters.
            attrs = {"number": next(self._implied_parameters)}
            return self.scope.add(Instruction("parameter", shape, (), attrs, name=name, span=span))
        operand = self.reference(name, span)
        if shape is not None and not _compatible(shape, operand.shape):
            raise HloError(span, f"{name} is written as {shape} here, but it is {operand.shape}")
        return operand

    def reference(self, name: str, span: Span) -> Instruction:
        """The instruction of the name just read, or with `#1` after the name, that element of its tuple."""
        instruction = self.scope.get(name)
        if instruction is None:
            hint = suggestion(name, (other.name for other in self.scope.instructions[-1000:]))
            raise HloError(span, f"no instruction above this one in {self.scope.name} is named {name}{hint}")
        while found := self.match(_TUPLE_INDEX):
            index, elements, span = int(found[1]), instruction.shape.elements, self.span(span.start)
            if index >= len(elements):
                raise HloError(span, f"{name} is {instruction.shape}, which has no element {index}")
            name = f"{name}#{index}"
            instruction = self.scope.get(name) or self.scope.add(
                Instruction(
                    "get-tuple-element",
                    elements[index],
                    [instruction],
                    {"index": index},
                    name=name,
                    span=span,
                )
            )
        return instruction

    def literal(self, shape: Shape) -> Any:
        self.match(_LITERAL_SHAPE)
        first = self.peek()
        if shape.is_tuple and self.accept("("):
            return self.tuple_literal(shape)
        start = self.position
        if first in ("(", "{"):
            self.skip_brackets()
        else:
            self.match(_SCALAR)
        text = strip_comments(self.text[start : self.position])
        if "..." in text:
            is_empty = shape.is_array and min(shape.dims, default=1) == 0
            return np.broadcast_to(np.zeros((), shape.dtype.numpy), shape.dims) if is_empty else ELIDED
        if not shape.is_array:
            if shape.is_tuple or text not in ("", "token"):
                raise HloError(self.span(start), f"this is not a value of the shape {shape}")
            return None
        try:
            return parse_array(text, shape)
        except ValueError as error:
            raise HloError(self.span(start), str(error)) from None

    def tuple_literal(self, shape: Shape) -> Any:
        values = []
        for index, element in enumerate(shape.elements):
            if index:
                self.expect(",", f"',' and element {index} of {shape}")
            values.append(self.literal(element))
        self.expect(")", f"')' after the last element of {shape}")
        return ELIDED if any(value is ELIDED for value in values) else tuple(values)

    # Attributes

    def attributes(self, opcode: str, attrs: dict[str, Any] | None = None) -> dict[str, Any]:
        attrs = {} if attrs is None else attrs
        while found := self.match(_KEY):
            key = found[1]
            if key in attrs:
                raise HloError(self.span(*found.span(1)), f"{key} is given twice")
            attrs[key] = self.value(opcode, key)
        return attrs

    def value(self, opcode: str, key: str) -> Any:
        if key in CALLEE_KEYS:
            return self.callee()
        if key in CALLEE_LIST_KEYS:
            return self.list_of(self.callee)
        if key == "control-predecessors":
            return self.list_of(lambda: self.reference(*self.name("an instruction's name")))
        if key == "operand_layout_constraints":
            return self.list_of(self.shape)
        if key == "outfeed_shape":
            return self.shape()

        start = self.position
        self.skip_value(key)
        text = self.text[start : self.position]
        if not text:
            raise self.expected(f"a value for {key}")
        read = READERS_BY_OPCODE.get((opcode, key), READERS.get(key))
        value = self._values.get((read, text))
        if value is None:
            try:
                value = read(text if text[0] == '"' else strip_comments(text)) if read else Raw(text)
            except ValueError as error:
                raise HloError(self.span(start), f"bad {key}: {error}") from None
            self._values[read, text] = value
        return value

    def skip_value(self, key: str) -> None:
        """A value runs to the first space or comma outside brackets and strings, with two exceptions."""
        if key == "literal":
            self.match(_LITERAL_SHAPE)
        start = self.position
        self.match(_FLAT_VALUE)
        while self.text.startswith(("(", "[", "{"), self.position):
            self.skip_brackets()
            self.match(_FLAT_VALUE)
        if self.text.startswith('"', self.position):
            raise HloError(self.span(self.position), "this string is never closed")
        if key == "replica_groups" and self.text.startswith(("mesh", "maximal_mesh"), start):
            self.match(_MESH_TAIL)

    def list_of(self, item: Callable[[], Any]) -> tuple[Any, ...]:
        self.expect("{", "a list in braces")
        return tuple([item() for _ in self.items("}")])

    def callee(self) -> Computation:
        if self.peek() == "{" and self.sees(_INLINE_COMPUTATION):
            computation = Computation("inline", self.span(self.position))
            self.expect("{")
            with self.nested():
                self.body(computation, closer="}")
            return computation
        name, span = self.name("a computation's name")
        if name not in self.computations:
            hint = suggestion(name, list(self.computations)[-1000:])
            raise HloError(span, f"no computation above this one is named {name}{hint}")
        return self.computations[name]


def _guess_shape(operands: list[Instruction]) -> Shape:
    """Stands in until a shape is inferred. Some rules read the element type from it, as a dot's does."""
    return operands[0].shape if operands else TOKEN_SHAPE


def _name_elements(computation: Computation) -> None:
    """Renames each `x#1` to `x_1`, now that the names which the text takes for itself are known."""
    order = computation.instructions
    if elements := [instruction for instruction in order if "#" in instruction.name]:
        taken = {instruction.name for instruction in order}
        for element in elements:
            stem = element.name.replace("#", "_")
            names = (f"{stem}.{n}" if n else stem for n in itertools.count())
            element.name = next(name for name in names if name not in taken)
            taken.add(element.name)
        computation.reorder(order)


def _defined_twice(kind: str, name: str, span: Span, earlier: Span | None) -> HloError:
    where = f" on line {earlier.line}" if earlier else ""
    return HloError(span, f"the {kind} {name} is already defined{where}")


def _compatible(written: Shape, actual: Shape) -> bool:
    """Equal but for which dimensions are dynamic."""
    if written is actual or written == actual:
        return True
    return (
        written.dtype is actual.dtype
        and written.rank == actual.rank
        and all(a == b or a < 0 or b < 0 for a, b in zip(written.dims, actual.dims))
        and len(written.elements) == len(actual.elements)
        and all(map(_compatible, written.elements, actual.elements))
    )


def _expand_shorthand(instruction: Instruction, wrapped: str) -> None:
    """Turns `dot-start` into an `async-start` that calls a dot, and `dot-done` into `async-done`."""
    written, shape = instruction.opcode, instruction.shape
    instruction.opcode = "async" + written.removeprefix(wrapped)
    instruction.attrs.pop("async_group_id", None)
    attrs = {key: instruction.attrs.pop(key) for key in list(instruction.attrs) if key not in _WRAPPER_KEYS}
    if instruction.opcode != "async-start":
        return  # Older versions of XLA repeat the wrapped op's attributes at every step.
    if len(shape.elements) < 2 or wrapped in ("parameter", "constant"):
        raise HloError(instruction.span, f"{written} needs a shape of the form ((operands), result, ...)")
    if "backend_config" in instruction.attrs:  # As in XLA it belongs to both: a custom call needs its own.
        attrs["backend_config"] = instruction.attrs["backend_config"]
    callee = Computation("async_wrapped", instruction.span)
    parameters = [
        callee.add(Instruction("parameter", operand.shape, (), {"number": number}, span=instruction.span))
        for number, operand in enumerate(instruction.operands)
    ]
    callee.root = callee.add(
        Instruction(wrapped, shape.elements[1], parameters, attrs, span=instruction.span)
    )
    instruction.attrs["calls"] = callee
