"""The basic layers. Like all layers, they hold parameters and call ops."""

import math
from typing import Any

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.transforms.derivatives import stop_gradient
from opwright.nn import init
from opwright.nn.checks import probability, size
from opwright.nn.module import Module, Parameter
from opwright.nn.overwriting import MayOverwrite
from opwright.ops.activate import dropout
from opwright.ops.checks import one_axis, operand, whole
from opwright.ops.contract import embedding, linear
from opwright.ops.create import zeros
from opwright.ops.elementwise import where
from opwright.ops.random import randn
from opwright.runtime.context import current


def uniform_parameter(shape: tuple[int, ...], fan: int) -> Parameter:
    """Within 1 / sqrt(fan) of 0, as linear, convolutional and recurrent layers start."""
    parameter, bound = Parameter(zeros(shape)), 1 / math.sqrt(max(fan, 1))
    init.uniform_(parameter, -bound, bound)
    return parameter


class Identity(Module):
    """Takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Array) -> Array:
        shape = tuple(input.shape) or (1,)
        first, last = (one_axis("Flatten", axis, shape) for axis in (self.start_dim, self.end_dim))
        if first > last:
            raise ShapeError(f"Flatten got start_dim {first} after end_dim {last} for {shape}.")
        return input.reshape(*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


class Linear(Module):
    """`x @ weight.T + bias`. Both start uniform within 1 / sqrt(in_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform_parameter((out_features, in_features), in_features)
        self.bias = uniform_parameter((out_features,), in_features) if bias else None

    def forward(self, input: Array) -> Array:
        return linear(input, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors, which start normal. Row `padding_idx` starts at 0, and never learns."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.num_embeddings = size(self, "num_embeddings", num_embeddings, 0)
        self.embedding_dim = size(self, "embedding_dim", embedding_dim, 0)
        self.weight = Parameter(randn(num_embeddings, embedding_dim))
        if padding_idx is not None:
            padding_idx = whole("Embedding", "padding_idx", padding_idx)
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise ArgumentError(
                    f"Embedding has {num_embeddings} rows, so padding_idx cannot be {padding_idx}."
                )
            padding_idx %= num_embeddings
            init.zeros_(self.weight.detach()[padding_idx])
        self.padding_idx = padding_idx

    def forward(self, input: Array) -> Array:
        if self.padding_idx is None:
            return embedding(input, self.weight)
        return _embedding_with_frozen_row(input, self.weight, self.padding_idx)


@primitive
def _embedding_with_frozen_row(ids: Array, table: Array, row: int) -> Array:
    vectors = embedding(ids, table)
    return where((operand(ids) == row)[..., None], stop_gradient(vectors), vectors)


class Dropout(MayOverwrite):
    """Zeroes elements at random while training."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.p = probability(self, "p", p)

    def forward(self, input: Array) -> Array:
        # A blueprint is recorded in both modes, and must see the same calls in each.
        if not (self.training or (current.trace and current.trace.recorder)):
            return dropout(input, self.p, training=False)
        return self._applied(lambda x: dropout(x, self.p, self.training), input)
