"""One training script, for the tests that run it whole, killed, and in several processes."""

import os
from pathlib import Path

import numpy as np
from numpy.random import default_rng

import opwright as ow
from opwright import data, metrics, nn, optim
from opwright.train import Trainer

PYTHONPATH = os.pathsep.join(map(str, [Path(__file__).parent, Path(ow.__file__).parents[1]]))
"""For another process to find this file, and the Opwright that is under test."""
POINTS = default_rng(0).standard_normal((65, 12), np.float32)
LABELS = (POINTS @ default_rng(1).standard_normal((12, 5))).argmax(-1)


def loaders(batch):
    """49 to train on, so that an epoch ends with a batch of one."""
    training, validation = data.random_split(data.TensorDataset(POINTS, LABELS), [49, 16])
    return data.DataLoader(training, batch, shuffle=True), data.DataLoader(validation, batch)


def trainer(dropout=0.0, lr=0.02, **options):
    model = nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.Dropout(dropout), nn.Linear(20, 5))
    optimizer = optim.AdamW(model.parameters(), lr)
    defaults = {
        "scheduler": optim.lr_scheduler.CosineAnnealingLR(optimizer, 40),
        "max_grad_norm": 0.5,
    }
    scores = {"f1": metrics.f1_score}
    return Trainer(model, optimizer, ow.cross_entropy, metrics=scores, **defaults | options)


def train(folder=None, batch=8, dropout=0.0, precision="float32", on_step=None, **options):
    ow.seed(0)
    trainee = trainer(dropout, precision=precision)
    if on_step:

        class Watched(type(trainee.scheduler)):
            def step(self):
                super().step()
                on_step(self.last_epoch)

        trainee.scheduler.__class__ = Watched
    trainee.fit(*loaders(batch), folder=folder, **{"steps": 20, "progress": False} | options)
    return trainee


def partly_labelled_step(batch):
    """The second of two processes gets no label."""
    ow.seed(0)
    model, labels = nn.Linear(12, 5), np.where(np.arange(8) < 3, LABELS[:8], -100)
    trainer = Trainer(model, optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss())
    loader = data.DataLoader(data.TensorDataset(POINTS[:8], labels), batch)
    (record,) = trainer.fit(loader, loader, steps=1, progress=False)
    return [record["loss"], record["validation"]["loss"], *model.bias.tolist()]


def unsharded_step():
    """Every process sees all the data, so their number must not matter."""
    ow.seed(0)
    model, items = nn.Linear(2, 1), data.TensorDataset(ow.ones((4, 2)), ow.zeros((4, 1)))
    trainer = Trainer(model, optim.SGD(model.parameters(), 0.1), ow.mse_loss)
    history = trainer.fit(data.DataLoader(items, 4, shard=False), epochs=1, progress=False)
    return history[0]["loss"], model.bias.item()
