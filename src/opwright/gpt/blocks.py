"""The transformer's block. Its parameters have GPT-2's names."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import opwright as ow
from opwright import nn
from opwright.gpt.config import GPTConfig

Activation = Callable[[Any], Any]
INITIAL_SCALE = 0.02


class Memory(NamedTuple):
    """One block's keys and values so far, each (batch, heads, capacity, d) and zero after those."""

    keys: ow.Tensor
    values: ow.Tensor
    positions: ow.Tensor
    """Those of the new tokens."""
    is_real: ow.Tensor
    """Which of the new tokens are not padding."""

    def attend(self, q: ow.Tensor, k: ow.Tensor, v: ow.Tensor, **options: Any) -> Any:
        # Adding to zeros touches only the new rows, where an assignment would rewrite them all.
        for held, new in ((self.keys, k), (self.values, v)):
            new = ow.where(self.is_real[:, None], new, 0)
            held.copy_(ow.scatter_add(held, self.positions, new, axis=2))
        visible = ow.arange(self.keys.shape[2]) <= self.positions[:, None]
        return ow.attention(q, self.keys, self.values, visible, **options)


def dropout_rate(config: GPTConfig, own: float | None) -> float:
    return config.dropout if own is None else own


def _linear(config: GPTConfig, inputs: int, outputs: int, *, residual: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, config.bias)
    # Each layer adds twice to the residual stream, whose variance should not grow with depth.
    nn.init.normal_(
        layer.weight, std=INITIAL_SCALE / math.sqrt(2 * config.layers if residual else 1)
    )
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class _SelfAttention(nn.Module):
    def __init__(self, config: GPTConfig, index: int) -> None:
        self.config = config
        self._dropout = dropout_rate(config, config.attention_dropout)
        self._scale = (config.width // config.heads) ** -0.5 if config.scale_by_head_width else 1.0
        if config.scale_by_layer:
            self._scale /= index + 1
        self.c_attn = _linear(config, config.width, 3 * config.width)
        self.c_proj = _linear(config, config.width, config.width, residual=True)

    def forward(self, x: ow.Tensor, memory: Memory | None = None) -> Any:
        batch, time, width = x.shape
        heads, dropout = self.config.heads, self._dropout * self.training
        q, k, v = (
            part.reshape(batch, time, heads, width // heads).swapaxes(1, 2)  # (B, heads, T, d)
            for part in ow.split(self.c_attn(x), 3, axis=-1)
        )
        if memory:
            mixed = memory.attend(q, k, v, scale=self._scale, dropout=dropout)
        else:
            mixed = ow.attention(q, k, v, causal=True, scale=self._scale, dropout=dropout)
        return self.c_proj(mixed.swapaxes(1, 2).reshape(batch, time, width))


class _FeedForward(nn.Module):
    def __init__(self, config: GPTConfig, activation: Activation) -> None:
        inner = config.mlp_width or 4 * config.width
        self.c_fc = _linear(config, config.width, inner)
        self.c_proj = _linear(config, inner, config.width, residual=True)
        self.activation = activation

    def forward(self, x: ow.Tensor) -> Any:
        return self.c_proj(self.activation(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, activation: Activation, index: int) -> None:
        self.ln_1 = nn.LayerNorm(config.width, config.eps, bias=config.bias)
        self.attn = _SelfAttention(config, index)
        self.ln_2 = nn.LayerNorm(config.width, config.eps, bias=config.bias)
        self.mlp = _FeedForward(config, activation)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: ow.Tensor, memory: Memory | None = None) -> Any:
        x = x + self.drop(self.attn(self.ln_1(x), memory))
        return x + self.drop(self.mlp(self.ln_2(x)))
