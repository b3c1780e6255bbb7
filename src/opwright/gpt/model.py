"""The transformer. Its parameters have GPT-2's names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import opwright as ow
from opwright import nn

Activation = Callable[[Any], Any]
_INITIAL_SCALE = 0.02


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    vocab_size: int
    context: int = 64
    layers: int = 4
    heads: int = 4
    width: int = 128
    bias: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context", "layers", "heads", "width"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ow.ShapeError(f"A GPT's {name} must be a positive integer, not {value!r}.")
        if self.width % self.heads:
            raise ow.ShapeError(f"A width of {self.width} does not split into {self.heads} heads.")


def _linear(config: GPTConfig, inputs: int, outputs: int, *, residual: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, config.bias)
    # Each layer adds twice to the residual stream, whose variance should not grow with depth.
    nn.init.normal_(
        layer.weight, std=_INITIAL_SCALE / math.sqrt(2 * config.layers if residual else 1)
    )
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class _SelfAttention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        self.config = config
        self.c_attn = _linear(config, config.width, 3 * config.width)
        self.c_proj = _linear(config, config.width, config.width, residual=True)

    def forward(self, x: ow.Tensor) -> Any:
        batch, time, width = x.shape
        q, k, v = (
            part.reshape(batch, time, self.config.heads, -1).swapaxes(1, 2)  # (B, heads, T, d)
            for part in ow.split(self.c_attn(x), 3, axis=-1)
        )
        mixed = ow.attention(q, k, v, causal=True, dropout=self.config.dropout * self.training)
        return self.c_proj(mixed.swapaxes(1, 2).reshape(batch, time, width))


class _FeedForward(nn.Module):
    def __init__(self, config: GPTConfig, activation: Activation) -> None:
        self.c_fc = _linear(config, config.width, 4 * config.width)
        self.c_proj = _linear(config, 4 * config.width, config.width, residual=True)
        self.activation = activation

    def forward(self, x: ow.Tensor) -> Any:
        return self.c_proj(self.activation(self.c_fc(x)))


class _Block(nn.Module):
    def __init__(self, config: GPTConfig, activation: Activation) -> None:
        self.ln_1 = nn.LayerNorm(config.width, bias=config.bias)
        self.attn = _SelfAttention(config)
        self.ln_2 = nn.LayerNorm(config.width, bias=config.bias)
        self.mlp = _FeedForward(config, activation)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: ow.Tensor) -> Any:
        x = x + self.drop(self.attn(self.ln_1(x)))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(nn.Module):
    """Maps token ids (batch, time) to logits (batch, time, vocab_size) for each next token.

    The output layer shares the token table. `activation` is any function of one tensor.
    """

    def __init__(self, config: GPTConfig, activation: Activation = ow.gelu) -> None:
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.width)
        self.wpe = nn.Embedding(config.context, config.width)
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(_Block(config, activation) for _ in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width, bias=config.bias)
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=_INITIAL_SCALE)

    def forward(self, ids: Any) -> Any:
        if ids.ndim != 2 or not 0 < ids.shape[1] <= self.config.context:
            raise ow.ShapeError(
                f"GPT needs ids of shape (batch, time) with time from 1 to {self.config.context}, "
                f"not {ids.shape}."
            )
        x = self.drop(self.wte(ids) + self.wpe.weight[: ids.shape[1]])
        for block in self.h:
            x = block(x)
        return ow.linear(self.ln_f(x), self.wte.weight)
