"""`Neuron`, and the activations that it can name."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import opwright as ow
from opwright import nn
from opwright.errors import ArgumentError, ShapeError
from opwright.networks.configs import NeuronConfig
from opwright.networks.part import Part, float_dtype
from opwright.networks.values import (
    Count,
    Name,
    Options,
    Table,
    Text,
    check_options,
    checked,
    checked_version,
)


def _softmax(x: Any, temperature: float = 1.0) -> Any:
    if not temperature > 0:
        raise ArgumentError(f"The temperature of softmax must be above 0, not {temperature}.")
    # Marked as probabilities, so that a loss which takes logits does not apply softmax again.
    return (x if temperature == 1 else x / temperature)._probabilities()


def _leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    return ow.leaky_relu(x, negative_slope)


def _gelu(x: Any, approximate: str = "none") -> Any:
    return ow.gelu(x, approximate=approximate)


def _swish(x: Any, beta: float = 1.0) -> Any:
    return ow.silu(x) if beta == 1 else x * ow.sigmoid(beta * x)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "linear": lambda x: x,
    "relu": lambda x: ow.relu(x),
    "leaky_relu": _leaky_relu,
    "sigmoid": lambda x: x._probabilities(sigmoid=True),
    "tanh": lambda x: ow.tanh(x),
    "gelu": _gelu,
    "swish": _swish,
    "softplus": lambda x: ow.softplus(x),
}
_ACTIVATIONS = Table("activation", ELEMENTWISE | {"softmax": _softmax})
_HALVE_THE_VARIANCE = ("relu", "leaky_relu", "gelu", "swish")


def register_activation(name: str, function: Any = None, *, replace: bool = False) -> Any:
    """Names `function(x, **custom_params)`, which keeps the shape of `x`. Also a decorator."""
    return _ACTIVATIONS.register(name, function, replace)


class Neuron(Part):
    """`activation(x @ weights + bias, **custom_params)`."""

    _config_type = NeuronConfig

    def __init__(
        self,
        input_size: int,
        output_size: int = 1,
        activation: str = "relu",
        domain: str = "general",
        *,
        version: str = "1.0.0",
        author: str = "",
        custom_params: Mapping[str, Any] | None = None,
        dtype: Any = None,
    ) -> None:
        shape = checked("input_size", input_size, Count), checked("output_size", output_size, Count)
        self.activation, self.version = activation, checked_version(version)
        self.domain, self.author = checked("domain", domain, Name), checked("author", author, Text)
        self.custom_params = checked("custom_params", custom_params or {}, Options)
        function = _ACTIVATIONS[activation]
        check_options(f"the activation {activation!r}", function, self.custom_params)
        if activation == "softmax" and shape[1] == 1:
            raise ArgumentError("A softmax over one output is always 1. Give the neuron more.")
        if self.custom_params and activation in (*ELEMENTWISE, "softmax"):
            function(ow.zeros(2), **self.custom_params)  # A bad value is refused now, not later.
        # Drawn by NumPy, so that no kernel is compiled for each shape. `ow.seed` still decides.
        draws = np.random.default_rng(int(ow.randint(0, 2**62).item()))
        bound = math.sqrt((6 if activation in _HALVE_THE_VARIANCE else 3) / shape[0])
        dtype = float_dtype(dtype)
        self.weights = nn.Parameter(draws.uniform(-bound, bound, shape).astype(dtype))
        self.bias = nn.Parameter(np.zeros(shape[1], dtype))

    @property
    def input_size(self) -> int:
        return self.weights.shape[0]

    @property
    def output_size(self) -> int:
        """The length of the result's last axis."""
        return self.weights.shape[1]

    def forward(self, x: Any) -> Any:
        self._check_features("a neuron", x)
        return self._activate(x @ self.weights + self.bias)

    def _activate(self, sums: Any) -> Any:
        result = _ACTIVATIONS[self.activation](sums, **self.custom_params)
        if (shape := getattr(result, "shape", None)) != sums.shape:
            raise ShapeError(
                f"The activation {self.activation!r} must keep the shape {sums.shape}, but gave "
                f"{type(result).__name__ if shape is None else shape}."
            )
        return result

    def _activation_key(self) -> Any:
        """Neighbours with equal keys can be activated in one call, as neither mixes features."""
        return (self.activation, self.custom_params) if self.activation in ELEMENTWISE else self
