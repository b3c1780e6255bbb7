"""The examples learn what they claim to, and draw it."""

import pytest

from examples import genomes, memorise, search, toy_problems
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


def test_the_search_breeds_within_its_budget(mnist, picture, monkeypatch):
    monkeypatch.setattr(search, "POPULATION", 1)
    monkeypatch.setattr(search, "TOURNAMENT", 1)
    trials, baseline = search.main(mnist, picture, candidates=2, seed=0, steps=30)
    assert min(search.fittest(trials).test, baseline.test) > 0.5
    assert len({x.genome for x in trials}) == 2
    assert all(x.flops <= search.BUDGET for x in trials)


def test_the_search_can_write_every_gene():
    for kind, (_, settings) in (genomes.LAYERS | genomes.READOUTS).items():
        gene, flatten = genomes.Gene(kind, settings[0]), genomes.Gene("flatten")
        genome = (gene,) if kind in genomes.READOUTS else (gene, flatten)
        assert genomes.Sieve(10**9).admit(genome), kind
