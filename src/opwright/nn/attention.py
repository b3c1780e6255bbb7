"""Multi-head attention. Its boolean masks are true where `ow.attention`'s are false."""

import functools
import math
import operator
from typing import Any

from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ir import dtypes
from opwright.nn import init
from opwright.nn.checks import check_axes, probability, size, unsupported
from opwright.nn.layers import Linear
from opwright.nn.module import Module, Parameter
from opwright.ops import activate
from opwright.ops.attention import attention, attention_weights, hide_later
from opwright.ops.contract import linear
from opwright.ops.create import zeros
from opwright.ops.elementwise import where
from opwright.ops.shape import split


def _projection(outputs: int, inputs: int) -> Parameter:
    weight = Parameter(zeros((outputs, inputs)))
    init.xavier_uniform_(weight)
    return weight


class MultiheadAttention(Module):
    """Sequences are (time, batch, width), (batch, time, width) if `batch_first`, or unbatched."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        unsupported(self, add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn)
        self.embed_dim = size(self, "embed_dim", embed_dim)
        self.num_heads = size(self, "num_heads", num_heads)
        if embed_dim % num_heads:
            raise ArgumentError(f"A width of {embed_dim} does not split into {num_heads} heads.")
        self.head_dim = embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else size(self, "kdim", kdim)
        self.vdim = embed_dim if vdim is None else size(self, "vdim", vdim)
        self.dropout, self.batch_first = probability(self, "dropout", dropout), batch_first

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = _projection(3 * embed_dim, embed_dim) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else _projection(embed_dim, width)
            for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = Parameter(zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Array,
        key: Array,
        value: Array,
        key_padding_mask: Array = None,
        need_weights: bool = True,
        attn_mask: Array = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Array, Array]:
        """The output, and the weights or None. Without weights, the scores are never all held."""
        self._check(query, key, value, key_padding_mask, attn_mask)
        mixed, weights = _attend(
            (query,) if query is key is value else (query, key, value),
            (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight),
            self.in_proj_bias,
            (key_padding_mask, attn_mask),
            heads=self.num_heads,
            time_axis=self._time_axis(query),
            causal=bool(is_causal),
            dropout=self.dropout if self.training else 0.0,
            need_weights=need_weights,
        )
        if need_weights and average_attn_weights:
            weights = weights.mean(-3)
        return self.out_proj(mixed), weights

    def _time_axis(self, x: Array) -> int:
        return 1 if self.batch_first and x.ndim == 3 else 0

    def _check(self, query: Array, key: Array, value: Array, padding: Array, mask: Array) -> None:
        def layout(batch: tuple[Any, ...], time: int | str, width: int) -> tuple[Any, ...]:
            return (*batch, time, width) if self.batch_first else (time, *batch, width)

        layouts = (layout(batch, "time", self.embed_dim) for batch in (("batch",), ()))
        check_axes(self, "a query", query, *layouts)
        axis = self._time_axis(query)
        batch = (query.shape[1 - axis],) if query.ndim == 3 else ()
        check_axes(self, "a key", key, layout(batch, "keys", self.kdim))
        queries, keys = query.shape[axis], key.shape[axis]
        check_axes(self, "a value", value, layout(batch, keys, self.vdim))
        if padding is not None:
            check_axes(self, "a key_padding_mask", padding, (*batch, keys))
        if mask is not None:
            maps = math.prod(batch) * self.num_heads
            check_axes(self, "an attn_mask", mask, (queries, keys), (maps, queries, keys))


@primitive
def _attend(
    inputs: tuple[Array, ...],
    projections: tuple[Array, ...],
    bias: Array,
    masks: tuple[Array, Array],
    *,
    heads: int,
    time_axis: int,
    causal: bool,
    dropout: float,
    need_weights: bool,
) -> tuple[Array, Array]:
    """All before the output projection, as one op so that masks merge inside its kernels."""
    q, k, v = (_split_heads(x, heads, time_axis) for x in _projected(inputs, projections, bias))
    mask = _added_mask(*masks, q)
    if need_weights:
        weights = activate.dropout(_weights(q, k, mask, causal), dropout)
        mixed = weights @ v
    else:
        weights, mixed = None, attention(q, k, v, mask, causal=causal, dropout=dropout)
    mixed = mixed.swapaxes(-3, -2).swapaxes(-3, time_axis)
    return mixed.reshape(inputs[0].shape), weights


def _projected(inputs: tuple[Array, ...], projections: tuple[Array, ...], bias: Array) -> Any:
    packed, *separate = projections
    if len(inputs) == 1:  # Self-attention needs only one product.
        return split(linear(inputs[0], packed, bias), 3, -1)
    weights = separate if packed is None else split(packed, 3)
    return map(linear, inputs, weights, [None] * 3 if bias is None else split(bias, 3))


def _split_heads(x: Array, heads: int, time_axis: int) -> Array:
    """As (batch, heads, time, head_dim), where the batch may be missing."""
    x = x.swapaxes(time_axis, -2)
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-3, -2)


def _added_mask(padding: Array, mask: Array, q: Array) -> Array:
    """What the two masks add to the scores, or None."""
    if mask is not None and mask.ndim == 3:
        mask = mask.reshape(*q.shape[:-2], *mask.shape[1:])
    terms = []
    for x in (None if padding is None else padding[..., None, None, :], mask):
        if x is None:
            continue
        if dtypes.kind(x.dtype) not in "bf":
            raise DTypeError(f"MultiheadAttention needs boolean or float masks, not {x.dtype}.")
        terms.append((where(x, -math.inf, 0.0) if x.dtype.kind == "b" else x).astype(q.dtype))
    return functools.reduce(operator.add, terms) if terms else None


def _weights(q: Array, k: Array, mask: Array, causal: bool) -> Array:
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    scores = scores if mask is None else scores + mask
    return attention_weights(hide_later(scores) if causal else scores)
