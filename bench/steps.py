"""The training workloads: whole steps, optimizer included, from the same weights and data."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

import opwright as ow
from bench.contenders import PEERS, Run
from opwright import nn, optim
from opwright.cli.language import make_optimizer
from opwright.gpt import GPT, GPTConfig

RATE = 1e-3
MLP_WIDTHS = (784, 128, 64, 10)


def make_step(model: nn.Module, optimizer: optim.Optimizer, *, jit: bool = True) -> Any:
    def step(inputs: Any, targets: Any) -> Any:
        loss = ow.cross_entropy(model(inputs), targets)
        loss.backward()
        if isinstance(model, GPT):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return ow.jit(step) if jit else step


@dataclass(frozen=True)
class StepWorkload:
    title: str
    batch: int
    config: GPTConfig | None = None
    """None for the MLP."""
    jit: bool = True
    peers: tuple[str, ...] = tuple(PEERS)

    def model(self) -> nn.Module:
        ow.seed(0)
        if self.config:
            return GPT(self.config)
        layers = [x for pair in pairwise(MLP_WIDTHS) for x in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    def data(self) -> tuple[Any, Any]:
        random = np.random.default_rng(0)
        if self.config:
            inputs, targets = random.integers(65, size=(2, self.batch, self.config.context))
            return inputs, targets
        inputs = random.standard_normal((self.batch, MLP_WIDTHS[0]), np.float32)
        return inputs, random.integers(10, size=self.batch)

    @property
    def flops(self) -> float:
        if not (c := self.config):
            # The input needs no gradient.
            sizes = [math.prod(pair) for pair in pairwise(MLP_WIDTHS)]
            return self.batch * (6 * sum(sizes) - 2 * sizes[0])
        per_token = c.width * (c.layers * (12 * c.width + c.context) + c.vocab_size)
        return 6 * self.batch * c.context * per_token

    @property
    def bytes(self) -> int:
        """Adam reads four arrays of the parameters' size and writes three."""
        return 4 * 7 * sum(parameter.size for parameter in self.model().parameters())

    def reports(self) -> list[Any]:
        """Its kernels for a GPU."""
        return [ow.explain(self.step_on("cpu"), *self.data(), target="triton")]

    def prepare(self, contender: str, device: str = "cpu") -> Run:
        if contender == "opwright":
            step = self.step_on(device)
            inputs, targets = (ow.tensor(x, device=device) for x in self.data())
            return lambda: [step(inputs, targets)]
        weights = {name: value.numpy() for name, value in self.model().state_dict().items()}
        if contender == "jax":
            from bench import jax_models

            return jax_models.make_run(contender, self.config, weights, *self.data(), RATE)
        from bench import torch_models

        return torch_models.make_run(contender, self.config, weights, *self.data(), RATE, device)

    def step_on(self, device: str) -> Any:
        model = self.model().to(device)
        is_gpt = isinstance(model, GPT)
        optimizer = make_optimizer(model, RATE) if is_gpt else optim.Adam(model.parameters(), RATE)
        return make_step(model, optimizer, jit=self.jit)


WORKLOADS = {
    "mlp": StepWorkload("MLP step: 784-128-64-10, batch 64, Adam", 64),
    "gpt": StepWorkload(
        "GPT step: 4 layers, width 128, context 64, batch 12", 12, GPTConfig(vocab_size=65)
    ),
    "gpt6": StepWorkload(
        "GPT step: 6 layers, width 384, context 256, batch 4",
        4,
        GPTConfig(vocab_size=65, context=256, layers=6, heads=6, width=384),
    ),
}
WITHOUT_JIT = {
    "gpt-eager": replace(
        WORKLOADS["gpt"], title="GPT step: 4 layers, without `jit`", jit=False, peers=("eager",)
    )
}
