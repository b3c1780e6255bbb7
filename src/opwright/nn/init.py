"""Fills parameters with their first values, in place."""

import math

from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Tensor
from opwright.ops.checks import is_number, one_of
from opwright.ops.random import rand, randn
from opwright.runtime.context import no_grad

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_CONVOLUTIONS = [f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)]
_GAINS = {
    **dict.fromkeys(["linear", *_CONVOLUTIONS, "sigmoid"], 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Fills `tensor` with draws from `a` to `b`, and returns it."""
    return tensor.copy_(rand(tensor.shape, dtype=tensor.dtype) * float(b - a) + float(a))


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Fills `tensor` with normal draws, and returns it."""
    return tensor.copy_(randn(tensor.shape, dtype=tensor.dtype) * float(std) + float(mean))


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fills `tensor` with `val`, and returns it."""
    return tensor.copy_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fills `tensor` with 0, and returns it."""
    return constant_(tensor, 0.0)


def ones_(tensor: Tensor) -> Tensor:
    """Fills `tensor` with 1, and returns it."""
    return constant_(tensor, 1.0)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a layer's weights that makes up for what `nonlinearity` takes away."""
    one_of("calculate_gain", "nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    if nonlinearity in _GAINS:
        return _GAINS[nonlinearity]
    if isinstance(param, bool) or not (param is None or is_number(param)):
        raise DTypeError(f"calculate_gain needs a number as leaky_relu's slope, not {param!r}.")
    return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """A standard deviation of `gain / sqrt(mean of fan_in and fan_out)`."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal draws, with the standard deviation of `xavier_uniform_`."""
    return normal_(tensor, std=_xavier_std(tensor, gain))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """A standard deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Normal draws, with the standard deviation of `kaiming_uniform_`."""
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ShapeError(
            "Xavier and Kaiming initialisation need a weight of shape (outputs, inputs, ...), "
            f"not {tensor.shape}."
        )
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_fans(tensor).values()), 1))


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    one_of("Kaiming initialisation", "mode", mode, ("fan_in", "fan_out"))
    if slope and nonlinearity != "leaky_relu":
        raise ArgumentError(f"a={slope} is leaky_relu's slope, and {nonlinearity} has none.")
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(_fans(tensor)[mode], 1))


def _uniform_with_std(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)
