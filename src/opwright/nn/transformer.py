"""The transformer encoder."""

import copy
from collections.abc import Callable

from opwright.errors import DTypeError
from opwright.frontend.tensor.tensor import Array
from opwright.nn.attention import MultiheadAttention
from opwright.nn.checks import name_of, size, unsupported
from opwright.nn.containers import ModuleList
from opwright.nn.layers import Dropout, Linear
from opwright.nn.module import Module
from opwright.nn.norms import LayerNorm
from opwright.ops.activate import gelu, relu
from opwright.ops.checks import one_of

_ACTIVATIONS = {"relu": relu, "gelu": gelu}


class TransformerEncoderLayer(Module):
    """Self-attention, then a feed-forward network. Each is added to its input, with a norm."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Array], Array] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        if not callable(activation):
            one_of(name_of(self), "activation", activation, list(_ACTIVATIONS))
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation, self.norm_first = activation, norm_first

    def forward(
        self,
        src: Array,
        src_mask: Array = None,
        src_key_padding_mask: Array = None,
        is_causal: bool = False,
    ) -> Array:
        def attend(x: Array) -> Array:
            mixed, _ = self.self_attn(
                x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal
            )
            return self.dropout1(mixed)

        x = src
        for block, norm in ((attend, self.norm1), (self._feed_forward, self.norm2)):
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x

    def _feed_forward(self, x: Array) -> Array:
        activate = self.activation if callable(self.activation) else _ACTIVATIONS[self.activation]
        return self.dropout2(self.linear2(self.dropout(activate(self.linear1(x)))))


class TransformerEncoder(Module):
    """Copies of `encoder_layer`, which start with equal weights, and then `norm` if given."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = False,
    ) -> None:
        unsupported(self, enable_nested_tensor=enable_nested_tensor)
        if not isinstance(encoder_layer, Module):
            raise DTypeError(f"{name_of(self)} copies a module, not {encoder_layer!r}.")
        self.num_layers = size(self, "num_layers", num_layers)
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.norm = norm

    def forward(
        self,
        src: Array,
        mask: Array = None,
        src_key_padding_mask: Array = None,
        is_causal: bool | None = None,
    ) -> Array:
        for layer in self.layers:
            src = layer(
                src,
                src_mask=mask,
                src_key_padding_mask=src_key_padding_mask,
                is_causal=bool(is_causal),
            )
        return src if self.norm is None else self.norm(src)
