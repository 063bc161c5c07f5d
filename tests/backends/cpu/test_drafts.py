"""Drafts: which programs get one, and that replacing it changes nothing that a caller sees."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hlox
from hlox.backends.cpu import drafts, pipeline
from hlox.backends.cpu.drafts import DraftExecutable
from hlox.compiler import compile_with
from hlox.concurrency import process_lock
from hlox.kernel import jit
from hlox.ops.custom_calls.registry import TARGETS, Target
from hlox.options import Options
from hlox.runtime.values import ArgumentError
from support.rewrites import module_of
from support.single_ops import one_op

X = np.arange(4, dtype=np.float32)
NEGATE = "x = f32[4] parameter(0)\nROOT y = f32[4] negate(x)"
LOOP = """
go { s = s32[] parameter(0)  n = s32[] constant(9)  ROOT c = pred[] compare(s, n), direction=LT }
step { s = s32[] parameter(0)  ROOT t = s32[] add(s, s) }
ENTRY e { x = s32[] parameter(0)  ROOT y = s32[] while(x), condition=go, body=step }
"""


def drafted(text, **options):
    module = hlox.parse(text) if "ENTRY" in text else module_of(text)
    return compile_with(module, "cpu", Options(draft=True, **options))


@pytest.fixture
def impatient(monkeypatch):
    """Makes a draft's first call its last."""
    monkeypatch.setattr(drafts, "_PATIENCE_SECONDS", 1e-12)


def dots(count, size):
    shape, rest = f"f32[{size},{size}]", "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    lines = [f"x{n + 1} = {shape} dot(x{n}, x{n}), {rest}" for n in range(count)]
    return "\n".join([f"x0 = {shape} parameter(0)", *lines])


def test_only_small_brief_programs_get_a_draft(monkeypatch):
    monkeypatch.setitem(TARGETS, "own", Target(lambda call, x: x))
    own_call = 'x = f32[4] parameter(0)\nROOT y = f32[4] custom-call(x), custom_call_target="own"'
    for text in (NEGATE, dots(4, 64)):
        assert isinstance(drafted(text), DraftExecutable)
        assert not isinstance(hlox.compile(module_of(text)), DraftExecutable)
    for text in (dots(5, 64), dots(1, 1024), NEGATE.replace("[4]", "[20000000]"), LOOP, own_call):
        assert not isinstance(drafted(text), DraftExecutable)


def test_long_code_gets_no_draft_whose_frame_would_be_large(monkeypatch):
    def chain(count, op):
        lines = [f"x{n + 1} = f64[64] {op}(x{n}, x{n})" for n in range(count)]
        return "\n".join(["x0 = f64[64] parameter(0)", *lines])

    assert isinstance(drafted(chain(2, "power")), DraftExecutable)
    few_instructions = drafted(chain(30, "power"))
    assert not isinstance(few_instructions, DraftExecutable)
    assert few_instructions(np.ones(64)).tolist() == [1] * 64
    plan, plans = pipeline.plan, []
    monkeypatch.setattr(pipeline, "plan", lambda *given: plans.append(given) or plan(*given))
    assert not isinstance(drafted(chain(2000, "multiply")), DraftExecutable)
    assert len(plans) == 1


def test_the_final_code_is_compiled_by_the_first_call_that_needs_it(impatient, monkeypatch):
    compile_object, seen = jit.compile_object, []
    drafted(NEGATE)
    hlox.compile(module_of(NEGATE))  # Now the process has the subroutines of both.
    monkeypatch.setattr(
        jit, "compile_object", lambda *given, draft: seen.append(draft) or compile_object(*given, draft=draft)
    )
    draft = drafted(NEGATE)
    for compiles in ([True], [True, False], [True, False]):
        assert draft(X).tolist() == [0, -1, -2, -3]
        assert seen == compiles
    with pytest.raises(ArgumentError, match="parameter 0"):
        draft(X[1:])


