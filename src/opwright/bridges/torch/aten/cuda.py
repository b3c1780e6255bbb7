"""The ops that PyTorch's functions turn into only on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from opwright.bridges.torch.aten.entries import Entry
from opwright.frontend.tensor.tensor import Tensor
from opwright.ops.attention import attention

aten = torch.ops.aten


def _flash(q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: Any = None) -> Any:
    dropout, causal, _ = rest
    if causal and q.shape[-2] != k.shape[-2]:
        raise NotImplementedError("with a causal mask that ends at the last key")
    return attention(q, k, v, causal=causal, scale=scale, dropout=dropout), *[None] * 8


def _with_bias(by_products: int) -> Entry:
    def entry(q: Tensor, k: Tensor, v: Tensor, bias: Any, *rest: Any, scale: Any = None) -> Any:
        _, dropout, causal, *_ = rest
        y = attention(q, k, v, bias, causal=causal, scale=scale, dropout=dropout)
        return y, *[None] * by_products

    return entry


def _dropout(x: torch.Tensor, p: float, training: bool | None) -> Any:
    """PyTorch's decomposition draws in the input's dtype, whose 8 bits would bias the rate."""
    if training is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(x: Any, h: Any, cell: Any, x_bias: Any = None, h_bias: Any = None) -> Any:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    let_in, keep, new, let_out = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, torch.empty_like(gates)


def _gru_cell(x: Any, h: Any, state: Any, x_bias: Any = None, h_bias: Any = None) -> Any:
    x, h = _biased(x, x_bias).chunk(3, 1), _biased(h, h_bias).chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    workspace = state.new_empty(state.shape[0], 5 * state.shape[1])
    return new + (x[1] + h[1]).sigmoid() * (state - new), workspace


TABLE: dict[str, Entry] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_efficient_attention": _with_bias(3),
    "_scaled_dot_product_cudnn_attention": _with_bias(8),
}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.miopen_batch_norm.default: aten.native_batch_norm.default,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
}
