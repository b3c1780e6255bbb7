"""Predicts where five charged particles go, with a Clifford network and with an MLP of its size.

    python examples/n_body.py [PLOT.png]

The systems are flattened along one axis. Both models are tested on new ones, as they come and
after a random rotation. The plot needs `pip install 'opwright[plot]'`.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import opwright as ow
from opwright import nn, optim
from opwright.clifford import Layer

BODIES, FEATURES, BATCH = 5, 24, 64
DURATION, TICKS, SOFTENING = 0.5, 50, 0.3


def simulate(count: int, random: np.random.Generator) -> list[np.ndarray]:
    """Charges, positions and velocities, and how far the forces take each body off its line."""
    charge = random.choice([-1.0, 1.0], (count, BODIES, 1))
    start, velocity = random.standard_normal((2, count, BODIES, 3)) * [1, 1, 0.3]
    x, v, tick = start.copy(), velocity / 2, DURATION / TICKS
    for _ in range(TICKS):
        x += v * tick / 2
        apart = x[:, :, None] - x[:, None]
        falloff = ((apart**2).sum(-1, keepdims=True) + SOFTENING) ** -1.5
        v += charge * (charge[:, None] * apart * falloff).sum(2) * tick
        x += v * tick / 2
    drift = (x - start - velocity / 2 * DURATION) / DURATION**2
    return [array.astype(np.float32) for array in (charge, start, velocity / 2, drift)]


def rotated(systems: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
    charge, *vectors = systems
    turns = np.linalg.qr(random.standard_normal((len(charge), 3, 3)))[0]
    turns *= np.linalg.det(turns)[:, None, None]
    return [charge, *((x @ turns).astype(np.float32) for x in vectors)]


def pairs(charge: ow.Tensor, x: ow.Tensor, v: ow.Tensor) -> list[ow.Tensor]:
    """What both models see of each body and each other one: a scalar and two vectors."""
    others = [ow.stack([ow.roll(y, n, 1) for n in range(1, BODIES)], 2) for y in (charge, x, v)]
    return [charge[:, :, None] * others[0], x[:, :, None] - others[1], v[:, :, None] - others[2]]


class Equivariant(nn.Module):
    def __init__(self) -> None:
        self.scalars, self.vectors = nn.Linear(1, FEATURES), nn.Linear(2, FEATURES, bias=False)
        self.layers = nn.ModuleList(Layer(FEATURES, 3) for _ in range(3))
        self.out = nn.Linear(FEATURES, 1, bias=False)

    def forward(self, *system: ow.Tensor) -> ow.Tensor:
        charges, apart, closing = (y.reshape(-1, y.shape[-1]).T for y in pairs(*system))
        vectors = self.vectors(ow.stack([apart, closing], -1))
        x = ow.concat(
            [self.scalars(charges[..., None]), vectors, ow.zeros((4, *vectors.shape[1:]))]
        )
        for layer in self.layers:
            x = x + layer(x)
        return self.out(x[1:4]).reshape(3, -1, BODIES, BODIES - 1).sum(-1).permute(1, 2, 0)


class Plain(nn.Module):
    def __init__(self, width: int = 63) -> None:
        hidden = (part for _ in range(2) for part in (nn.Linear(width, width), nn.GELU()))
        self.layers = nn.Sequential(nn.Linear(7, width), nn.GELU(), *hidden, nn.Linear(width, 3))

    def forward(self, *system: ow.Tensor) -> ow.Tensor:
        return self.layers(ow.concat(pairs(*system), -1)).sum(2)


@dataclass
class Scores:
    name: str
    parameters: int
    steps: list[int] = field(default_factory=list)
    upright: list[float] = field(default_factory=list)
    rotated: list[float] = field(default_factory=list)


def train(model: nn.Module, steps: int) -> Scores:
    random = np.random.default_rng(0)
    training, test = simulate(3000, random), simulate(4 * BATCH, random)
    turned = rotated(test, random)
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (steps + 1))

    @ow.jit
    def error(*arrays: ow.Tensor) -> ow.Tensor:
        return ow.mse_loss(model(*arrays[:3]), arrays[3])

    @ow.jit
    def step(*arrays: ow.Tensor) -> None:
        error(*arrays).backward()
        optimizer.step()
        optimizer.zero_grad()

    scores = Scores(type(model).__name__, sum(x.size for x in model.parameters()))
    for done in range(1, steps + 1):
        chosen = random.integers(0, len(training[0]), BATCH)
        step(*(array[chosen] for array in training))
        schedule.step()
        if done % (steps // 20) == 0:
            scores.steps.append(done)
            with ow.no_grad():
                scores.upright.append(error(*test).item())
                scores.rotated.append(error(*turned).item())
    return scores


def main(plot: Path, steps: int = 2000) -> list[Scores]:
    ow.seed(0)
    results, figure = [train(model, steps) for model in (Equivariant(), Plain())], Figure()
    axes = figure.add_subplot(xlabel="training step", ylabel="mean squared error", yscale="log")
    for scores, colour in zip(results, ("C0", "C1"), strict=True):
        axes.plot(scores.steps, scores.rotated, colour, label=f"{scores.name}, rotated")
        axes.plot(scores.steps, scores.upright, f"{colour}:", label=f"{scores.name}, upright")
        errors = f"{scores.upright[-1]:.5f} upright, {scores.rotated[-1]:.5f} rotated"
        print(f"{scores.name}: {scores.parameters} parameters, error {errors}")
    axes.legend()
    figure.savefig(plot)
    return results


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "n_body.png"))
