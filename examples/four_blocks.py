"""Four unusual blocks, each trained for a few seconds on a task that needs it.

python examples/four_blocks.py
"""

import math
from collections.abc import Callable

import opwright as ow
from opwright import nn, optim

BATCH, TIME, WIDTH = 64, 32, 24

Task = Callable[[], ow.Tensor]
"""Draws a batch, and gives the model's loss on it."""


def mlp(outputs: int = WIDTH) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, outputs))


def fnet() -> tuple[nn.Module, Task]:
    """A Fourier transform mixes the tokens. The task is to name a tone of random phase."""
    feed_forward, head = mlp(), nn.Linear(TIME * WIDTH, 8)

    def loss() -> ow.Tensor:
        pitch, phase = ow.randint(8, size=BATCH), 2 * math.pi * ow.rand(BATCH, 1, WIDTH)
        turns = (pitch[:, None, None] + 1) * ow.arange(TIME)[:, None] / TIME
        x = ow.sin(2 * math.pi * turns + phase)
        x = x + ow.fft(ow.fft(ow.layer_norm(x), norm="ortho"), axis=1, norm="ortho").real
        x = x + feed_forward(x)
        return ow.cross_entropy(head(x.reshape(BATCH, -1)), pitch)

    return nn.ModuleList([feed_forward, head]), loss


def lora() -> tuple[nn.Module, Task]:
    """An adapter of rank 2 learns what a frozen layer is missing."""
    frozen, adapter = ow.randn(WIDTH, WIDTH) / 5, nn.Module()
    adapter.a, adapter.b = nn.Parameter(ow.randn(WIDTH, 2) / 5), nn.Parameter(ow.zeros((2, WIDTH)))
    wanted = frozen + ow.randn(WIDTH, 2) @ ow.randn(2, WIDTH) / 5

    def loss() -> ow.Tensor:
        x = ow.randn(BATCH, WIDTH)
        return ow.mse_loss(ow.low_rank_matmul(x, adapter.a, adapter.b) @ frozen, x @ wanted)

    return adapter, loss


def dynamic_convolution() -> tuple[nn.Module, Task]:
    """Each token makes its own filter, and must copy the token one or three places back."""
    filters = nn.Linear(WIDTH, 4)

    def loss() -> ow.Tensor:
        x = ow.sign(ow.randn(BATCH, TIME, WIDTH))
        earlier = ow.pad(x, [(0, 0), (3, 0), (0, 0)])
        wanted = ow.where(x[..., :1] > 0, earlier[:, 2:-1], earlier[:, :-3])
        return ow.mse_loss(ow.dynamic_conv(x, ow.softmax(filters(x))), wanted)

    return filters, loss


def probe_driven_gate() -> tuple[nn.Module, Task]:
    """While the last step's gradient varies a lot, only a linear path runs. Then an MLP joins."""
    plain, rich = nn.Linear(WIDTH, 1), mlp(1)
    unrest = ow.telemetry.metric("prediction", "grad_variance")

    def loss() -> ow.Tensor:
        x = ow.randn(BATCH, WIDTH)
        y = ow.gate_by_metric(plain(x), plain(x) + rich(x), unrest, 1e-3)
        return ow.mse_loss(ow.telemetry_probe(y, "prediction"), 2 * x[:, :1] + abs(x[:, 1:2]))

    return nn.ModuleList([plain, rich]), loss


def train(model: nn.Module, task: Task, steps: int = 500) -> list[float]:
    optimizer = optim.Adam(model.parameters(), lr=0.01)

    @ow.jit
    def step() -> ow.Tensor:
        loss = task()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return [step().item() for _ in range(steps)]


BLOCKS = (fnet, lora, dynamic_convolution, probe_driven_gate)

if __name__ == "__main__":
    ow.seed(0)
    for block in BLOCKS:
        losses = train(*block())
        print(f"{block.__name__}: loss {losses[0]:.3f} -> {losses[-1]:.4f}")
