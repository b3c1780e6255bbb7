"""The `opwright` command, as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from helpers import assert_equal

import opwright as ow
from opwright import blueprint
from opwright.cli import language, main, text
from opwright.gpt import GPT, BPETokenizer
from opwright.train.progress import Display

TEXT = "añ 語🙂 and back.\n" * 60
SMALL = ["--layers", 1, "--heads", 2, "--width", 32, "--context", 20]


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


def test_byte_pairs_and_the_other_options(opwright, train, tmp_path):
    options = ["--bpe", 270, "--dropout", 0.1, "--accumulate", 2, "--precision", "bfloat16"]
    options += ["--gradient-checkpointing", "--patience", 2, "--validate-every", 20]
    assert loss_in(train(TEXT.encode() * 2, "--steps", 100, "--lr", 0.01, *options)) < 0.2
    options = ["--prompt", "añ", "--tokens", 30, "--top-k", 2, "--top-p", 0.5]
    assert opwright("generate", tmp_path / "model", *options).startswith(TEXT[:48])


def test_ctrl_c_saves_a_run_that_resumes_with_its_options(opwright, train, tmp_path, monkeypatch):
    options, run = ["--steps", 12, "--lr", 0.01], tmp_path / "model"
    expected = train(TEXT.encode(), *options, out="unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(
            Display, "show", lambda _, x: x["step"] == 4 and signal.raise_signal(signal.SIGINT)
        )
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        assert train(TEXT.encode(), *options, "--resume", fails=True) == 130
        signal.signal(signal.SIGINT, before)
    assert len(opwright("generate", run, "--tokens", 9)) == 11
    assert "Add --resume" in train(TEXT.encode(), fails=True)
    assert "with --width 64: it has 32" in train(
        TEXT.encode(), "--resume", "--width", 64, fails=True
    )
    assert "another text" in train(TEXT.encode() * 2, "--resume", fails=True)
    assert "another text" in train(TEXT.encode() + b"Z", "--resume", fails=True)
    (tmp_path / "text").write_text(TEXT, "utf-8")
    assert opwright("train", tmp_path / "text", "--out", run, "--resume") == expected
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


@pytest.mark.parametrize("ending", ["Ctrl-C", "crash"])
def test_a_finished_run_that_goes_on_speaks_with_its_newest_weights(
    train, tmp_path, monkeypatch, ending
):
    def show(_, record):
        if record["step"] == 7:
            raise OSError if ending == "crash" else KeyboardInterrupt

    run = tmp_path / "model"
    train(TEXT.encode())
    earlier = (run / "model.safetensors").read_bytes()
    monkeypatch.setattr(Display, "show", show)
    train(TEXT.encode(), "--resume", "--steps", 99, "--checkpoint-every", 2, fails=True)
    checkpoint, models = ow.load(run / "checkpoint.safetensors"), [GPT.from_pretrained(run)]
    (run / "model.safetensors").write_bytes(earlier)
    models.append(language.load(str(run))[0])
    assert checkpoint["step"] == 6
    for model in models:
        for name, weight in model.state_dict().items():
            assert_equal(weight, checkpoint["model"][name])


@pytest.mark.parametrize(
    ("encoding", "shown"), [("", "é語".encode()), ("latin-1", b"\xe9\\u8a9e")], ids=["C", "latin-1"]
)
def test_any_locale_can_print(train, tmp_path, encoding, shown):
    train(("é語" + TEXT).encode(), out="é")
    (tmp_path / "é.ctx").write_text('print["é語"]', "utf-8")
    (tmp_path / "bad.ctx").write_text("print[語]", "utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": encoding}

    def run(*args):
        command = [sys.executable, "-m", "opwright", *args]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | locale, capture_output=True)

    assert run("run", "é.ctx").stdout == shown + b"\n"
    assert run("generate", "é", "--prompt", "é語", "--tokens", "0").stdout == shown + b"\n"
    assert "語" in json.loads(run("check", "bad.ctx", "--json").stdout)["errors"][0]["message"]


@pytest.mark.parametrize(
    "source", [TEXT, "語ñ각" * 99, "word  \n\n  and\tmore " * 30], ids=range(3)
)
def test_where_a_long_text_is_cut_does_not_matter(source, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 7)
    saved = unicodedata.normalize("NFD", source).replace("\n", "\r\n")
    (tmp_path / "text").write_bytes(saved.encode("utf-8-sig"))
    pieces = list(text.pieces_of(tmp_path / "text"))
    assert "".join(pieces) == source and max(map(len, pieces)) < 50
    tokenizer = BPETokenizer.train(source, 280 if " " in source else 256)
    assert_equal(text.mapped_tokens(pieces, tokenizer, tmp_path), tokenizer.encode(source))


def test_a_text_can_come_through_a_pipe(opwright, train, tmp_path):
    reader, writer = os.pipe()
    os.write(writer, TEXT.encode())
    os.close(writer)
    piped = opwright(
        "train", f"/dev/fd/{reader}", "--out", tmp_path / "piped", *SMALL, "--steps", 3
    )
    os.close(reader)
    assert piped == train(TEXT.encode())


def test_files_as_people_save_them_train_alike(train, tmp_path):
    forms = [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")]
    forms.append(TEXT.replace("ñ", "n\N{COMBINING TILDE}").encode())
    for n, content in enumerate(forms):
        train(content, out=f"model {n}")
    assert len({path.read_bytes() for path in tmp_path.glob("model */model.safetensors")}) == 1


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "has 0 characters"),
        (b"short" * 10, [], "needs at least 201"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (b"\n\n" + "café ".encode("latin-1") * 99, [], "not UTF-8 (see line 3)"),
        ("plain ".encode("utf-16-le") * 99, [], "NUL bytes"),
        (TEXT.encode(), ["--heads", 5], "does not split into 5 heads"),
        (TEXT.encode(), ["--lr", 1e30], "Lower the learning rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_message(train, tmp_path, content, options, message):
    assert message in train(content, *options, fails=True)
    assert not list(tmp_path.glob("model/*.safetensors"))


def test_nothing_is_overwritten_and_bad_paths_are_named(opwright, train, tmp_path):
    train(TEXT.encode())
    path = tmp_path / "model" / "model.safetensors"
    saved, contents = path.read_bytes(), ow.load(path)
    assert "already holds a model" in train(TEXT.encode(), "--seed", 1, fails=True)
    assert path.read_bytes() == saved
    assert "nowhere" in opwright("train", tmp_path / "nowhere", "--out", tmp_path, fails=True)
    assert "holds no config.json" in opwright("generate", tmp_path, fails=True)
    assert "'Z' was not in" in opwright("generate", path.parent, "--prompt", "Z", fails=True)
    for damaged, message in [
        (saved[:-9], "damaged"),
        (saved[:-1] + bytes([saved[-1] ^ 1]), "fails its checksum"),
        (contents | {"format": 3}, "has format 3"),
        (contents | {"config": contents["config"] | {"layers": 10**9}}, "do not match"),
        ({"some": "state"}, "holds no GPT"),
    ]:
        path.write_bytes(damaged) if isinstance(damaged, bytes) else ow.save(damaged, path)
        assert message in opwright("generate", path.parent, fails=True)


def test_the_demo(opwright):
    output = opwright("demo", "--steps", 30)
    assert "ripple: 2 kernels" in output and output.count("times as fast") == 2
    assert float(output.partition("gradients differ by ")[2].partition(".")[0]) < 1e-5
    assert loss_in(output) < 3.6


def test_shakespeare_is_learned(opwright, shakespeare, tmp_path):
    # Knowing only how common each character is gives 3.35.
    assert loss_in(opwright("train", shakespeare, "--out", tmp_path, "--steps", 200)) < 2.6


def test_check_prints_a_blueprints_shapes_and_cost(opwright, tmp_path):
    path = Path(__file__).parents[1] / "fixtures" / "blueprint-format-1.json"
    printed = opwright("check", path, "--size", "time=3")
    assert re.search(r"rows +view.* float32\[3\*batch, 4\]", printed)
    cost = blueprint.load(path).cost(batch=32, time=3)
    assert f"20 parameters, {cost.flops:,} flops" in printed
    assert json.loads(opwright("check", path, "--json"))["shapes"]["result"] == ["batch*time", 2]
    assert opwright("check", path, "--draw", "graphviz").startswith("digraph")
    (tmp_path / "wrong.json").write_text(path.read_text().replace('"gains"]', '"gain"]'))
    message = opwright("check", tmp_path / "wrong.json", fails=True)
    assert message.endswith("Did you mean 'gains'? [dangling]")
