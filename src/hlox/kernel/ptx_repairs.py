"""Keeps from NVIDIA's assembler the valid PTX that it is known to get wrong.

The repairs work on LLVM's output, because LLVM makes these instructions out of others by itself.
Each fault was seen in driver 580, on Hopper. "It" below is the assembler.
"""

from __future__ import annotations

import re
from collections import Counter

_REGISTER_BITS = {"rs": 16, "r": 32, "rd": 64}
_OPPOSITE = {"lt": "geu", "le": "gtu", "gt": "leu", "ge": "ltu"}
_ONES = {"3C00": 16, "3C003C00": 32, "3F800000": 32, "3FF0000000000000": 64}
"""The bits of 1.0 as an f16, a pair of them, an f32 and an f64."""


def repaired(ptx: str) -> str:
    """The same program in other instructions, and under a later version.

    It can drop a term from a pair of 16-bit sums (add.s16x2), which LLVM forms from PTX 8.0 on.
    So the target holds LLVM to 7.8, though our vector atomics need 8.1.
    """
    kernels = ptx.replace(".version 7.8", ".version 8.1", 1).split(".entry")
    for repair in _REPAIRS:
        kernels = [repair(kernel) for kernel in kernels]
    ptx = ".entry".join(kernels)
    constants = "".join(
        f"\n.const .b{bits} $bits_{digits} = 0x{digits};"
        for digits, bits in {"0": 64, **_ONES}.items()
        if f"[$bits_{digits}]" in ptx
    )
    return ptx.replace(".address_size 64", f".address_size 64{constants}", 1)


def _respell_integer_ops(kernel: str) -> str:
    def respelt(instruction: re.Match[str]) -> str:
        op, sign, bits, operands = instruction.groups()
        match op, sign + bits, operands.split(", "):
            case "abs", _, [result, x]:
                # It takes the result never to be negative, though that of the most negative number is.
                return (
                    f"{{ .reg .b{bits} sign; shr.s{bits} sign, {x}, {int(bits) - 1}; "
                    f"add.s{bits} {result}, {x}, sign; xor.b{bits} {result}, {result}, sign; }}"
                )
            case "neg", "s16" | "s32", [result, x]:
                # It folds a negation into users that cannot take one: a widening, or a sum with a right shift.
                return f"not.b{bits} {result}, {x}; add.s{bits} {result}, {result}, 1;"
            case "min" | "max", "s16" | "u16" | "s32", [result, x, y]:
                # It drops a negation from max(max(a, -b), c), and takes max(a, b) == b from the wrong 16 bits.
                return (
                    f"{{ .reg .pred first; setp.{'lt' if op == 'min' else 'gt'}.{sign}{bits} first, {x}, {y}; "
                    f"selp.b{bits} {result}, {x}, {y}, first; }}"
                )
        return instruction[0]

    return re.sub(r"(?<=\t)(abs|neg|min|max)\.([su])(16|32|64)\s+([^;]+);", respelt, kernel)


def _hide_truths(kernel: str) -> str:
    """It follows a 1 or 0 through conversions and comparisons as a truth, even where they read its bits anew.

    So a zero from memory is or-ed into any that is made as a float and read as an integer, or the other way round.
    Any float that was converted from an integer may be one.
    """
    is_float: dict[str, bool] = {}
    reread: set[str] = set()
    instruction = r"(?<=\t)(selp|cvt|setp)\.(\S+)\s+(%(rs|rd|r|p)\d+), ([^;]+);"
    for op, suffixes, result, _, text in re.findall(instruction, kernel):
        operands = text.split(", ")
        if op == "selp":
            if all(re.fullmatch(r"-1|(0[fdx])?0*[01]", choice) for choice in operands[:2]):
                is_float[result] = False
            elif all(re.fullmatch(r"0[fd](0+|[3B]F[8F]0+)", choice) for choice in operands[:2]):
                is_float[result] = True
            continue
        writes_float, reads_float = (bool(re.match(r"b?f\d", suffix)) for suffix in suffixes.split(".")[-2:])
        reread.update(operand for operand in operands if is_float.get(operand, reads_float) != reads_float)
        if op == "cvt" and (is_float.get(operands[0]) == reads_float or (writes_float and not reads_float)):
            is_float[result] = writes_float

    def hidden(writer: re.Match[str]) -> str:
        result, bits = writer[3], _REGISTER_BITS.get(writer[4])
        if result not in reread:
            return writer[0]
        zero = f".reg .b{bits} zero; ld.const.b{bits} zero, [$bits_0];"
        return f"{writer[0]} {{ {zero} or.b{bits} {result}, {result}, zero; }}"

    return re.sub(instruction, hidden, kernel)


