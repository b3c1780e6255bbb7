"""The search: its genes against PyTorch, its breeding, its folder and its command."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import opwright as ow
from bench.torch_blueprints import Network
from opwright import blueprint, cli, search
from opwright.search import Gene, Genome, running
from opwright.search.evolution import Sieve
from opwright.search.genes import KINDS, Stage
from opwright.search.surrogate import most_promising

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(400, 4))
QUADRANTS = search.Task.split(POINTS, (POINTS[:, 0] * POINTS[:, 1] > 0))
IMAGES = search.Task.split(RNG.random((20, 2, 8, 8)), np.arange(20) % 3)
TEXT = search.Task.from_text("to be or not to be " * 20, window=6)
QUICK = {"steps": 60, "batch": 32, "flops": 3000}
JOURNAL = Path(__file__).parents[1] / "fixtures" / "search-format-1.json"


def test_every_gene_computes_what_pytorch_does():
    def first(stage, *kinds):
        chosen = kinds or [name for name, x in KINDS.items() if x.stage == stage]
        return [Gene(x, **{k: y[0] for k, y in KINDS[x].choices.items()}) for x in chosen]

    cells = [Gene("recurrence", cell=cell, width=8) for cell in ("gru", "lstm")]
    conv = Gene("conv2d", channels=4, taps=3, stride=1, norm=True, activation="gelu")
    layers = [x for x in first(Stage.SEQUENCE) if x.kind != "gated_halves"]
    genomes = [
        (IMAGES, [conv, *first(Stage.IMAGE), *first(0, "pool"), *first(Stage.VECTOR)]),
        (TEXT, [*first(Stage.EMBEDDING), *layers, *cells, *first(0, "gated_halves", "last")]),
    ]
    assert {x.kind for _, genes in genomes for x in genes} | {"flatten"} == KINDS.keys()
    for task, genes in genomes:
        ow.telemetry.reset()
        module = blueprint.load(document := Genome(genes).document(task)).build()
        peer = Network(document, {name: x.numpy() for name, x in module.state_dict().items()})
        x = task.train.inputs[:8]
        with ow.no_grad():
            expected = peer.scores(torch.tensor(x)).detach()
            np.testing.assert_allclose(module(x).numpy(), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def untrained(monkeypatch):
    """A candidate's loss is its distance from a model of three wide layers."""

    def score(genome, examples):
        widths = sorted(x.settings.get("width", 0) for x in genome.genes)[-3:]
        return search.Score(1 / (1 + sum(widths)), 0.5)

    module = blueprint.load(Genome([]).document(QUADRANTS)).build()
    monkeypatch.setattr(
        running, "trained", lambda genome, *_, **__: vars(module).update(genome=genome) or module
    )
    monkeypatch.setattr(running, "score", lambda module, x: score(module.genome, x))


def test_evolution_climbs_where_random_search_cannot(untrained):
    evolved, drawn = (
        search.run(QUADRANTS, candidates=34, evolve=x, start=[]) for x in (True, False)
    )
    assert str(evolved.trials[:20]) == str(drawn.trials[:20])
    assert evolved.best.validation.loss < drawn.best.validation.loss
    assert len({str(x.genome) for x in evolved.trials}) == 34
    assert max(x.flops for x in evolved.trials) <= 400_000


def test_a_resumed_search_is_the_unbroken_one(untrained, tmp_path):
    def interrupt(trials):
        if len(trials) == 21:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search.run(QUADRANTS, candidates=23, folder=tmp_path, progress=interrupt)
    counts = []
    settings = {"candidates": 23, "folder": tmp_path, "resume": True}
    resumed = search.run(QUADRANTS, progress=lambda x: counts.append(len(x)), **settings)
    assert counts == [22, 23]
    assert str(resumed.trials) == str(search.run(QUADRANTS, candidates=23).trials)
    before = (tmp_path / "search.json").read_bytes()
    for words, task, changes in [
        ("Resume, or choose", QUADRANTS, {"resume": False}),
        ("seed=0, not 1", QUADRANTS, {"seed": 1}),
        ("other data", search.Task.split(-POINTS, POINTS[:, 0] > 0), {}),
    ]:
        with pytest.raises(ow.Error, match=words):
            search.run(task, **settings | changes)
    assert (tmp_path / "search.json").read_bytes() == before


def test_a_stored_journal_opens(tmp_path):
    shutil.copy(JOURNAL, tmp_path / "search.json")
    settings, (diverged, second) = running.journal.read(tmp_path)
    assert (settings.flops, diverged.validation.loss) == (3000, math.inf)
    assert str(second.genome) == "hidden(32, True, relu) at rate 0.01"


