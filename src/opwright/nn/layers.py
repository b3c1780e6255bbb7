"""Layers hold parameters and call ops."""

import math
from collections.abc import Sequence

from opwright.errors import ShapeError
from opwright.frontend.tensor import Array
from opwright.nn import init
from opwright.nn.module import Module, Parameter
from opwright.ops.activate import dropout, gelu, relu
from opwright.ops.checks import as_shape
from opwright.ops.contract import embedding, linear
from opwright.ops.create import ones, zeros
from opwright.ops.normalise import layer_norm
from opwright.ops.random import randn


class Linear(Module):
    """`x @ weight.T + bias`. Both start uniform within 1 / sqrt(in_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(zeros((out_features, in_features)))
        self.bias = Parameter(zeros(out_features)) if bias else None
        bound = 1 / math.sqrt(max(in_features, 1))
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def forward(self, input: Array) -> Array:
        return linear(input, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors, which start normal."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(randn(num_embeddings, embedding_dim))

    def forward(self, input: Array) -> Array:
        return embedding(input, self.weight)


class LayerNorm(Module):
    """Normalises over the last axes, whose lengths are `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = as_shape("LayerNorm", normalized_shape), eps
        self.weight = Parameter(ones(self.normalized_shape)) if elementwise_affine else None
        self.bias = Parameter(zeros(self.normalized_shape)) if elementwise_affine and bias else None

    def forward(self, input: Array) -> Array:
        shape = self.normalized_shape
        if tuple(input.shape[-len(shape) :]) != shape:
            raise ShapeError(f"LayerNorm needs a shape that ends in {shape}, not {input.shape}.")
        weight = ones(shape, input.dtype) if self.weight is None and len(shape) > 1 else self.weight
        return layer_norm(input, weight, self.bias, self.eps)


class Dropout(Module):
    """Zeroes elements at random while training."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, input: Array) -> Array:
        return dropout(input, self.p, self.training)


class ReLU(Module):
    def forward(self, input: Array) -> Array:
        return relu(input)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Array) -> Array:
        return gelu(input, self.approximate)