def _copy_resized_operands(kernel: str) -> str:
    """It resizes what a narrow store takes, and the count of a 64-bit shift, by value if a float op wrote it.

    A copy of the bits has no such type, and costs nothing.
    """

    def on_copies(instruction: re.Match[str], wider_than: int) -> str:
        copies: list[str] = []

        def copied(register: re.Match[str]) -> str:
            bits, name = _REGISTER_BITS[register[1]], f"copy{len(copies)}"
            if bits <= wider_than:
                return register[0]
            copies.append(f".reg .b{bits} {name}; mov.b{bits} {name}, {register[0]};")
            return name

        operands = re.sub(r"%(rs|rd|r)\d+", copied, instruction["operands"])
        return f"{{ {' '.join(copies)} {instruction['start']}{operands}; }}" if copies else instruction[0]

    store = r"(?<=\t)(?P<start>st\.\S+\.[bu](?P<bits>8|16|32)\s+\[[^]]+\], )(?P<operands>[^;]+);"
    shift = r"(?<=\t)(?P<start>sh[lr]\.[bsu]64\s+[^,]+, [^,]+, )(?P<operands>%r\d+);"
    kernel = re.sub(store, lambda found: on_copies(found, int(found["bits"])), kernel)
    return re.sub(shift, lambda found: on_copies(found, 0), kernel)


def _hide_ones(kernel: str) -> str:
    """It turns max(min(x, 1), 0) into a saturation, which makes a NaN 0 and not 1. It does so with selects too.

    So a 1 that could be such a bound is read from constant memory.
    """
    bounding = r"(?<=\t)(?:min|setp\.[lg][te]u?)\.f(?:16|16x2|32|64)\s+[^,]+, ([^;]+);"
    bounds = {operand for operands in re.findall(bounding, kernel) for operand in operands.split(", ")}

    def loaded(move: re.Match[str]) -> str:
        bits, result, hexadecimal, decimal = move.groups()
        digits = hexadecimal or f"{int(decimal):X}"
        if result not in bounds or _ONES.get(digits) != int(bits):
            return move[0]
        return f"ld.const.b{bits} {result}, [$bits_{digits}];"

    def after_a_load(instruction: re.Match[str]) -> str:
        literal = re.search(r"0[fd](\w+)", instruction[1])
        if not literal or not (bits := _ONES.get(literal[1])):
            return instruction[0]
        load = f".reg .b{bits} one; ld.const.b{bits} one, [$bits_{literal[1]}];"
        return f"{{ {load}\t{instruction[0].replace(literal[0], 'one')} }}"

    kernel = re.sub(r"(?<=\t)mov\.b(16|32|64)\s+(%\w+), (?:0[xfd](\w+)|(\d+));", loaded, kernel)
    return re.sub(bounding, after_a_load, kernel)


def _keep_chosen_nans(kernel: str) -> str:
    """It turns `x > 2 ? 2 : x` into a minimum, which gives another NaN than x. It sees through copies and casts.

    So an ordering for which a NaN picks any variable is or-ed with a falsehood from memory, which the
    comparison's own instruction takes in.
    """
    writes = Counter(re.findall(r"\t[\w.]+\s+(%\w+),", kernel))
    constants = {name for name in re.findall(r"\tmov\.b\d+\s+(%\w+), [-\d]", kernel) if writes[name] == 1}
    picks_a_variable = {
        (test, outcome)
        for *choices, test in re.findall(r"\tselp\.\w+\s+%\w+, ([^,]+), ([^,]+), (%\w+);", kernel)
        for outcome, choice in zip((True, False), choices)
        if choice.startswith("%") and choice not in constants
    }

    def hidden(ordering: re.Match[str]) -> str:
        holds_for_nan, test = ordering.groups()
        if (test, bool(holds_for_nan)) not in picks_a_variable:
            return ordering[0]
        never = ".reg .b32 zero; .reg .pred never; ld.const.b32 zero, [$bits_0]; setp.ne.b32 never, zero, 0;"
        return f"{ordering[0]} {{ {never} or.pred {test}, {test}, never; }}"

    return re.sub(r"(?<=\t)setp\.[lg][te](u?)\.f32\s+(%\w+), [^;]+;", hidden, kernel)


