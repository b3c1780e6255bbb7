"""A small transformer learns random sequences by heart, and recites each from its first token.

    python examples/memorise.py [PLOT.png]

The plot needs `pip install 'opwright[plot]'`.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import opwright as ow
from opwright import data, nn, optim
from opwright.train import Trainer

TOKENS, LENGTH, WIDTH, STEPS = 32, 24, 64, 300


class Transformer(nn.Module):
    def __init__(self) -> None:
        self.embed = nn.Sequential(nn.Embedding(TOKENS, WIDTH), nn.SinusoidalPositions(WIDTH))
        block = nn.TransformerEncoderLayer(WIDTH, 4, 128, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, nn.LayerNorm(WIDTH))
        self.output = nn.Linear(WIDTH, TOKENS)

    def forward(self, ids: ow.Tensor) -> ow.Tensor:
        return self.output(self.blocks(self.embed(ids), is_causal=True))


def recited(model: Transformer) -> np.ndarray:
    likeliest = ow.jit(lambda ids: model(ids).argmax(-1))
    ids = np.zeros((TOKENS, LENGTH + 1), np.int64)
    ids[:, 0] = range(TOKENS)
    for n in range(LENGTH):
        ids[:, n + 1] = likeliest(ids[:, :-1])[:, n]
    return ids


def main(plot: Path) -> float:
    ow.seed(0)
    sequences = np.random.default_rng(0).integers(TOKENS, size=(TOKENS, LENGTH + 1))
    sequences[:, 0] = range(TOKENS)
    model = Transformer()
    before = recited(model) == sequences
    trainer = Trainer(model, optim.AdamW(model.parameters(), 3e-3), ow.cross_entropy)
    loader = data.DataLoader(data.TensorDataset(sequences[:, :-1], sequences[:, 1:]), TOKENS)
    history = trainer.fit(loader, steps=STEPS)
    after = recited(model) == sequences
    print(f"{after.all(1).sum()} of {TOKENS} sequences recited without a mistake")

    figure = Figure((12, 4), layout="constrained")
    curve, *grids = figure.subplots(1, 3)
    curve.plot([record["loss"] for record in history])
    curve.set(xlabel="step", ylabel="loss", yscale="log")
    for axes, right, when in zip(grids, (before, after), ("before", "after"), strict=True):
        axes.imshow(right, cmap="RdYlGn", vmin=0, vmax=1, aspect="auto")
        axes.set(title=f"Right tokens (green) {when}", xlabel="position", ylabel="sequence")
    figure.savefig(plot)
    return after.mean()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "memorise.png"))