def test_the_command_saves_a_model_that_has_its_test_accuracy(tmp_path):
    np.savez(tmp_path / "data.npz", inputs=POINTS, labels=POINTS[:, 0] * POINTS[:, 1] > 0)
    command = ["search", str(tmp_path / "data.npz"), "--out", str(out := tmp_path / "out")]
    options = [f"--{name}={x}" for name, x in QUICK.items()]
    assert "1/1" in CliRunner().invoke(cli.app, [*command, *options, "--candidates=1"]).stderr
    result = CliRunner().invoke(cli.app, [*command, "--resume", "--candidates=3"])
    assert result.exit_code == 0, result.exception
    assert "1/3" not in result.stderr
    module = blueprint.load(out / "blueprint.json").build().eval()
    module.load_state_dict(ow.load(out / "weights.safetensors"))
    inputs, labels = QUADRANTS.test
    accuracy = np.mean(module(inputs).detach().numpy().argmax(-1) == labels)
    assert accuracy > 0.8
    assert f"accuracy {accuracy:.2%}" in result.stdout
    assert len(json.loads((out / "search.json").read_text())["trials"]) == 3
    assert (out / "search.png").read_bytes().startswith(b"\x89PNG")


def test_a_score_is_the_mean_over_each_example_once():
    stream, (inputs, labels) = ow.get_rng_state(), QUADRANTS.train
    module = search.trained(Genome([]), QUADRANTS, steps=2, batch=4)
    assert ow.get_rng_state() == stream
    inputs, labels = np.concatenate([inputs] * 2), np.concatenate([labels, 1 - labels[::-1]])
    scores = torch.tensor(module(inputs).detach().numpy())
    expected = torch.nn.functional.cross_entropy(scores, torch.tensor(labels)).item()
    assert search.score(module, (inputs, labels)).loss == pytest.approx(expected)
    assert search.score(lambda x: module(x) / 0, (inputs, labels)) == (math.inf, 0)


def test_a_column_in_the_thousands_does_not_drown_the_others():
    salaries = POINTS * [1, 1000, 1, 1e-4] + [0, 50_000, 0, 0]
    task = search.Task.split(salaries, (POINTS[:, :1] + POINTS[:, 3:] > 0).astype(float))
    assert search.run(task, candidates=1, **QUICK).test.accuracy > 0.9
    assert QUADRANTS.scaling is None


def test_the_surrogate_prefers_what_has_done_well():
    def genome(activation, width):
        return Genome([Gene("hidden", width=width, norm=False, activation=activation)])

    trials = [
        search.Trial(genome(activation, width), 1000, search.Score(loss + width / 1e4, 0))
        for activation, loss in (("tanh", 2), ("gelu", 1))
        for width in (32, 48, 96, 128)
    ]
    children = [(genome(activation, 64), 1000) for activation in ("tanh", "gelu")]
    assert [most_promising(x, trials) for x in (children, children[::-1])] == [1, 0]


def test_the_sets_of_a_text_share_no_window():
    task = search.Task.from_text("".join(map(chr, range(100, 500))), window=4)
    assert task.train.labels.max() < task.validation.inputs.min()
    assert task.validation.labels.max() < task.test.inputs.min()
    assert (task.train.inputs[:, -1] + 1 == task.train.labels).all()


@pytest.mark.parametrize(("task", "count"), [(QUADRANTS, 1), (IMAGES, 4), (TEXT, 4)])
def test_the_usual_designs_fill_the_budget(task, count):
    models = [blueprint.load(x.document(task)) for x in Sieve(task, 100_000).usual()]
    assert [50_000 < x.cost(batch=2).flops / 2 <= 100_000 for x in models] == [True] * count


@pytest.mark.parametrize("task", [QUADRANTS, IMAGES, TEXT])
def test_breeding_keeps_a_genome_whole(task):
    rng = random.Random(0)
    genome = search.random_genome(task, rng)
    for _ in range(300):
        genome = search.mutant(
            search.crossed(genome, search.random_genome(task, rng), rng), task, rng
        )
        assert sum(x.stage == Stage.READOUT for x in genome.genes) == (task is not QUADRANTS)
        assert Genome.from_dict(genome.to_dict()).document(task) == genome.document(task)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("make pixels floats", lambda: search.Task.split(np.ones((20, 4, 4), np.uint8), [0] * 20)),
        ("whole labels", lambda: search.Task.split(POINTS, POINTS[:, 0])),
        ("not finite", lambda: search.Task.split(POINTS * 1e300, [0] * 400)),
        ("must be from 0", lambda: search.Task.split(POINTS, [-1] * 400)),
        ("two classes", lambda: search.Task.split(POINTS, [1] * 400)),
        ("numbered from 0", lambda: search.Task.split(POINTS, [0, 100_000] * 200)),
        ("running text", lambda: cli.searching.run(Path("table.csv"), Path("out"), 1, {}, False)),
        ("too few", lambda: search.Task.from_text("short")),
        ("'inputs' and 'labels'", lambda: search.Task.load(JOURNAL)),
        ("Raise that budget", lambda: search.run(TEXT, flops=1)),
        ("over the budget", lambda: search.run(QUADRANTS, flops=1, start=[Genome([])])),
        ("cannot read", lambda: Genome([Gene("flatten")]).document(QUADRANTS)),
    ],
)
def test_bad_input_is_named(words, call, monkeypatch):
    monkeypatch.setattr(search.evolution, "_MOST_REJECTIONS", 5)
    with pytest.raises(ow.Error, match=words):
        call()
