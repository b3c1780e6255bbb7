"""What `fit` lowers."""

from collections.abc import Callable
from typing import Any

import numpy as np

import opwright as ow
from opwright import nn
from opwright.errors import ArgumentError, ShapeError
from opwright.networks.layer import Layer
from opwright.networks.specs import is_float

Loss = Callable[[Any, Any], Any]


def _usual(outputs: Any, targets: Any) -> Any:
    """Squared error for floats, and cross-entropy for labels."""
    return (ow.mse_loss if is_float(targets) else _of_logits)(outputs, targets)


def _of_logits(outputs: Any, targets: Any) -> Any:
    if outputs.shape[-1] == 1:
        raise ShapeError(
            "Cross-entropy over one output is always 0. Give an output for each class, or float "
            "targets, or a loss such as ow.binary_cross_entropy."
        )
    return ow.cross_entropy(outputs, targets)


def of_probabilities(outputs: Any, targets: Any) -> Any:
    """The softmax of a logarithm gives the probabilities back. The floor keeps it finite."""
    if (kind := outputs._kind_of_mark()) and not kind.is_altered:  # It brings the layer's logits.
        return _of_logits(outputs, targets)
    wide = outputs if outputs.dtype == ow.float64 else outputs.astype(ow.float32)
    return _of_logits(ow.log(wide + float(np.finfo(wide.dtype).tiny)), targets)


class _BeforeSoftmax(nn.Module):
    """A network without its last softmax, whose probabilities lose their gradient at 0."""

    def __init__(self, network: Any) -> None:
        self.network = network

    def forward(self, *inputs: Any) -> Any:
        *body, last = self.network.layers
        return self.network._through([*body, last._logits], inputs)


def objective(network: Any, loss: str | Loss | None, is_plain: bool) -> tuple[nn.Module, Loss]:
    """The module to train, and its loss. `is_plain`: no user's code follows the last layer."""
    if callable(loss):
        return network, loss
    if not isinstance(loss, str | None) or loss not in (None, "cross_entropy", "mse"):
        raise ArgumentError(f"A loss is 'cross_entropy', 'mse' or a function, not {loss!r}.")
    if loss == "mse":
        return network, ow.mse_loss
    if not (last := network.layers[-1])._gives_probabilities():
        return network, _of_logits if loss else _usual
    if is_plain and type(last).forward is Layer.forward:
        return _BeforeSoftmax(network), _of_logits
    return network, of_probabilities
