from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hlox
from hlox.backends.cpu import native, pipeline
from hlox.cli import main
from hlox.kernel import jit
from hlox.ops.custom_calls.registry import TARGETS, Target
from hlox.options import Options
from hlox.runtime.cache import Cache, key
from hlox.runtime.fingerprint import program_key
from support.load import ADD

X = np.arange(4, dtype=np.float32)
TABLE = """ENTRY main {
  x = f32[4] parameter(0)
  c = f32[4] constant({1, 2, 3, 5})
  y = f32[4] multiply(x, c)
  ROOT both = (f32[4], f32[4]) tuple(y, c)
}"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    native.library()  # Or its entry would appear in whichever test ran first.
    monkeypatch.setenv("HLOX_CACHE", str(tmp_path / "cache"))
    return Cache.current()


def forbid(patch, owner, name):
    patch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} ran"))


def test_a_hit_runs_no_pass_and_can_still_show_its_schedule(cache, monkeypatch):
    first = hlox.compile(hlox.parse(TABLE), donate=[0])
    with monkeypatch.context() as patch:
        forbid(patch, pipeline, "optimise")
        forbid(patch, jit, "compile_object")
        second = hlox.compile(hlox.parse(TABLE), donate=[0])
        assert np.array(second(X.copy())).tolist() == [[0, 2, 6, 15], [1, 2, 3, 5]]
    assert str(second.thunks) == str(first.thunks)
    assert str(second.module) == str(first.module)


def test_a_program_that_calls_python_keeps_only_its_object_code(cache, monkeypatch):
    text = 'ENTRY e {\nx = f32[4] parameter(0)\nROOT y = f32[4] custom-call(x), custom_call_target="own"\n}'
    monkeypatch.setitem(TARGETS, "own", Target(lambda call, x: x + 1))
    assert hlox.compile(hlox.parse(text))(X).tolist() == [1, 2, 3, 4]
    forbid(monkeypatch, jit, "compile_object")
    monkeypatch.setitem(TARGETS, "own", Target(lambda call, x: x + 2))
    assert hlox.compile(hlox.parse(text))(X).tolist() == [2, 3, 4, 5]


def test_the_key_covers_all_that_changes_the_code(monkeypatch):
    def key_of(text=TABLE, processor="one", replicas=1, **options):
        return program_key(hlox.parse(text, replicas=replicas), Options(**options), processor)

    edits = [
        ("3, 5", "3, 6"),
        ("multiply", "add"),
        ("(y, c)", "(c, y)"),
        ("f32", "s32"),
        ("(x, c)", "(x, x)"),
    ]
    keys = [key_of(), *(key_of(TABLE.replace(*edit)) for edit in edits)]
    keys += [key_of(processor="two"), key_of(replicas=2), key_of(strict=True), key_of(donate=(0,))]
    keys.append(key_of(disable_passes=frozenset({"cse"})))
    layouts = "ENTRY main {{\nx = f32[2,2]{} parameter(0)\nROOT y = f32[4] bitcast(x)\n}}"
    keys += [key_of(layouts.format("{0,1}")), key_of(layouts.format("{1,0}"))]
    assert (
        key_of(TABLE.replace("both", "pair").replace("(x, c)", '(x, c), metadata={op_name="a"}')) == keys[0]
    )
    monkeypatch.setenv("HLOX_DISABLE_PASSES", "cse")
    keys.append(key_of())
    assert len(set(keys)) == len(keys)
    assert key_of(dump_to="somewhere") is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(
            path.read_bytes().replace(b"ELF", b"OAF").replace(b"result", b"resuld")
        ),
        lambda path: path.chmod(0o666),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
)
def test_a_damaged_entry_costs_only_a_recompile(cache, damage):
    hlox.compile(hlox.parse(ADD))
    (entry,) = cache.entries()
    damage(entry.path)
    assert cache.load(entry.path.stem) is None
    assert hlox.compile(hlox.parse(ADD))(X, X).tolist() == [0, 2, 4, 6]
    assert len(cache.entries()) == 1


def test_an_entry_is_private_and_serves_only_its_own_key_and_user(cache, monkeypatch):
    cache.store(key("a"), [b"one", b"", b"two"])
    (entry,) = cache.entries()
    assert (cache.folder.stat().st_mode & 0o777, entry.path.stat().st_mode & 0o777) == (0o700, 0o600)
    assert cache.load(key("a")) == [b"one", b"", b"two"]
    os.link(entry.path, cache.folder / f"{key('b')}.hlox")
    assert cache.load(key("b")) is None
    monkeypatch.setattr(os, "geteuid", lambda: entry.path.stat().st_uid + 1)
    assert cache.load(key("a")) is None


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HLOX_CACHE", str(tmp_path / "file" / "cache"))
    assert hlox.compile(hlox.parse(ADD))(X, X).tolist() == [0, 2, 4, 6]


def test_the_size_is_bounded_and_what_is_used_stays(tmp_path):
    cache = Cache(tmp_path, limit=200_000)
    for number in range(60):
        cache.store(key(str(number)), [bytes(10_000)])
        os.utime(tmp_path / f"{key(str(number))}.hlox", (number, number))
        assert cache.load(key("0")) is not None
        assert sum(entry.nbytes for entry in cache.entries()) <= cache.limit
    assert cache.load(key("1")) is None and cache.load(key("59")) is not None


def test_readers_never_see_half_a_write(cache):
    def write_then_read(number):
        cache.store(key("shared"), [bytes([number]) * 200_000])
        return len(set(cache.load(key("shared"))[0]))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write_then_read, range(40))) == {1}


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    assert Cache.current() is None
    monkeypatch.delenv("HLOX_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Cache.current().folder == tmp_path / "hlox"


def test_the_command_shows_and_clears_only_entries(cache, capsys):
    cache.store(key("a"), [b"data"])
    (cache.folder / "notes.txt").touch()
    assert main(["cache", "info"]) == 0
    assert f"{cache.folder}\nentries: 1\n" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in cache.folder.iterdir()] == ["notes.txt"]
