import numpy as np
import pytest

import hlox
from hlox.hlo import limits
from hlox.hlo.attributes import ELIDED, ConvolutionDims, PadDim, Quoted, Raw, SliceDim, WindowDim
from support.hlo_samples import RICH, SIMPLE

X = "x = f32[4] parameter(0)\n"


def test_attributes_get_their_types():
    module = hlox.parse(RICH)
    hlox.verify(module)

    def attrs(name):
        return module.find("main", name).attrs

    assert (module.name, module.replicas, module.partitions) == ("rich", 4, 1)
    assert attrs("cut")["slice"] == (SliceDim(1, 7, 2), SliceDim(0, 2))
    assert attrs("padded")["padding"] == (PadDim(1, 0, 1), PadDim(-1, 2))
    assert attrs("pooled")["window"] == (WindowDim(3, 2, 1, 0), WindowDim(1))
    assert attrs("convolved")["window"] == (WindowDim(2, window_dilation=2, reversed=True),)
    assert attrs("convolved")["dim_labels"] == ConvolutionDims(0, 2, (1,), 1, 2, (0,), 0, 1, (2,))
    assert attrs("convolved")["operand_precision"] == ("highest", "default")
    assert attrs("foreign")["custom_call_target"] == Quoted("my\tcall")
    assert attrs("foreign")["backend_config"] == Raw("{uplo = 76 : ui8}")
    assert attrs("foreign")["operand_layout_constraints"][0].minor_to_major == (0, 1)
    assert attrs("loop")["known_trip_count"] == 3
    assert module.find("main", "done").after == (module.find("main", "meshed"),)


def test_shorthand_is_an_async_op_around_the_plain_one():
    start = hlox.parse(RICH).find("main", "start")
    assert (start.opcode, start.attrs["calls"].root.opcode) == ("async-start", "reduce-scatter")
    assert [user.opcode for user in start.users] == ["async-done"]


@pytest.mark.parametrize(
    ("spelling", "groups"),
    [
        ("{}", ()),
        ("{{0, 2}, {1, 3}}", ((0, 2), (1, 3))),
        ("[2,2]<=[4]", ((0, 1), (2, 3))),
        ("[2,3]<=[3,2]T(1,0)", ((0, 2, 4), (1, 3, 5))),
        ("mesh['x'=2,'y'=3] {'x'}", ((0, 3), (1, 4), (2, 5))),
        ("mesh['x'=2,'y'=2] {'y','x'}", ((0, 2, 1, 3),)),
        ("mesh['x'=1,'y'=2] {'x'}", ((0,), (1,))),
        ("mesh['x'=4] {'x':(1)2}", ((0, 2), (1, 3))),
        ("mesh['x'=4] {'x':(2)2}", ((0, 1), (2, 3))),
        ("mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'y'}", ((0, 2), (1, 3))),
        ("mesh['x'=2,'y'=2], device_ids=(3,1,0,2) {'y'}", ((3, 1), (0, 2))),
    ],
)
def test_replica_groups(spelling, groups):
    module = hlox.parse(f"{X}r = f32[4] collective-broadcast(x), replica_groups={spelling}, channel_id=1")
    assert module.entry.root.attrs["replica_groups"].groups == groups
    assert module.entry.root.attrs["channel_id"] == 1
    assert str(hlox.parse(str(module))) == str(module)


@pytest.mark.parametrize(
    "text",
    [
        "x = f32[2] parameter(0)  r = f32[2] negate(x)",
        "{ x = f32[2] parameter(0) ROOT r = f32[2] negate(x) }",
        "e { x=f32[2] parameter(0) r=negate(x) }",
        "%r = f32[2]{0} negate(f32[2]{0} %x)",
        "ENTRY e (x: f32[2]) -> f32[2]{0} { x = f32[2] parameter(0) ROOT r = f32[2] negate(\nx\n) }",
        "HloModule m // c\n/* c */ ENTRY e { x = f32[ 2 ] parameter(/**/0) r = f32[2] negate(/*0=*/x) } // e",
        "ENTRY e { ROOT r = f32[2] negate(f32[2] parameter(0)) } unused { c = f32[] constant(0) }",
        "f { c = f32[] constant(0) } ROOTS = f32[2] parameter(0) ROOT r = f32[2] negate(ROOTS)",
    ],
)
def test_spellings_of_one_program(text):
    root = hlox.parse(text).entry.root
    assert (root.name, root.opcode, str(root.shape)) == ("r", "negate", "f32[2]")
    assert root.operands[0].attrs == {"number": 0}


def test_a_computation_may_be_written_in_place():
    reducer = "{ a = f32[] parameter(0) b = f32[] parameter(1) s = add(a, b) }"
    module = hlox.parse(f"{X}r = f32[] reduce(x, f32[] constant(0)), to_apply={reducer}, dimensions={{0}}")
    hlox.verify(hlox.parse(str(module)))
    assert module.entry.root.attrs["to_apply"].root.opcode == "add"


