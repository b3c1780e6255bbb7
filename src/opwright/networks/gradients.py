"""Gradients that a user hands in, matched to parameters."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import opwright as ow
from opwright import nn
from opwright.errors import ArgumentError, DTypeError, NonFiniteError, ShapeError


def matched(module: nn.Module, gradients: Any) -> list[tuple[nn.Parameter, ow.Tensor | None]]:
    """Each parameter with a copy of its gradient, or with None if it is to stay as it is."""
    named = dict(module.named_parameters())
    if isinstance(gradients, Mapping):
        missing, unknown = named.keys() - gradients.keys(), gradients.keys() - named.keys()
        if missing or unknown:
            raise ArgumentError(
                f"The gradients do not fit the parameters. Missing: {sorted(missing)}. "
                f"Unexpected: {sorted(map(str, unknown))}."
            )
        gradients = [gradients[name] for name in named]
    if hasattr(gradients, "shape") or not isinstance(gradients, Iterable):
        raise DTypeError(
            f"Gradients come as a list or a dictionary, not {type(gradients).__name__}."
        )
    if len(gradients := list(gradients)) != len(named):
        raise ArgumentError(
            f"{len(named)} parameters need as many gradients, not {len(gradients)}."
        )
    return [
        (weight, _copy(name, weight, given))
        for (name, weight), given in zip(named.items(), gradients, strict=True)
    ]


def _copy(name: str, weight: nn.Parameter, given: Any) -> ow.Tensor | None:
    if given is None or not weight.requires_grad:
        return None
    gradient = ow.tensor(given, weight.dtype, weight.device)
    if gradient.shape != weight.shape:
        raise ShapeError(
            f"The gradient of {name} needs shape {weight.shape}, not {gradient.shape}."
        )
    if not _is_finite(gradient).item():
        raise NonFiniteError(f"The gradient of {name} is not finite. Nothing was updated.")
    return gradient


def finite_loss(loss: Any) -> float:
    try:
        value = float(loss)
    except (TypeError, ValueError):
        raise DTypeError(f"The loss must be one number, not {loss!r}.") from None
    if not math.isfinite(value):
        raise NonFiniteError(f"The loss is {value}. Nothing was updated.")
    return value


@ow.primitive
def _is_finite(x: Any) -> Any:
    return ow.all(ow.isfinite(x))
