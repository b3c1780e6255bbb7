"""The examples learn what they claim to, and draw it."""

import pytest

from examples import block_gpt, memorise, toy_problems
from examples import mnist as digits


@pytest.fixture
def picture(tmp_path):
    yield tmp_path / "plot.png"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_xor_two_moons_and_a_sine(picture):
    xor, moons, sine = toy_problems.main(picture)
    assert xor == 1 and moons > 0.98 and sine < 0.05


def test_mnist_passes_95_percent(mnist, picture):
    assert digits.main(mnist, picture) > 0.95


def test_a_transformer_memorises_sequences(picture):
    assert memorise.main(picture) == 1


def test_a_gpt_of_nested_blocks_learns_a_text():
    assert block_gpt.main("the quick brown fox jumps over the lazy dog. " * 20, steps=40) < 0.5