def test_dynamic_shapes_buffers_and_elided_constants():
    module = hlox.parse("a = f32[<=4,?] parameter(0) b = b(f32[2]) parameter(1) c = f32[9] constant({...})")
    assert [str(each.shape) for each in module.entry.instructions] == ["f32[<=4,?]", "b(f32[2])", "f32[9]"]
    assert module.entry.root.attrs["literal"] is ELIDED


def test_an_empty_array_with_many_rows_has_a_short_text_that_runs():
    module = hlox.parse("c = f32[100000,40000,0] constant({...})")
    assert "constant({...})" in str(module)
    assert hlox.compile(module)().shape == (100000, 40000, 0)
    assert "constant({{}, {}})" in str(hlox.parse("c = f32[2,0] constant({...})"))
    assert hlox.parse("c = f32[?,0] constant({...})").entry.root.attrs["literal"] is ELIDED


@pytest.mark.parametrize("text", ["s32[2] {1, 0}", "s32[2]{0} {1, 0}", "s32[] 1", "( s32[] 1, f32[1] {2} )"])
def test_a_custom_calls_literal_is_kept(text):
    module = hlox.parse(f'r = f32[] custom-call(), literal={text}, custom_call_target="f"')
    assert module.entry.root.attrs == {"literal": Raw(text), "custom_call_target": "f"}


def test_a_constant_may_repeat_its_shape():
    first, second = hlox.parse("c = (s32[1], s32[]) constant((s32[1] {0}, s32[] 2))").entry.root.attrs[
        "literal"
    ]
    assert (first.tolist(), second.tolist()) == ([0], 2)


def test_an_operand_may_index_a_tuple_as_in_xlas_dumps():
    module = hlox.parse("""
        p = ((f32[], s32[]), f32[]) parameter(0)
        a = f32[] add(%p#0#0, f32[] p#1)
        p_1 = f32[] add(a, p#1), control-predecessors={p#0#0}""")
    assert [each.name for each in module.entry.instructions] == ["p", "p_0", "p_0_0", "p_1.1", "a", "p_1"]
    assert hlox.compile(module, "interpreter")(((1.0, 0), 10.0)) == 21


def test_a_library_convolution_may_have_unused_dimensions():
    module = hlox.parse('r = f32[] custom-call(), custom_call_target="f", dim_labels=b?0f_0?io->b0f')
    hlox.verify(module)
    assert "dim_labels=b?0f_0?io->b0f" in str(module)


def test_a_recv_done_has_the_shape_of_its_recv_as_in_xla():
    module = hlox.parse("""
        r = (f32[3], u32[], token[]) recv(token[] after-all()), channel_id=1
        d = (f32[2], token[]) recv-done(r), channel_id=1""")
    assert str(module.entry.root.shape) == "(f32[3], token[])"


def test_a_lone_number_is_the_first_element_as_in_xla():
    np.testing.assert_array_equal(hlox.parse("c = s32[3] constant(7)").entry.root.attrs["literal"], [7, 0, 0])


def test_device_counts_override_the_header():
    module = hlox.parse(RICH, partitions=2)
    assert (module.replicas, module.partitions) == (4, 2)
    with pytest.raises(hlox.HloError, match="not on 0 replicas"):
        hlox.parse(RICH, replicas=0)
    with pytest.raises(TypeError, match="integer"):
        hlox.parse(RICH, replicas=1.5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("r = f32[4] mul(x, x)", "unknown opcode mul; did you mean mulhi or multiply?"),
        ("r = f32[4] negat(x)", "did you mean negate?"),
        ("r = float32[4] negate(x)", "HLO calls it f32"),
        ("r = f32[4] negate(xx)", "named xx; did you mean x?"),
        ("r = f32[4] negate(r)", "named r"),
        ("r = f32[4] negate(x#0)", "has no element 0"),
        ("x = f32[4] negate(x)", "already defined on line 1"),
        ("r = f32[4] negate(f32[5] x)", "written as f32[5] here, but it is f32[4]"),
        ("r = f32[4]{0,1} negate(x)", "each of its 1 dimensions once"),
        ("r = f32[-4] negate(x)", "'-4' is not the size"),
        ("r = f32[4] call(x), to_apply=f", "no computation above this one is named f"),
        ("r = pred[4] compare(x, x), direction=LESS", "one of EQ, NE"),
        ("r = f32[4] reverse(x), dimensions=0", "a list in braces"),
        ("r = f32[4] reverse(x), dimensions={0}, dimensions={0}", "given twice"),
        ('r = f32[4] negate(x), metadata={op_name="a}', "string is never closed"),
        ("r = f32[4] negate(x), metadata={a=(1}", "'(' is never closed"),
        ("r = f32[4] negate(x) /* and", "comment is never closed"),
        ("r = f32[4] negate(x", "the text ends"),
        ("r = convert(x)", "convert needs its shape"),
        ("r = s8[2] constant({1, 300})", "300 is outside the range of s8"),
        ("r = f32[2,2] constant({{1}, {2, 3, 4}})", "do not nest"),
        ("r = f32[4] reduce-window(x), window={size=2 strid=1}", "did you mean stride?"),
        ("r = f32[4] convolution(x, x), dim_labels=b0f_0ii->b0f", "each of i, o, 0 once"),
        ("r = f32[4] all-gather(x), replica_groups=[2,3]<=[4]", "2 groups of 3"),
        ("r = f32[4] all-gather(x), replica_groups=mesh['a'=4] {'a','a':(1)2}", "overlap"),
    ],
)
def test_a_mistake_is_named_at_its_line(line, message):
    with pytest.raises(hlox.HloError) as caught:
        hlox.parse(X + line)
    assert message in str(caught.value)
    assert caught.value.line == 2


