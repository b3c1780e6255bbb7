"""XOR, two moons and a sine, each learned by a small MLP and drawn.

    python examples/toy_problems.py [PLOT.png]

The plot needs `pip install 'opwright[plot]'`.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import opwright as ow
from opwright import data, metrics, nn, optim
from opwright.train import Trainer


def fitted(x: np.ndarray, y: np.ndarray, loss: nn.Module, steps: int) -> nn.Module:
    hidden = [nn.Linear(x.shape[1], 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()]
    model = nn.Sequential(*hidden, nn.Linear(32, 1), nn.Flatten(0))
    optimizer = optim.Adam(model.parameters(), 0.02)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    loader = data.DataLoader(data.TensorDataset(np.float32(x), np.float32(y)), 64, shuffle=True)
    Trainer(model, optimizer, loss, scheduler=schedule).fit(loader, steps=steps, progress=False)
    return model


def draw_boundary(axes: Axes, model: nn.Module, points: np.ndarray, labels: np.ndarray) -> None:
    grid = np.meshgrid(*np.linspace(points.min(0) - 0.4, points.max(0) + 0.4, 200, dtype="f").T)
    chance = ow.sigmoid(model(np.stack(grid, -1))).numpy().reshape(200, 200)
    axes.contourf(*grid, chance, 20, cmap="RdBu", alpha=0.5)
    axes.contour(*grid, chance, [0.5], colors="black")
    axes.scatter(*points.T, c=labels, cmap="RdBu", edgecolors="white")


def xor(axes: Axes) -> float:
    points, labels = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
    model = fitted(points, labels, nn.BCEWithLogitsLoss(), 200)
    draw_boundary(axes, model, points, labels)
    return metrics.accuracy(model(points) > 0, labels).item()


def two_moons(axes: Axes) -> float:
    random = np.random.default_rng(0)
    labels, angles = random.integers(2, size=1000), random.uniform(0, np.pi, 1000)
    arcs = np.stack([np.cos(angles) - 0.5, np.sin(angles) - 0.25], -1) * (1 - 2 * labels[:, None])
    points = np.float32(arcs + random.normal(0, 0.12, arcs.shape))
    model = fitted(points[:500], labels[:500], nn.BCEWithLogitsLoss(), 400)
    draw_boundary(axes, model, points[500:], labels[500:])
    return metrics.accuracy(model(points[500:]) > 0, labels[500:]).item()


def sine(axes: Axes) -> float:
    random = np.random.default_rng(0)
    x = random.uniform(-6, 6, 512)
    y = np.sin(x) + random.normal(0, 0.1, x.shape)
    model = fitted(x[:, None], y, nn.MSELoss(), 1500)
    line = np.linspace(-6, 6, 200, dtype="f")
    fit = model(line[:, None])
    axes.plot(x, y, ".", color="silver")
    axes.plot(line, fit)
    return metrics.root_mean_squared_error(fit, np.sin(line)).item()


def main(plot: Path) -> list[float]:
    ow.seed(0)
    problems = {"XOR: accuracy": xor, "Two moons: test accuracy": two_moons, "Sine: RMSE": sine}
    figure, scores = Figure((13, 4), layout="constrained"), []
    for axes, (title, problem) in zip(figure.subplots(1, 3), problems.items(), strict=True):
        scores.append(problem(axes))
        print(axes.set_title(f"{title} {scores[-1]:.3f}").get_text())
    figure.savefig(plot)
    return scores


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "toy_problems.png"))
