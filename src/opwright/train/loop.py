"""The training loop. Each step, from the forward pass to AdamW, is one compiled program."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import opwright as ow
from opwright import nn, optim
from opwright.errors import ArgumentError
from opwright.gpt import GPT
from opwright.train.text import Ids

_WARM_UP_STEPS = 100
_FINAL_RATE = 0.1
_VALIDATION_BATCH = 32


@dataclass(frozen=True)
class Recipe:
    steps: int = 2000
    batch: int = 12
    lr: float = 1e-3
    seed: int = 0

    def rate_factor(self, step: int) -> float:
        """A linear warm-up, then half a cosine down to a tenth."""
        warm_up = min(_WARM_UP_STEPS, self.steps // 10)
        if step < warm_up:
            return (step + 1) / warm_up
        progress = (step - warm_up) / (self.steps - warm_up)
        return _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2


def make_optimizer(model: GPT, lr: float) -> optim.AdamW:
    """Only matrices decay: a norm's gain should not be pulled toward zero."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return optim.AdamW(groups, lr=lr, betas=(0.9, 0.99))


def make_step(model: GPT, optimizer: optim.Optimizer) -> Callable[[Any, Any], Any]:
    @ow.jit
    def step(inputs: ow.Tensor, targets: ow.Tensor) -> Any:
        loss = ow.cross_entropy(model(inputs), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def train(model: GPT, ids: Ids, recipe: Recipe) -> Iterator[float]:
    """Takes one step for each loss that it yields."""
    optimizer = make_optimizer(model, recipe.lr)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, recipe.rate_factor)
    step = make_step(model.train(), optimizer)
    windows = np.lib.stride_tricks.sliding_window_view(ids, model.config.context + 1)
    random = np.random.default_rng(recipe.seed)
    for n in range(recipe.steps):
        batch = windows[random.integers(len(windows), size=recipe.batch)]
        loss = float(step(batch[:, :-1], batch[:, 1:]))
        if not math.isfinite(loss):
            raise ArgumentError(f"The loss became {loss} at step {n + 1}. Lower the learning rate.")
        schedule.step()
        yield loss


def validation_loss(model: GPT, ids: Ids) -> float:
    """The mean loss over all of `ids`, cut into whole windows that do not overlap."""

    @ow.jit
    @ow.no_grad()
    def total(batch: ow.Tensor) -> Any:
        return ow.cross_entropy(model(batch[:, :-1]), batch[:, 1:], reduction="sum")

    model.eval()
    context = model.config.context
    windows = np.lib.stride_tricks.sliding_window_view(ids, context + 1)[::context]
    starts = range(0, len(windows), _VALIDATION_BATCH)
    losses = (float(total(windows[n : n + _VALIDATION_BATCH])) for n in starts)
    return math.fsum(losses) / (len(windows) * context)
