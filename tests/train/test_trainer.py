"""The trainer in one process: its arithmetic, its files, and how it ends."""

import json
import os
import shutil
import signal
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import trainees
from helpers import assert_close, assert_equal, run_python
from trainees import loaders, train, trainer

import opwright as ow
from opwright import data, nn, optim
from opwright.train import Trainer

TESTS = Path(__file__).parents[1]
Outputs = namedtuple("Outputs", "logits more")


def weights(trainee):
    return np.concatenate([x.numpy().ravel() for x in trainee.model.parameters()])


def files(folder):
    return {name: (folder / name).read_bytes() for name in ("checkpoint.safetensors", "log.jsonl")}


@pytest.mark.parametrize(("jit", "accumulate"), [(True, 1), (True, 2), (False, 4)])
def test_it_follows_a_plain_loop_in_pytorch(jit, accumulate):
    ow.seed(0)
    ours = trainer(jit=jit)
    xn = torch.nn
    model = xn.Sequential(xn.Linear(12, 20), xn.GELU(), xn.Identity(), xn.Linear(20, 5))
    model.load_state_dict({k: torch.tensor(x.numpy()) for k, x in ours.model.state_dict().items()})
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    points, labels = torch.tensor(trainees.POINTS), torch.tensor(trainees.LABELS)
    losses, checks = [], []
    for _ in range(5):
        for x, y in zip(points[:53].split(16), labels[:53].split(16), strict=True):
            optimizer.zero_grad()
            (loss := xn.functional.cross_entropy(model(x), y)).backward()
            xn.utils.clip_grad_norm_(model.parameters(), 0.5)
            losses.append((loss.item(), schedule.get_last_lr()[0]))
            optimizer.step()
            schedule.step()
        checks.append(xn.functional.cross_entropy(model(points[53:]), labels[53:]).item())

    parts = (data.TensorDataset(points[x], labels[x]) for x in (slice(53), slice(53, None)))
    training, validation = (
        data.DataLoader(x, n) for x, n in zip(parts, (16 // accumulate, 8), strict=True)
    )
    history = ours.fit(training, validation, epochs=5, accumulate=accumulate, progress=False)
    assert_close([(x["loss"], x["lr"]) for x in history], losses, 1e-5)
    assert_close([x["validation"]["loss"] for x in history[3::4]], checks, 1e-5)
    assert [x["epoch"] for x in history] == [1 + n // 4 for n in range(20)]
    f1 = trainees.metrics.f1_score(model(points[53:]), labels[53:])
    assert (
        ours.evaluate(validation)
        == history[-1]["validation"]
        == {"loss": pytest.approx(checks[-1], 1e-5), "f1": f1.item()}
    )


def test_a_run_leaves_a_log_a_plot_and_a_checkpoint(tmp_path, capsys):
    history = train(tmp_path, progress=True).history
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.safetensors", "log.jsonl", "loss.png"]
    assert list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())) == history
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    out, err = capsys.readouterr()
    assert not out and "step 20: loss" in err and "validation f1" in err
    before = files(tmp_path)
    for options, message in [
        ({}, "already holds a checkpoint"),
        ({"resume": True, "batch": 4}, "global_batch_size is 8 there and 4 here"),
        ({"resume": True, "accumulate": 2}, "it has accumulate=1"),
    ]:
        with pytest.raises(ow.Error, match=message):
            train(tmp_path, **options)
    assert train(tmp_path, resume=True).history == history and files(tmp_path) == before


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    folder = shutil.copytree(TESTS / "fixtures" / "checkpoint-format-1", tmp_path / "run")
    resumed = train(folder, dropout=0.2, resume=True)
    assert resumed.history[0]["step"] == 11
    assert_close(weights(resumed), weights(train(dropout=0.2)), 1e-5)


@pytest.mark.parametrize("options", ["", "precision='float16', accumulate=2, patience=9"])
def test_a_run_killed_at_any_line_resumes_bit_for_bit(tmp_path, options):
    """Each attempt is a forked child, which dies at a line of the trainer's or a writer's."""
    script = f"""
        import itertools, os, random, signal, sys, pathlib
        sys.modules["matplotlib"] = None
        import trainees

        def train(name):
            folder = pathlib.Path({str(tmp_path)!r}, name)
            trainees.train(folder, dropout=0.2, resume=True, checkpoint_every=3, {options})

        def die_at(number, places):
            lines = itertools.count()
            def watch(frame, event, _):
                if event == "line" and next(lines) == number:
                    os.kill(os.getpid(), signal.SIGKILL)
                return watch
            sys.settrace(lambda x, *_: watch if x.f_code.co_filename.endswith(places) else None)

        train("unbroken")
        random.seed(0)
        kinds = [
            (500, ("train/run.py", "train/step.py")),
            (110, ("opwright/files.py",)),
            (60, ("train/journal.py",)),
        ]
        checkpoint = pathlib.Path({str(tmp_path)!r}, "killed", "checkpoint.safetensors")
        for most, places in kinds * 4:
            number = random.randrange(most)  # Here, since a fork seeds `random` afresh.
            if os.fork() == 0:
                die_at(number, places)
                train("killed")
                os._exit(0)
            assert os.wait()[1] == signal.SIGKILL
            print(trainees.ow.load(checkpoint)["step"] if checkpoint.exists() else 0)
        train("killed")
    """
    steps_saved = run_python(script, PYTHONPATH=trainees.PYTHONPATH).split()
    assert len(set(steps_saved)) > 1, "the kills should fall on both sides of a checkpoint"
    assert files(tmp_path / "killed") == files(tmp_path / "unbroken")
    assert not list(tmp_path.glob("killed/.*"))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_an_interrupt_saves_after_a_whole_step(tmp_path, number, error):
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(error):
            train(
                tmp_path / "a",
                dropout=0.2,
                on_step=lambda n: n == 9 and signal.raise_signal(number),
            )
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert ow.load(tmp_path / "a" / "checkpoint.safetensors")["step"] == 10
    with (tmp_path / "a" / "log.jsonl").open("a") as log:
        log.write('{"step": 11, "lo')
    train(tmp_path / "a", dropout=0.2, resume=True)
    train(tmp_path / "b", dropout=0.2)
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.parametrize(
    ("poison", "message"),
    [
        (lambda y: y + np.inf, "The loss became nan at step 6"),
        (
            lambda y: y + ow.sqrt(y - y.detach()),
            "The parameter weight stopped being finite at step 6",
        ),
    ],
)
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(tmp_path, poison, message):
    def loss(y, is_poisoned):
        return ow.where(is_poisoned, poison(y), y).var()

    model = nn.Linear(12, 5)
    loader = data.DataLoader(data.TensorDataset(trainees.POINTS, np.arange(65)[:, None] == 42), 8)
    trainee = Trainer(model, optim.SGD(model.parameters()), loss)
    with pytest.raises(FloatingPointError, match=f"{message}.*still holds step 4"):
        trainee.fit(loader, steps=9, folder=tmp_path, checkpoint_every=2, progress=False)
    saved = ow.load(tmp_path / "checkpoint.safetensors")
    assert saved["step"] == 4 and np.isfinite(saved["model"]["weight"].numpy()).all()


def test_early_stopping_returns_to_the_best_weights_and_a_plateau_lowers_the_rate():
    ow.seed(0)
    trainee = trainer(lr=0.1, scheduler=None)
    trainee.scheduler = optim.lr_scheduler.ReduceLROnPlateau(trainee.optimizer, patience=1)
    training, validation = loaders(8)
    history = trainee.fit(training, validation, epochs=99, patience=4, progress=False)
    checks = [x["validation"]["loss"] for x in history if "validation" in x]
    assert len(checks) == np.argmin(checks) + 1 + 4 < 99
    assert trainee.evaluate(validation)["loss"] == min(checks)
    assert history[-1]["lr"] < 0.011


def test_validation_is_in_evaluation_mode_and_leaves_the_modes_alone():
    trainee, (training, validation) = trainer(dropout=0.2), loaders(8)
    trainee.model[0].eval()
    trainee.fit(training, validation, steps=2, progress=False)
    assert trainee.evaluate(validation) == trainee.evaluate(validation)
    assert [layer.training for layer in trainee.model] == [False, True, True, True]


def test_a_steps_draws_differ_and_follow_the_seed():
    def losses(seed):
        ow.seed(0)
        trainee = trainer(dropout=0.2, lr=0.0)
        loader = data.DataLoader(data.TensorDataset(trainees.POINTS[:8], trainees.LABELS[:8]), 8)
        ow.seed(seed)
        return [x["loss"] for x in trainee.fit(loader, steps=3, progress=False)]

    assert_equal(losses(1), losses(1))
    assert len({*losses(1), *losses(2)}) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either epochs= or steps="),
        ({"steps": 0}, "steps must be a whole number above 0"),
        ({"steps": 1, "resume": True}, "need a folder"),
        ({"steps": 1, "patience": 1}, "need validation data"),
        ({"steps": 1, "validation": [1]}, "must be a DataLoader"),
        ({"steps": 1, "validation": data.DataLoader([])}, "has no batches"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ow.Error, match=message):
        trainer().fit(loaders(8)[0], **options)


def plain(model, loss=ow.cross_entropy, more=(), **options):
    return Trainer(model, optim.SGD([*model.parameters(), *more], 0.1), loss, **options)


def test_evaluation_covers_a_loader_and_leaves_its_place_alone():
    trainee, (loader, _) = trainer(dropout=0.2), loaders(8)
    whole = trainee.evaluate(loader)
    loader.load_state_dict(place := loader.state_dict() | {"batches": 3})
    assert trainee.evaluate(loader) == whole and loader.state_dict() == place

    def losses(shares_a_loader):
        ow.seed(0)
        trainee, (training, validation) = trainer(dropout=0.2), loaders(8)
        validation = training if shares_a_loader else validation
        history = trainee.fit(training, validation, steps=9, validate_every=3, progress=False)
        return [x["loss"] for x in history]

    assert losses(True) == losses(False)


def test_what_follows_a_run_is_the_same_if_the_run_was_already_over(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)

    def afterwards():
        ow.seed(0)
        trainee, (loader, _) = trainer(dropout=0.2), loaders(8)
        trainee.fit(loader, steps=3, folder=tmp_path, resume=True, progress=False)
        return ow.rand(2).tolist(), [labels.tolist() for _, labels in loader]

    assert afterwards() == afterwards()


def test_metrics_see_each_part_of_the_outputs_joined():
    class Parts(nn.Linear):
        def forward(self, x):
            return Outputs(y := super().forward(x), {"size": y.mean(), "none": None})

    def looks(outputs, targets):
        assert_close(outputs.logits, model(ow.tensor(trainees.POINTS[:16])).logits)
        assert outputs.more["size"].shape == (2,) and outputs.more["none"] is None
        return len(targets)

    model = Parts(12, 5)
    trainee = plain(model, lambda y, t: ow.cross_entropy(y.logits, t), metrics={"items": looks})
    items = data.TensorDataset(trainees.POINTS[:16], trainees.LABELS[:16])
    assert trainee.evaluate(data.DataLoader(items, 8))["items"] == 16
    ragged = data.DataLoader([(np.arange(n), np.arange(n)) for n in (2, 3)])
    with pytest.raises(ow.ShapeError, match=r"shapes \(1, 2, 3\) and \(1, 3, 3\)"):
        plain(nn.Embedding(3, 3), metrics={"items": looks}).evaluate(ragged)


def test_a_buffer_that_diverges_spoils_no_checkpoint(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 5))
    model.register_buffer("mask", ow.full(2, -np.inf))
    points = np.where(np.arange(64)[:, None] == 20, 1e30, trainees.POINTS[:64])
    loader = data.DataLoader(data.TensorDataset(points, trainees.LABELS[:64]), 8)
    with pytest.raises(FloatingPointError, match=r"buffer 0\.running_var .*still holds step 2"):
        plain(model).fit(loader, steps=4, folder=tmp_path, checkpoint_every=1, progress=False)


def test_what_a_checkpoint_cannot_hold_is_refused_before_the_first_step(tmp_path):
    loose = [ow.ones((), requires_grad=True)]
    for more, notes, message in [(loose, None, "not in the model"), ((), tmp_path, "notes")]:
        trainee = plain(nn.Linear(12, 5), more=more)
        with pytest.raises(ow.Error, match=message):
            trainee.fit(loaders(8)[0], steps=1, folder=tmp_path, notes=notes)
        assert not trainee.history
