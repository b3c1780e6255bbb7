"""Cortex's builtins for the clock, files, numbers in text and MNIST."""

import time
from pathlib import Path

import numpy as np
import pytest

from opwright.cortex import CortexError, Interpreter, check

EXAMPLE = Path(__file__).parents[2] / "examples" / "mnist.ctx"


def run(program, **variables):
    return Interpreter(variables).run(program)


def test_time_and_env_read_the_present(monkeypatch):
    assert time.time() <= run("time[]") <= time.time()
    monkeypatch.setenv("CORTEX_SET", "a")
    assert run('[env["CORTEX_SET"], env["CORTEX_UNSET"]]') == ["a", None]


@pytest.mark.parametrize(
    "call",
    ["time[]", 'env["A"]', 'read_text["a"]', 'read_lines["a"]', 'mnist["a"]', 'load_exported["a"]'],
)
def test_jit_refuses_what_it_would_freeze(call):
    with pytest.raises(CortexError, match="only once"):
        run(f"func f[x] | {call}; return x ^; jit[f][ones[1]]")


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("café\n\n2\n".encode(), "utf-8"),
        ("\ufeffcafé\r\n\r\n2".encode(), "utf-8"),
        ("cafe\u0301\r\r2\r".encode(), "utf-8"),
        ("café\n\n2".encode("utf-16"), "utf-16"),
    ],
)
def test_lines_are_the_same_however_the_file_was_saved(tmp_path, content, encoding):
    (path := tmp_path / "a.txt").write_bytes(content)
    assert run("read_lines[path, encoding: e]", path=path, e=encoding) == ["café", "", "2"]


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    (tmp_path / "old").write_bytes("café".encode("cp1252"))
    for name, message in ("old", "0xe9.*Name its encoding"), ("absent", "No such file"):
        with pytest.raises(CortexError, match=message):
            run("read_text[path]", path=tmp_path / name)


def test_numbers_are_parsed_or_refused():
    for text, value in {" 12\t": 12, "-.5": -0.5, "+3E-2": 0.03, "\N{MINUS SIGN}7.": -7}.items():
        assert run("parse_number[text]", text=text) == value
    for text in "", "1,5", "1_0", "1 000", "nan", "5%", "1e999":
        with pytest.raises(CortexError, match=r"not a number|too large"):
            run("parse_number[text]", text=text)


def test_flatten_and_accuracy_take_cortexs_own_values():
    assert run('flatten[[[1, [2]], [], "a"]]') == [1, 2, "a"]
    assert run("flatten[ones[2, 3, 4], 1].shape") == [2, 12]
    assert run("accuracy[[[1, 2], [3, 1], [0, 1], [0, 1]], [1, 0, 0, -100]]") == 2 / 3
    assert run("accuracy[arange[10] * 0, tensor[0..10] == 3]").item() == 0.9


def test_mnist_gives_the_bytes_of_its_files_over_255(tmp_path):
    pixels = np.arange(784).astype(np.uint8)
    header = np.array([2051, 1, 28, 28], ">i4").tobytes()
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(np.array([2049, 1], ">i4").tobytes() + b"\7")
    images, labels = run("mnist[folder, train: false]", folder=tmp_path)
    np.testing.assert_allclose(images.numpy(), pixels.reshape(1, 28, 28) / 255, rtol=1e-15)
    assert labels.tolist() == [7]


def test_the_mnist_example_has_no_mistake():
    assert check(EXAMPLE) == []


def test_the_mnist_example_passes_92_percent(mnist, monkeypatch):
    monkeypatch.setenv("MNIST", str(mnist))
    (cortex := Interpreter()).run(EXAMPLE)
    assert cortex["score"] > 0.92
