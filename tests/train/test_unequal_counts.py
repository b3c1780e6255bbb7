"""Many batches give the loss and the step of one large batch, which PyTorch computes."""

import numpy as np
import pytest
import torch
from helpers import assert_close, normal
from torch.nn import functional

import opwright as ow
from opwright import data, metrics, networks, nn, optim
from opwright.train import Trainer

POINTS, WEIGHTS = normal(11, 4), np.float32([0.2, 1, 3])
# In batches of 4: one with no label at all, and a short last one.
LABELS = np.array([0, 2, -100, 1, -100, -100, -100, -100, 2, -100, 2])


def masked(xp, y, t, guard=lambda n: n):
    return (y[:, 0] ** 2 * (t > 0)).sum() / guard((t > 0).sum())


def in_place(xp, y, t):
    total = xp.tensor(0.5)
    total += xp.cross_entropy(y, t)
    total -= masked(xp, y, t) / 3
    return total + xp.cross_entropy(2 * y, t).detach()


def several(xp, y, t):
    terms = [xp.cross_entropy(y, t), xp.cross_entropy(y * y, t, xp.tensor(WEIGHTS))]
    return xp.stack(terms).mean() + 0.1 * xp.mse_loss(y, y * 0) + y.mean(0).mean()


def fused(xp, y, t):
    def loss(y, t):
        return (
            0.3 * xp.cross_entropy(y, t) - masked(xp, y, t, lambda n: xp.clip(n, 1)) + abs(y).mean()
        )

    return (ow.primitive(loss) if xp is ow else loss)(y, t)


LOSSES = {
    "ignored": lambda xp, y, t: xp.cross_entropy(y, t),
    "weighted": lambda xp, y, t: xp.cross_entropy(
        y, t, xp.tensor(WEIGHTS * (WEIGHTS < 3)), label_smoothing=0.1
    ),
    "masked": masked,
    "chosen": lambda xp, y, t: xp.where((t > 0).any(), masked(xp, y, t), 0.0),
    "smoothed": lambda xp, y, t: masked(xp, y, t, lambda n: n + 0.5),
    "mean over mean": lambda xp, y, t: (y[:, 1] * (t > 0)).mean() / ((t > 0) * 1.0).mean(),
    "not a count": lambda xp, y, t: (
        (y.mean(0) * xp.tensor(WEIGHTS)).sum() / xp.tensor(WEIGHTS).sum()
    ),
    "in place": in_place,
    "several": several,
    "fused": fused,
    "recomputed": lambda xp, y, t: (ow.checkpoint(several) if xp is ow else several)(xp, y, t),
}


class Torch:
    def __getattr__(self, name):
        return getattr(functional if name in ("cross_entropy", "mse_loss") else torch, name)


def check(ours, theirs, jit, items=11, batch=4, **options):
    ow.seed(0)
    model, peer = nn.Linear(4, 3), torch.nn.Linear(4, 3)
    peer.load_state_dict({k: torch.tensor(x.numpy()) for k, x in model.state_dict().items()})
    expected = theirs(peer(torch.tensor(POINTS[:items])), torch.tensor(LABELS[:items]))
    expected.backward()
    trainer = Trainer(model, optim.SGD(model.parameters(), 1.0), ours, jit=jit, **options)
    loader = data.DataLoader(data.TensorDataset(POINTS[:items], LABELS[:items]), batch)
    scores = trainer.evaluate(loader)
    assert_close(scores["loss"], expected)
    (record,) = trainer.fit(loader, steps=1, accumulate=len(loader), progress=False)
    assert_close(record["loss"], expected)
    assert_close(model.weight, peer.weight - peer.weight.grad)
    return scores, peer


@pytest.mark.parametrize("jit", [True, False], ids=["jit", "eager"])
@pytest.mark.parametrize("name", LOSSES)
def test_batches_join_as_one(name, jit):
    loss = LOSSES[name]
    check(lambda y, t: loss(ow, y, t), lambda y, t: loss(Torch(), y, t), jit)


@pytest.mark.parametrize("jit", [True, False], ids=["jit", "eager"])
def test_a_batch_of_one_item_joins_too(jit):
    def loss(xp, y, t):
        each_item = (y * y).sum(1) / abs(y).sum(1)
        return fused(xp, y, t) + LOSSES["mean over mean"](xp, y, t) + each_item.mean()

    check(lambda y, t: loss(ow, y, t), lambda y, t: loss(Torch(), y, t), jit, batch=5)


def test_batches_of_one_shape_join_as_one():
    check(lambda y, t: several(ow, y, t), lambda y, t: several(Torch(), y, t), True, items=8)


def test_a_loss_that_branches_and_selects_joins_as_one():
    def loss(xp, y, t):
        if not (t > 0).any():
            return 0 * y.sum()
        return xp.l1_loss(y[t > 0], 0 * y[t > 0])

    check(lambda y, t: loss(ow, y, t), lambda y, t: loss(functional, y, t), False)


def test_metrics_leave_out_ignored_labels():
    scores = {"accuracy": metrics.accuracy}
    found, peer = check(ow.cross_entropy, functional.cross_entropy, True, metrics=scores)
    logits, kept = peer(torch.tensor(POINTS)).detach().numpy(), LABELS >= 0
    assert_close(found["accuracy"], (logits.argmax(-1) == LABELS)[kept].mean())
    for metric in (metrics.f1_score, metrics.confusion_matrix):
        assert_close(metric(logits, LABELS), metric(logits[kept], LABELS[kept]))


def test_a_networks_epoch_reports_the_mean_over_its_labels():
    network = networks.NeuralNetwork([networks.Layer.dense(4, 3, "linear")], "sgd")
    logits = torch.tensor(network(ow.tensor(POINTS)).numpy())
    (record,) = network.fit(
        POINTS, LABELS, epochs=1, learning_rate=0, batch_size=4, validation=(POINTS, LABELS)
    )
    expected = functional.cross_entropy(logits, torch.tensor(LABELS))
    assert_close([record["loss"], record["validation_loss"]], [expected, expected])
