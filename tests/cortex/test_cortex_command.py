"""`opwright run`, `repl` and `check`, and the programs that ship with them."""

import builtins
import io
import json
import re
import signal
import sys
from pathlib import Path

import pytest
from cli.test_command import opwright  # noqa: F401

from bench import cortex as bench
from opwright.cli import main
from opwright.cortex import Interpreter, check

ROOT = Path(__file__).parents[2]
PROGRAM = 'if [1] |\n  print["é"] // note\n^\nelse | ^\n'


@pytest.fixture
def command(opwright, tmp_path):  # noqa: F811
    def run(name, content, *options, fails=False):
        (tmp_path / "a.ctx").write_bytes(content)
        return opwright(name, tmp_path / "a.ctx", *options, fails=fails)

    return run


@pytest.mark.parametrize(
    "text",
    [
        PROGRAM,
        PROGRAM.strip(),
        "\ufeff" + PROGRAM.replace("\n", "\r\n"),
        PROGRAM.replace("\n", "\r"),
        PROGRAM.replace(" ", "\xa0").replace("é", "e\u0301"),
    ],
)
def test_files_as_people_save_them(command, text):
    assert command("run", text.encode()) == "é\n"


def test_files_that_are_no_programs(command, opwright, tmp_path):  # noqa: F811
    assert command("run", b"") == command("run", b"// nothing") == ""
    assert "UTF-16" in command("run", PROGRAM.encode("utf-16"), fails=True)
    assert "not UTF-8 (see line 2)" in command("check", PROGRAM.encode("cp1252"), fails=True)
    assert "No such file" in opwright("run", tmp_path / "missing.ctx", fails=True)


def test_run_and_check_point_at_mistakes(command):
    assert "a.ctx:2:3: Division by zero.\n  1 / 0\n    ^" in command(
        "run", b"\r\n1 / 0", fails=True
    )
    assert command("check", b"print[1 / 0]").endswith("no mistakes found\n")
    assert re.findall(r"ctx:(\d:\d)", command("check", b"a\nbreak", fails=True)) == ["1:1", "2:1"]
    assert json.loads(command("check", b"1", "--json")) == {"errors": []}


@pytest.fixture
def repl(monkeypatch, capsys):
    def run(text):
        monkeypatch.setattr(sys, "argv", ["opwright", "repl"])
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        with pytest.raises(SystemExit) as caught:
            main()
        assert not caught.value.code
        return capsys.readouterr()

    return run


def test_the_repl_takes_blocks_and_survives_mistakes(repl):
    out, err = repl(
        "func f[x] |\n\n  return 1 / x\n^\nf[4]\nf[0]\nlet a := [1,\n2]\n1 +\n"
        "if [0] | print[0] ^\n\nelse | print[a] ^\n/* a\nb */ 3\n"
        'while [1] |\n let b = 1\n print["inside"]\n^\nif [1] | print[4] ^\n5\nfunc g[] |'
    )
    assert out == "0.25\n[1, 2]\n3\n4\n5\n"
    assert re.findall(r"<repl>:(\d+)", err) == ["3", "6", "9", "16", "21"]


def test_the_repl_survives_ctrl_c(repl, monkeypatch):
    def interrupting(*args, **kwargs):
        if args == ("stop",):
            signal.default_int_handler(signal.SIGINT, None)
        original(*args, **kwargs)

    original = print
    monkeypatch.setattr(builtins, "print", interrupting)
    out, err = repl('let a := 1\nwhile [true] | a += 1; print["stop"] ^\na\n')
    assert out == "2\n" and "Interrupted" in err


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("words", "1. one 4\n2. and 3\n3. kernel 2\n"),
        ("newton", "minimum at [1. 1.]\n"),
        ("xor", "answers: [0, 1, 1, 0]\n"),
    ],
)
def test_the_examples(name, output, capsys):
    Interpreter().run(path := ROOT / "examples" / f"{name}.ctx")
    assert capsys.readouterr().out == output and check(path) == []


def test_the_benchmark_agrees_with_numpy():
    assert set(bench.measure(2)) > set(bench.WAYS)


@pytest.mark.parametrize("name", bench.PROGRAMS)
def test_the_benchmark_agrees_with_python(name):
    program, cortex = bench.PROGRAMS[name], Interpreter()
    cortex.run(program.cortex)
    found, expected = cortex.run("main[12]"), program.python(12)
    assert found == (pytest.approx(expected, 1e-13) if name == "scalar maths" else expected)


def test_the_program_in_the_manual(capsys):
    manual = (ROOT / "docs" / "reference" / "cortex.md").read_text("utf-8")
    Interpreter().run(re.search("```cortex\n(.*?)```", manual, re.DOTALL)[1])
    assert capsys.readouterr().out == "slope and intercept: [2. 1.]\n"