def test_an_error_shows_the_file_the_line_and_a_caret(tmp_path):
    path = tmp_path / "m.hlo"
    path.write_text(SIMPLE.replace("add(", "plus("), encoding="utf-8")
    with pytest.raises(hlox.HloError) as caught:
        hlox.load(path)
    heading, excerpt, carets = str(caught.value).splitlines()
    assert heading.startswith(f"{path}:6:21: error: unknown opcode plus")
    assert carets == " " * excerpt.index("plus") + "^^^^"


@pytest.mark.parametrize(
    "text",
    [
        f"x = {'(' * 5000}f32[]{')' * 5000} parameter(0)",
        f"{X}r = {'negate(' * 5000}x{')' * 5000}",
        "r = f32[] call(), to_apply={ " * 5000,
        f"x = f32[{','.join('1' * (limits.MAX_RANK + 1))}] parameter(0)",
        "x = f32[4000000000,4000000000] parameter(0)",
        "v0 = f32[] parameter(0)" + "".join(f" v{n + 1} = tuple(v{n})" for n in range(5000)),
        X + f"r = pad(x, f32[] constant(0)), padding=0_{2**60}",
    ],
    ids=["tuples", "operands", "computations", "rank", "elements", "inferred tuples", "inferred elements"],
)
def test_limits_are_refusals(text):
    with pytest.raises(hlox.HloError, match="limit"):
        hlox.verify(hlox.parse(text))


def test_a_few_lines_cannot_ask_for_an_endless_tuple_or_program():
    with pytest.raises(hlox.HloError, match="must be written out"):
        hlox.parse("v0 = f32[] parameter(0)" + "".join(f" v{n + 1} = tuple(v{n}, v{n})" for n in range(60)))
    twice = "f{1} {{ x = f32[] parameter(0)  y = call(x), to_apply=f{0}  z = call(y), to_apply=f{0} }}"
    text = "f0 { x = f32[] parameter(0) }" + "".join(twice.format(n, n + 1) for n in range(60))
    with pytest.raises(hlox.HloError, match="with its calls written out"):
        hlox.compile(hlox.parse(text))


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    "lines",
    [
        """a = ((f32[4]), f32[2], s32[]) slice-start(x), async_group_id=0, slice={[1:3]}
           r = f32[2] slice-done(a), async_group_id=0, slice={[1:3]}""",
        """a = ((f32[4]), f32[2]) slice-start(x), slice={[1:3]}
           b = opt-barrier(tuple(a, x))  r = f32[2] slice-done(b#0)""",
        """r = f32[2]
           {0} reduce-window(x, f32[] constant(0)), window={ size = 1, pad=-1_-1 },
           to_apply={ a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }""",
    ],
    ids=["attributes at each step", "carried in a tuple", "spaced out"],
)
def test_rarer_spellings_run(lines, device):
    module = hlox.parse(str(hlox.parse(X + lines)))
    assert hlox.compile(module, device)(np.arange(4, dtype=np.float32)).tolist() == [1, 2]


def test_each_operand_of_a_wide_tuple_can_be_replaced():
    lines = [f"p{n} = f32[] parameter({n})" for n in range(400)]
    entry = hlox.parse("\n".join(lines) + f"r = tuple({', '.join(f'p{n % 300}' for n in range(600))})").entry
    old = entry.parameters
    for n in range(300):
        entry.replace_uses(old[n], old[300 + n % 100])
        if n == 150:
            assert entry.root.operands[150:152] == (old[350], old[151])
    assert entry.root.operands == tuple(old[300:]) * 6
    assert [len(parameter.users) for parameter in old] == [0] * 300 + [1] * 100


@pytest.mark.parametrize(
    "text",
    [
        "c = f32[100000000000] constant({1})",
        "c = f32[100000000000] constant(1)",
        "c = f32[100000000000,0] constant({})",
        X + "r = f32[4] all-gather(x), replica_groups=[1,100000000000]<=[100000000000]",
    ],
)
def test_a_short_text_allocates_nothing_large(text):
    with pytest.raises(hlox.HloError):
        hlox.parse(text)


def test_a_long_chain_needs_no_recursion():
    lines = ["v0 = f32[] parameter(0)", *(f"v{n + 1} = f32[] negate(v{n})" for n in range(5000))]
    assert len(hlox.parse(str(hlox.parse("\n".join(lines)))).entry) == 5001
