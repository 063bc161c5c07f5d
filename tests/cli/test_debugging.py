import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import hlox
from hlox.cli import app
from hlox.passes import registry

ROOT = "x = f32[3] parameter(0)\nn = f32[3] negate(x)\nl = f32[3] log(x)\nROOT r = f32[3] add(n, l)"
PLUGIN = """
from hlox.passes import Rules, register

rules = Rules()

@rules("negate")
def rule(x, b):
    return {}

@register("mine")
def mine(module):
    "Does my thing."
    return rules.apply(module)
"""


@pytest.fixture(autouse=True)
def _forget_plugins(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_each_command_has_an_example(command, name):
    assert f"Example: hlox {name} " in command(f"{name} --help")[1]


def test_nan_gives_status_1_if_it_finds_one(command):
    np.savez("bad.npz", np.float32([1, -2, 3]))
    np.savez("zero.npz", np.float32([1, 0, 3]))
    status, out, _ = command("nan m.hlo --input bad.npz", ROOT)
    assert (status, "line 3" in out, "x[1] = -2" in out) == (1, True, True)
    assert command("nan m.hlo --input zero.npz", ROOT)[0] == 0
    status, out, _ = command("nan m.hlo --input zero.npz --inf --json", ROOT)
    assert (status, json.loads(out)["finding"]["value"]) == (1, "-inf")


def test_diff_gives_status_1_for_a_difference(command):
    Path("renamed.hlo").write_text(ROOT.replace("l = ", "k = ").replace("n, l", "n, k"))
    Path("other.hlo").write_text(ROOT.replace("log", "sine"))
    assert command("diff m.hlo renamed.hlo", ROOT)[0] == 0
    status, out, _ = command("diff - other.hlo --json", ROOT)
    assert (status, json.loads(out)["differences"][0]["aspects"]) == (1, ["opcode"])


def test_run_reports_its_figures_as_json(command):
    figures = json.loads(command("run m.hlo --check --json --iterations 3", ROOT)[1])
    assert (len(figures["iteration_seconds"]), figures["check"]["ok"]) == (3, True)


def test_the_cache_reports_its_figures_as_json(command, monkeypatch):
    monkeypatch.setenv("HLOX_CACHE", "cache")
    command("run m.hlo")
    assert json.loads(command("cache info --json")[1])["entries"] > 0


def test_reduce_hands_the_test_its_arguments_and_saves_them(command):
    status, out, _ = command("reduce m.hlo -o s.hlo --json --test 'test -s {input} && grep -q log {}'", ROOT)
    assert (status, json.loads(out)["before"], json.loads(out)["after"]) == (0, 4, 2)
    assert command("run s.hlo --input s.npz --device interpreter")[0] == 0


@pytest.mark.usefixtures("interruptible")
def test_an_interrupted_reduction_keeps_the_best_so_far(command):
    test = f"grep -q negate {{}} || kill -INT {os.getpid()}"
    assert command(f"reduce m.hlo -o s.hlo --test '{test}'", ROOT)[0] == 130
    hlox.verify(hlox.load("s.hlo"))


def test_an_interruption_while_saving_leaves_whole_files(command, monkeypatch):
    write, pending = Path.write_text, [KeyboardInterrupt()]

    def interrupted(path, text, **options):
        if path.name == "s.hlo" and pending:
            write(path, text[:40])
            raise pending.pop()
        return write(path, text, **options)

    monkeypatch.setattr(Path, "write_text", interrupted)
    assert command("reduce m.hlo -o s.hlo --test 'grep -q log {}'", ROOT)[0] == 130
    assert hlox.load("s.hlo").entry.root.opcode == "add"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("reduce m.hlo -o s.hlo", "either --test"),
        ("reduce m.hlo -o s.hlo --test true", "needs {}"),
        ("reduce m.hlo -o s.hlo --test 'echo why; false {}'", "exited with status 1\nwhy"),
        ("reduce m.hlo -o s.hlo --against interpreter --device interpreter", "interpreter agree"),
        ("reduce m.hlo -o m.hlo --test 'true {}'", "would overwrite m.hlo"),
        ("reduce m.hlo -o x.hlo --input x.npz --against xla", "would overwrite x.npz"),
        ("run m.hlo --against xal", "did you mean xla"),
        ("reduse m.hlo", "reduce"),
        ("opt m.hlo --plugin absent.py", "absent.py: No such file"),
        ("opt m.hlo --plugin m.hlo", "cannot load m.hlo: SyntaxError"),
    ],
)
def test_bad_requests_are_explained(command, line, message):
    status, out, errors = command(line, ROOT)
    assert (status, out) == (2, "")
    assert message in errors
    assert not Path("s.hlo").exists()


@pytest.mark.parametrize(
    ("result", "status", "message"),
    [
        ('b.elementwise("multiply", x.operands[0], -1)', 0, ": ok"),
        ("x.operands[0]", 1, "first differ after pass mine"),
        ("x.operands[5]", 1, 'File "mine.py", line 8'),
        ('b.op("add", x.operands[0], b.reshape(x.operands[0], [3, 1]))', 1, 'File "mine.py", line 8'),
        ("b.reshape(x.operands[0], [3, 1])", 1, "rule rule replaced"),
        ('b.op("addd", x, x)', 1, "did you mean add"),
        ('b.op("reverse", x.operands[0])', 1, "needs the attribute dimensions"),
        ("1.5", 1, "returned 1.5"),
    ],
)
def test_a_plugin_is_run_and_its_mistakes_are_explained(command, result, status, message):
    Path("mine.py").write_text(PLUGIN.format(result))
    got, _, errors = command("opt m.hlo --plugin mine.py --passes mine --check", ROOT)
    assert (got, "fault in hlox" in errors) == (status, False)
    assert message in errors


def test_the_passes_of_a_plugin_and_of_a_device_are_listed(command):
    Path("mine.py").write_text(PLUGIN.format(None))
    assert "Does my thing." in command("opt --plugin mine.py --list-passes")[1]
    assert "cublaslt-matmul" in command("opt --list-passes --platform gpu")[1]


def test_the_variables_reach_every_compile(command, monkeypatch):
    monkeypatch.setenv("HLOX_DUMP_TO", "steps")
    monkeypatch.setenv("HLOX_DISABLE_PASSES", "dce,simplfy")
    status, _, errors = command("run m.hlo", f"{ROOT}\nunused = abs(x)")
    assert (status, errors.startswith("warning: "), "did you mean simplify" in errors) == (0, True, True)
    dumps = [path.name for path in Path("steps").iterdir()]
    assert len(dumps) > 1
    assert not any("dce" in name for name in dumps)


def test_a_terminal_gets_a_progress_bar(tmp_path):
    (tmp_path / "m.hlo").write_text(ROOT)
    screen, terminal = pty.openpty()
    line = [sys.executable, "-m", "hlox", "reduce", "m.hlo", "-o", "s.hlo", "--test", "grep -q log {}"]
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(Path(hlox.__file__).parents[1]),
        "TERM": "xterm",
    }
    shown = b""
    with subprocess.Popen(line, cwd=tmp_path, env=environment, stdout=subprocess.DEVNULL, stderr=terminal):
        os.close(terminal)
        with contextlib.suppress(OSError):  # That is how a terminal says that it has been closed.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert b"reduce" in shown
    assert "━".encode() in shown