@pytest.mark.parametrize(
    ("kind", "operand", "result", "length"),
    [
        ("FFT", "c64[3,1024]", "c64[3,1024]", "1024"),
        ("IFFT", "c128[2,6,77]", "c128[2,6,77]", "6,77"),
        ("RFFT", "f32[5,150]", "c64[5,76]", "150"),
        ("IRFFT", "c64[5,33]", "f32[5,64]", "64"),
    ],
)
def test_a_transform_without_vectors_rounds_as_one_with_them(impatient, kind, operand, result, length):
    draft = drafted(one_op(result, "fft", operand, f"fft_type={kind}, fft_length={{{length}}}"))
    (shape,), rng = draft.parameter_shapes, np.random.default_rng(0)
    x = rng.normal(size=shape.dims) + (1j * rng.normal(size=shape.dims) if shape.dtype.is_complex else 0)
    first, second = (draft(x.astype(shape.dtype.numpy)) for _ in range(2))
    assert draft.final is not None
    assert first.tobytes() == second.tobytes()


def test_donation_and_tuples_outlast_the_draft(impatient):
    text = """
    pair = (f32[4], f32[4]) parameter(0)
    a = f32[4] get-tuple-element(pair), index=0
    b = f32[4] get-tuple-element(pair), index=1
    ROOT sum = f32[4] add(a, b)
    """
    draft = drafted(text, donate=(0,))
    for _ in range(2):
        pair = X.copy(), X.copy()
        (result,) = draft.run([(pair,)])
        assert result.tolist() == [0, 2, 4, 6]
        assert any(np.shares_memory(result, given) for given in pair)
    assert draft.final is not None


def test_a_call_does_not_wait_for_another_threads_compile(impatient):
    draft = drafted(NEGATE)
    draft(X)
    with ThreadPoolExecutor(1) as thread, process_lock:
        assert thread.submit(draft, X).result(timeout=60).tolist() == [0, -1, -2, -3]
    assert draft.final is None


def test_threads_that_race_replace_a_draft_once(impatient, monkeypatch):
    draft, plan, plans, start = drafted(NEGATE), pipeline.plan, [], threading.Barrier(4)
    monkeypatch.setattr(pipeline, "plan", lambda *given: plans.append(given) or plan(*given))

    def work(number):
        start.wait()
        return all((draft(X + number) == -X - number).all() for _ in range(500))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))
    assert len(plans) == 1


def test_an_interrupted_replacement_is_tried_again(impatient, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    draft = drafted(NEGATE)
    draft(X)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "plan", interrupt)
        draft(X)
    assert draft(X).tolist() == [0, -1, -2, -3]
    assert draft.final is not None


def test_a_failed_replacement_fails_no_call_and_is_tried_again_later(impatient, monkeypatch):
    def fail(*_):
        raise MemoryError

    draft = drafted(NEGATE, donate=(0,))
    draft(X.copy())
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="MemoryError") as warned:
        patch.setattr(pipeline, "plan", fail)
        assert [draft(X.copy()).tolist() for _ in range(2)] == [[0, -1, -2, -3]] * 2
    assert len(warned) == 1
    draft._seconds_left = 0
    draft(X.copy())
    assert draft.final is not None


def test_code_from_other_passes_does_not_take_a_drafts_place_in_the_cache(impatient, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOX_CACHE", str(tmp_path))
    drafted(NEGATE)
    draft = drafted(NEGATE)
    with monkeypatch.context() as patch:
        patch.setenv("HLOX_DISABLE_PASSES", "simplify")
        for _ in range(2):
            draft(X)
    assert draft.final is not None
    assert isinstance(drafted(NEGATE), DraftExecutable)


def test_the_cache_keeps_a_draft_until_the_final_code_takes_its_place(impatient, monkeypatch, tmp_path):
    def from_the_cache():
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "optimise", lambda *_: pytest.fail("the passes ran"))
            return drafted(NEGATE)

    monkeypatch.setenv("HLOX_CACHE", str(tmp_path))
    drafted(NEGATE)
    assert not isinstance(hlox.compile(module_of(NEGATE)), DraftExecutable)
    draft = from_the_cache()
    assert [draft(X).tolist() for _ in range(2)] == [[0, -1, -2, -3]] * 2
    assert draft.final is not None
    final = from_the_cache()
    assert not isinstance(final, DraftExecutable)
    assert final(X).tolist() == [0, -1, -2, -3]


def test_a_dropped_draft_is_freed_without_a_collection(impatient):
    gc.disable()
    try:
        draft = drafted(NEGATE)
        for _ in range(2):
            draft(X)
        references = weakref.ref(draft), weakref.ref(draft.final)
        del draft
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
