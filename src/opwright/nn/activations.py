"""Activation functions as layers."""

from opwright.frontend.tensor.tensor import Array
from opwright.nn.module import Module
from opwright.nn.overwriting import MayOverwrite
from opwright.ops import activate
from opwright.ops.checks import one_of
from opwright.ops.elementwise import tanh


class ReLU(MayOverwrite):
    """`max(x, 0)`."""

    def forward(self, input: Array) -> Array:
        return self._applied(activate.relu, input)


class SiLU(MayOverwrite):
    """`x * sigmoid(x)`, which is also called swish."""

    def forward(self, input: Array) -> Array:
        return self._applied(activate.silu, input)


class LeakyReLU(MayOverwrite):
    """`x` where it is above 0, and otherwise `x * negative_slope`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Array) -> Array:
        return self._applied(lambda x: activate.leaky_relu(x, self.negative_slope), input)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, input: Array) -> Array:
        return activate.sigmoid(input)


class Tanh(Module):
    """The hyperbolic tangent of each element."""

    def forward(self, input: Array) -> Array:
        return tanh(input)


class GELU(Module):
    """`x` times the normal distribution function of `x`, or its "tanh" approximation."""

    def __init__(self, approximate: str = "none") -> None:
        one_of("GELU", "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, input: Array) -> Array:
        return activate.gelu(input, self.approximate)


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Array) -> Array:
        return activate.softplus(input, self.beta, self.threshold)


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def _axis(self, input: Array) -> int:
        """Without a `dim`, PyTorch takes 1 or 3 axes to mean that there is no batch."""
        if self.dim is not None:
            return self.dim
        return 0 if input.ndim in (1, 3) else 1


class Softmax(_AlongAxis):
    """Along `dim`. Without one, along axis 0 of an input with 1 or 3 axes, and else axis 1."""

    def forward(self, input: Array) -> Array:
        return activate.softmax(input, self._axis(input))


class LogSoftmax(_AlongAxis):
    """The logarithm of `Softmax`, which stays finite where that rounds to 0."""

    def forward(self, input: Array) -> Array:
        return activate.log_softmax(input, self._axis(input))
