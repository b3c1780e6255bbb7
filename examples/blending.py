"""Blends two networks that were trained apart on MNIST, the digits of LeCun, Cortes and Burges.

    python examples/blending.py [FOLDER] [--plot PLOT.png]

Each is published to a temporary registry and imported again. The plot follows the straight line
between their weights, with and without aligning the hidden units. Without a folder of IDX files,
it downloads them. The plot needs `pip install 'opwright[plot]'`.
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import opwright as ow
from opwright import blending, data, metrics
from opwright.networks import Layer, NeuralNetwork
from opwright.registry import LayerRegistry

WIDTHS = (784, 256, 256, 256)
EPOCHS = 8
WEIGHTS = np.linspace(0, 1, 21)
CURVES = {"none": "naive", "weights": "aligned by weights", "activations": "aligned by activations"}


def trained(images: np.ndarray, labels: np.ndarray) -> NeuralNetwork:
    about = {"domain": "vision", "capabilities": ["digits"]}
    hidden = [Layer.dense(m, n, "relu", **about) for m, n in pairwise(WIDTHS)]
    network = NeuralNetwork([*hidden, Layer.dense(WIDTHS[-1], 10, "linear", **about)])
    network.fit(images, labels, epochs=EPOCHS)
    return network


def flattened(digits: data.MNIST) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (x.numpy() for x in digits.tensors)
    return images.reshape(len(images), -1), labels


def measured(network: NeuralNetwork, images: ow.Tensor, labels: ow.Tensor) -> tuple[float, float]:
    scores = network(images)
    return metrics.accuracy(scores, labels).item(), ow.cross_entropy(scores, labels).item()


def draw(curves: dict[str, np.ndarray], plot: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    figure.suptitle("Between two networks that were trained apart, on MNIST's test set")
    accuracy, loss = figure.subplots(1, 2, subplot_kw={"xlabel": "share of the second network"})
    accuracy.set(ylabel="accuracy (%)")
    loss.set(ylabel="cross-entropy")
    for name, curve in curves.items():
        accuracy.plot(WEIGHTS, 100 * curve[:, 0], ".-", label=CURVES[name])
        loss.plot(WEIGHTS, curve[:, 1], ".-")
    figure.legend(loc="outside lower center", ncols=len(curves))
    figure.savefig(plot)


def main(folder: Path | None, plot: Path) -> dict[str, np.ndarray]:
    ow.seed(0)
    (images, labels), test = (
        flattened(data.MNIST(folder, train, download=not folder)) for train in (True, False)
    )
    order = np.random.default_rng(0).permutation(len(images))
    spare, first, second = np.split(order, [len(order) // 10, len(order) * 11 // 20])
    validation, test = (images[spare], labels[spare]), [*map(ow.tensor, test)]

    with tempfile.TemporaryDirectory() as place:
        registry = LayerRegistry(place)
        for name, rows in ("first", first), ("second", second):
            entry = registry.register_layer(trained(images[rows], labels[rows]), name=name)
            print(f"Published {entry.id}")
        a, b = registry.import_layer("vision:first"), registry.import_layer("vision:second")
        blend = blending.blend_layers(a, b, data=validation)
        print(blend.blend_report)
        print(f"Published {registry.register_layer(blend, name='blend').id}")
    for name, network in ("first", a), ("second", b), ("blend", blend):
        print(f"Test accuracy of {name}: {measured(network, *test)[0]:.2%}")

    curves = {}
    for alignment, name in CURVES.items():
        ends = blending.align(a, b, alignment, samples=validation[0])
        points = [measured(blending.interpolate(*ends, x), *test) for x in WEIGHTS]
        curves[alignment] = np.array(points)
        print(f"Lowest test accuracy, {name}: {min(points)[0]:.2%}")
    draw(curves, plot)
    return curves


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Publish, import and blend two MNIST networks.")
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--plot", type=Path, default="blending.png")
    try:
        main(**vars(parser.parse_args()))
    except ow.Error as error:
        parser.exit(1, f"{error.message}\n")
