"""The `opwright` command, as a user runs it."""

import re
import sys
from pathlib import Path

import pytest

from opwright.cli import main

TEXT = "añ 語🙂 and back.\n" * 60
SMALL = ["--layers", 1, "--heads", 2, "--width", 32, "--context", 20]
FORMAT_1 = Path(__file__).parent / "fixtures" / "model-format-1"


@pytest.fixture
def opwright(monkeypatch, capsys):
    """Runs the command, and gives its exit message, or else its standard output."""

    def run(*args, fails=False):
        monkeypatch.setattr(sys, "argv", ["opwright", *map(str, args)])
        with pytest.raises(SystemExit) as caught:
            main()
        out = capsys.readouterr().out
        assert bool(caught.value.code) == fails, caught.value.code
        return caught.value.code if fails else out

    return run


@pytest.fixture
def train(opwright, tmp_path):
    def run(content, *options, out="model", fails=False):
        (tmp_path / "text").write_bytes(content)
        paths = [tmp_path / "text", "--out", tmp_path / out]
        return opwright("train", *paths, *SMALL, "--steps", 3, *options, fails=fails)

    return run


def loss_in(output):
    return float(re.search(r"alidation loss (\d+\.\d+)", output)[1])


def test_train_then_generate(opwright, train, tmp_path):
    assert loss_in(train(TEXT.encode(), "--steps", 200, "--lr", 0.01)) < 0.2
    options = ["--prompt", "añ ", "--tokens", 45, "--temperature", 0]
    assert opwright("generate", tmp_path / "model", *options) == TEXT[:48] + "\n"


def test_a_model_of_format_1_still_opens(opwright):
    options = ["--prompt", "añ ", "--tokens", 45, "--temperature", 0]
    assert opwright("generate", FORMAT_1, *options) == TEXT[:48] + "\n"


def test_files_as_people_save_them_train_alike(train, tmp_path):
    forms = [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")]
    forms.append(TEXT.replace("ñ", "n\N{COMBINING TILDE}").encode())
    for n, content in enumerate(forms):
        train(content, out=f"model {n}")
    assert len({path.read_bytes() for path in tmp_path.glob("model */*")}) == 1


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "has 0 characters"),
        (b"short" * 10, [], "needs at least 201"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        ("café ".encode("latin-1") * 99, [], "not UTF-8"),
        ("plain ".encode("utf-16-le") * 99, [], "NUL bytes"),
        (TEXT.encode(), ["--heads", 5], "does not split into 5 heads"),
        (TEXT.encode(), ["--lr", 1e30], "Lower the learning rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_message(train, tmp_path, content, options, message):
    assert message in train(content, *options, fails=True)
    assert not list(tmp_path.glob("model/*"))


def test_nothing_is_overwritten_and_bad_paths_are_named(opwright, train, tmp_path):
    train(TEXT.encode())
    path = tmp_path / "model" / "model.safetensors"
    saved = path.read_bytes()
    assert "already holds a model" in train(TEXT.encode(), "--seed", 1, fails=True)
    assert path.read_bytes() == saved
    assert "nowhere" in opwright("train", tmp_path / "nowhere", "--out", tmp_path, fails=True)
    assert "holds no model" in opwright("generate", tmp_path, fails=True)
    assert "'Z' was not in" in opwright("generate", path.parent, "--prompt", "Z", fails=True)
    for damaged, message in [
        (saved[:-9], "damaged"),
        (saved.replace(b'format\\": 1', b'format\\": 2'), "has format 2"),
        (saved.replace(b'layers\\": 1', b'layers\\": 9'), "do not match"),
    ]:
        path.write_bytes(damaged)
        assert message in opwright("generate", path.parent, fails=True)


def test_the_demo(opwright):
    output = opwright("demo", "--steps", 30)
    assert "ripple: 2 kernels" in output and "times as fast" in output
    assert loss_in(output) < 3.6


def test_shakespeare_is_learned(opwright, shakespeare, tmp_path):
    # Knowing only how common each character is gives 3.35.
    assert loss_in(opwright("train", shakespeare, "--out", tmp_path, "--steps", 200)) < 2.6