def _set_signs_as_bits(kernel: str) -> str:
    """Its neg and abs replace a NaN, as PTX allows, yet LLVM makes them out of integer ops on a float's sign bit.

    Those that only arithmetic reads stay, since they cost no instruction.
    """
    arithmetic = r"(?:add|sub|mul|fma|div|rcp|r?sqrt|ex2|lg2|tanh|min|max|setp|cvt)\.\S*f(?:16|16x2|32|64)"
    sign_op = r"(?<=\t)(neg|abs)\.b?f(16|32|64)(x2)?\s+(%\w+), ([^;]+);"
    others = re.sub(rf"\t{arithmetic}\s[^;]+;|\t{sign_op}", "", kernel)
    read_as_bits = set(re.findall(r"%\w+", others))
    for *_, result, x in reversed(re.findall(sign_op, kernel)):
        if result in read_as_bits:
            read_as_bits.add(x)

    def respelt(instruction: re.Match[str]) -> str:
        op, width, is_pair, result, x = instruction.groups()
        if result not in read_as_bits:
            return instruction[0]
        bits, signs = (32, 0x80008000) if is_pair else (int(width), 1 << int(width) - 1)
        name, mask = ("xor", signs) if op == "neg" else ("and", (1 << bits) - 1 - signs)
        return f"{name}.b{bits} {result}, {x}, {mask:#x};"

    return re.sub(sign_op, respelt, kernel)


def _use_whole_extrema(kernel: str) -> str:
    """It garbles an f64 minimum or maximum of which only the low bits are used. A product with 1 uses them all."""
    load = ".reg .b64 one; ld.const.b64 one, [$bits_3FF0000000000000];"
    extremum = r"(?<=\t)(?:min|max)\.f64\s+(%\w+), [^;]+;"
    return re.sub(extremum, rf"\g<0> {{ {load} mul.rn.f64 \1, \1, one; }}", kernel)


def _negate_orderings(kernel: str) -> str:
    """It decides abs(x) >= 0 and the like from the operand's range, as if no NaN could be there.

    It leaves alone the opposite comparison, which holds for a NaN, and the negation costs nothing.
    """

    def negated(comparison: re.Match[str]) -> str:
        direction, result, operands = comparison.groups()
        return f"setp.{_OPPOSITE[direction]}.f32 {result}, {operands}; not.pred {result}, {result};"

    return re.sub(r"(?<=\t)setp\.([lg][te])\.f32\s+(%\w+), ([^;]+);", negated, kernel)


def _choose_negative_zeros_as_bits(kernel: str) -> str:
    """It computes a choice of the floats 1 or -0, or of -1 or -0, from the condition, and so gets +0."""
    zeros = {"0f80000000", *re.findall(r"\tmov\.b32\s+(%\w+), (?:0f80000000|-2147483648);", kernel)}

    def as_bits(choice: re.Match[str]) -> str:
        return choice[0] if zeros.isdisjoint(choice[2].split(", ")) else f"selp.b32{choice[1]}{choice[2]};"

    return re.sub(r"(?<=\t)selp\.f32(\s+%\w+, )([^;]+);", as_bits, kernel)


def _widen_high_products(kernel: str) -> str:
    """It loses a carry when it subtracts 64 bits from the high half of a product, such as a quotient by 7."""
    widened = set(re.findall(r"\tcvt\.[su]64\.[su]32\s+%\w+, (%\w+);", kernel))

    def whole(product: re.Match[str]) -> str:
        result, operands = product.groups()
        if result not in widened:
            return product[0]
        return f"{{ .reg .b64 whole; mul.wide.u32 whole, {operands}; mov.b64 {{_, {result}}}, whole; }}"

    return re.sub(r"(?<=\t)mul\.hi\.u32\s+(%\w+), ([^;]+);", whole, kernel)


_REPAIRS = (
    _respell_integer_ops,
    _set_signs_as_bits,
    _hide_truths,
    _copy_resized_operands,
    _keep_chosen_nans,
    _use_whole_extrema,
    _hide_ones,
    _negate_orderings,
    _choose_negative_zeros_as_bits,
    _widen_high_products,
)
