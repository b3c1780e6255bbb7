"""A setting applies, or is an error."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trainees
from helpers import assert_close, assert_equal, both_modes, normal

import opwright as ow
from opwright import blueprint, data, networks, nn, optim
from opwright.optim import lr_scheduler
from opwright.train import Trainer

ITEMS = data.TensorDataset(trainees.POINTS[:8], trainees.LABELS[:8])
SCHEDULES = {
    "none": lambda module, optimizer, length: None,
    "cosine": lambda module, optimizer, length: module.CosineAnnealingLR(optimizer, length),
    "sequence": lambda module, optimizer, length: module.SequentialLR(
        optimizer,
        [module.LinearLR(optimizer, 0.1, 1, 2), module.CosineAnnealingLR(optimizer, length)],
        [2],
    ),
}


def trainer(lr, schedule="none", length=8, **settings):
    ow.seed(0)
    model = nn.Linear(12, 5)
    optimizer = optim.SGD(model.parameters(), lr, **settings)
    scheduler = SCHEDULES[schedule](lr_scheduler, optimizer, length)
    return Trainer(model, optimizer, ow.cross_entropy, scheduler=scheduler)


@pytest.fixture
def rates(tmp_path, monkeypatch):
    monkeypatch.setattr("opwright.train.run.plot", lambda *_: None)

    def rates(trainee, steps):
        loader, options = data.DataLoader(ITEMS, 8), {"resume": True, "progress": False}
        history = trainee.fit(loader, loader, steps=steps, folder=tmp_path, **options)
        return [x["lr"] for x in history]

    return rates


def rates_in_pytorch(lr, schedule, length):
    optimizer, found = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr), []
    scheduler = SCHEDULES[schedule](torch.optim.lr_scheduler, optimizer, length)
    for _ in range(8):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if scheduler:
            scheduler.step()
    return found


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("lr", "length"), [(0.01, 8), (0.1, 20)])
def test_a_resumed_run_follows_a_new_rate_or_schedule(rates, schedule, lr, length):
    first = rates(trainer(0.1, schedule), 4)
    rates(trainer(lr, schedule, length), 6)
    found = rates(trainer(lr, schedule, length), 8)
    assert_close(found, first + rates_in_pytorch(lr, schedule, length)[4:], 1e-12)


def test_a_rate_that_is_set_between_two_runs_applies(rates):
    trainee = trainer(0.1, "cosine")
    rates(trainee, 2)
    assert_close(rates(trainee, 4), rates_in_pytorch(0.1, "cosine", 8)[:4], 1e-12)
    trainee.optimizer.param_groups[0]["lr"] = 0.003
    assert rates(trainee, 5)[-1] == 0.003


def test_a_plateau_keeps_its_rate_unless_a_new_one_is_given(rates):
    def watched(lr):
        trainee = trainer(lr)
        trainee.scheduler = lr_scheduler.ReduceLROnPlateau(trainee.optimizer, "max", 0.5, 0)
        return trainee

    rates(watched(0.1), 3)
    assert rates(watched(0.1), 4)[-1] == 0.025
    assert rates(watched(0.3), 5)[-1] == 0.3


def test_a_resumed_run_takes_other_new_settings(rates):
    rates(before := trainer(0.1), 1)
    rates(decayed := trainer(0.1, weight_decay=0.5), 2)
    start = before.model.weight.numpy().copy()
    before.fit(data.DataLoader(ITEMS, 8), steps=1, progress=False)
    assert_close(decayed.model.weight, before.model.weight.numpy() - 0.05 * start)


def test_a_checkpoint_without_settings_takes_a_new_rate(tmp_path):
    stored = Path(__file__).parent / "fixtures" / "checkpoint-format-1"
    folder = shutil.copytree(stored, tmp_path / "run")
    ow.seed(0)
    trainee = trainees.trainer(0.2, lr=0.5)
    trainee.fit(*trainees.loaders(8), steps=11, folder=folder, resume=True, progress=False)
    assert trainee.history[-1]["lr"] == pytest.approx(0.25 * (1 + np.cos(np.pi * 10 / 40)))


@both_modes
@pytest.mark.parametrize("name", ["ReLU", "SiLU", "LeakyReLU"])
def test_inplace_overwrites_the_input_as_in_pytorch(name, compiled):
    def run(layer, x):
        y = x * 2
        layer(y[1:])
        (y * y).sum().backward()
        return y.detach()

    ours, theirs = (xp.tensor(normal(3, 4), requires_grad=True) for xp in (ow, torch))
    layer = getattr(nn, name)(inplace=True)
    found = compiled(lambda x: run(layer, x))(ours)
    assert_close(found, run(getattr(torch.nn, name)(inplace=True), theirs))
    assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("array", [ow.tensor, np.array, torch.tensor])
def test_inplace_overwrites_any_array_that_can_change(array):
    x = array(normal(50))
    assert nn.ReLU(inplace=True)(x) is x
    assert_equal(x, np.maximum(normal(50), 0))
    x = array(np.ones(50, np.float32))
    assert nn.Dropout(inplace=True)(x) is x and set(x.tolist()) == {0, 2}


def test_a_model_with_inplace_layers_trains_and_converts_as_one_without():
    def results(inplace):
        ow.seed(0)
        layers = nn.Linear(12, 6), nn.BatchNorm1d(6), nn.ReLU(inplace), nn.Dropout(0.2, inplace)
        model = nn.Sequential(nn.LeakyReLU(0.1, inplace), *layers, nn.Linear(6, 5))
        for jit in (True, False):
            trainee = Trainer(model, optim.SGD(model.parameters(), 0.1), ow.cross_entropy, jit=jit)
            trainee.fit(data.DataLoader(ITEMS, 4), steps=2, accumulate=2, progress=False)
        blueprint.from_module(model.eval(), {"x": {"shape": ["batch", 12], "dtype": "float32"}})
        return model.to_torch()(torch.tensor(trainees.POINTS))

    assert_close(results(True), results(False))


def test_binary_focal_loss_leaves_out_ignored_targets():
    logits, targets = normal(4), np.array([1, -100, 0, 1])
    kept = targets >= 0
    assert_close(ow.focal_loss(logits, targets), ow.focal_loss(logits[kept], targets[kept]))


def fit(loader, **options):
    networks.NeuralNetwork([networks.Layer.dense(12, 5)]).fit(loader, **options)


def group(kind, **settings):
    kind([{"params": [ow.ones(1, requires_grad=True)], "name": "mine", **settings}])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LSTM(2, 2, dropout=0.5), "between its layers"),
        (lambda: nn.GroupNorm(2, 4, affine=False)(ow.ones((1, 6))), "needs 4 channels"),
        (lambda: nn.init.kaiming_normal_(ow.ones((2, 2)), 0.2, nonlinearity="relu"), "slope"),
        (lambda: ow.cross_entropy(normal(2), normal(2), ignore_index=0), "integer labels"),
        (lambda: group(optim.Adam, momentum=0.9), "Adam has no setting 'momentum'"),
        (lambda: group(optim.SGD, weight_decy=0.1), "no setting 'weight_decy'"),
        (lambda: group(optim.AdamW, decoupled_weight_decay=False), "always decoupled"),
        (lambda: trainer(0.1).fit(data.DataLoader(ITEMS), steps=1, notes=1), "need a folder"),
        (lambda: fit(data.DataLoader(ITEMS, 8), batch_size=2), "has its own"),
        (lambda: fit(data.DataLoader(ITEMS, 8, True), shuffle=False), "shuffles itself"),
    ],
)
def test_a_setting_that_cannot_apply_is_an_error(call, message):
    with pytest.raises(ow.Error, match=message):
        call()
