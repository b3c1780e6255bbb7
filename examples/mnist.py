"""Trains an MLP on MNIST, the digits of LeCun, Cortes and Burges, and draws its confusion matrix.

    python examples/mnist.py [FOLDER] [--plot PLOT.png]

Without a folder of IDX files, it downloads them. The plot needs `pip install 'opwright[plot]'`.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import opwright as ow
from opwright import data, metrics, nn, optim
from opwright.train import Trainer

STEPS = 3200


class Jitter(nn.Module):
    def forward(self, images: ow.Tensor) -> ow.Tensor:
        return data.random_shift(images, 2) if self.training else images


def draw(counts: np.ndarray, title: str, plot: Path) -> None:
    figure = Figure((6, 6), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="predicted", ylabel="true")
    axes.set(xticks=range(10), yticks=range(10))
    axes.imshow(np.log1p(counts), cmap="Blues")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if row == column else "black"
        axes.text(column, row, count, ha="center", va="center", color=colour)
    figure.savefig(plot)


def main(folder: Path | None, plot: Path) -> float:
    ow.seed(0)
    training, test = (data.MNIST(folder, train, download=not folder) for train in (True, False))
    layers = [nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)]
    model = nn.Sequential(Jitter(), nn.Flatten(), *layers)
    images, labels = test.tensors
    print(nn.summary(model, images[:64]))

    optimizer = optim.Adam(model.parameters(), 2e-3)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    trainer = Trainer(model, optimizer, ow.cross_entropy, scheduler=schedule)
    trainer.fit(data.DataLoader(training, 64, shuffle=True), steps=STEPS)

    scores = model.eval()(images)
    accuracy = metrics.accuracy(scores, labels).item()
    print(title := f"Test accuracy {accuracy:.2%}, F1 {metrics.f1_score(scores, labels):.4f}")
    draw(metrics.confusion_matrix(scores, labels).numpy(), title, plot)
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train an MLP on MNIST.")
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--plot", type=Path, default="mnist.png")
    try:
        main(**vars(parser.parse_args()))
    except ow.Error as error:
        parser.exit(1, f"{error.message}\n")
