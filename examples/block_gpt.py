"""A GPT from the builder's reusable blocks, trained on a text.

python -m examples.block_gpt TEXT [--steps 300]
"""

import argparse
from pathlib import Path

import numpy as np

import opwright as ow
from opwright import optim
from opwright.blueprint import Model, NumpyBackend, compile, models

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 32, 32


def attention() -> Model:
    """It declares no shape. "batch" and "time" are those of the model that it ends up in."""
    block = Model()
    block |= models.Arange(start="time")(output="positions")
    for name in "qkv":
        block |= models.Linear(WIDTH, name=f"to_{name}")(input="input")
        block += models.Reshape(shape=["batch", "time", HEADS, -1])
        block += models.Permute(axes=[0, 2, 1, 3])(output=name)
    for name in "qk":
        block |= models.RotaryPosEmbedding()(left=name, right="positions", output=f"turned_{name}")
    block |= models.Attention(causal=True)(left="turned_q", right="turned_k", v="v")
    block += models.Permute(axes=[0, 2, 1, 3])
    block += models.Reshape(shape=["batch", "time", -1])
    block += models.Linear(WIDTH)(output="output")
    return block


def feed_forward() -> Model:
    block = Model()
    block += models.Linear(4 * WIDTH)(input="input")
    block += models.Gelu()
    block += models.Linear(WIDTH)(output="output")
    return block


def residual(inner: Model) -> Model:
    block = Model()
    block += models.LayerNorm()(input="input")
    block += inner
    block += models.Add()(right="input", output="output")
    return block


def gpt(vocabulary: int) -> Model:
    model = Model()
    model += models.Embedding(vocabulary, WIDTH)(input="ids")
    for _ in range(LAYERS):
        model += residual(attention())
        model += residual(feed_forward())
    model += models.LayerNorm()
    model += models.Linear(vocabulary)(output="scores")
    return model


def main(text: str, steps: int) -> float:
    """Gives the loss on the text's last tenth."""
    characters, ids = np.unique(list(text), return_inverse=True)
    model = gpt(len(characters))
    shapes, dtypes = {"ids": ["batch", "time"]}, {"ids": "int64"}
    print(compile(model, NumpyBackend(), shapes=shapes, dtypes=dtypes).shapes["scores"])

    # The same model as a module, for the library's optimizers.
    model.declare("ids", ["batch", "time"], "int64")
    ow.seed(0)
    module, rng = model.build(), np.random.default_rng(0)
    optimizer = optim.AdamW(module.parameters(), 5e-3)

    def loss(windows: ow.Tensor) -> ow.Tensor:
        scores = module(windows[:, :-1])
        return ow.cross_entropy(scores.reshape(-1, len(characters)), windows[:, 1:].reshape(-1))

    @ow.jit
    def step(windows: ow.Tensor) -> None:
        loss(windows).backward()
        optimizer.step()
        optimizer.zero_grad()

    def sample(part: np.ndarray, count: int) -> ow.Tensor:
        starts = rng.integers(len(part) - CONTEXT, size=(count, 1))
        return ow.tensor(part[starts + np.arange(CONTEXT + 1)])

    training, held_out = np.split(ids, [len(ids) * 9 // 10])
    for _ in range(steps):
        step(sample(training, BATCH))
    return loss(sample(held_out, 256)).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a GPT that is built from blocks.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    print(f"validation loss {main(options.text.read_text('utf-8-sig'), options.steps):.3f}")
