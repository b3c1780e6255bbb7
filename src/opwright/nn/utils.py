"""Gradient clipping."""

import math
from collections.abc import Iterable
from typing import Any

from opwright.errors import ArgumentError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.ir.dtypes import widened
from opwright.ops.checks import is_number
from opwright.ops.create import zeros
from opwright.ops.elementwise import clip, minimum, sqrt
from opwright.ops.shape import stack
from opwright.runtime.context import no_grad
from opwright.signals import uninterrupted

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    return [grad for parameter in parameters if (grad := parameter.grad) is not None and grad.size]


def _wide(x: Tensor) -> Tensor:
    """In float16, a large norm would overflow and the factor that shrinks it would vanish."""
    return x.to(widened(x.dtype))


@primitive
def _total_norm(gradients: list[Tensor], *, order: float) -> Any:
    reals = [abs(x) if x.dtype.kind == "c" else _wide(x) for x in gradients]
    if order == 2:
        return sqrt(stack([(x * x).sum() for x in reals]).sum())
    if order == math.inf:
        return stack([abs(x).max() for x in reals]).max()
    return stack([(abs(x) ** order).sum() for x in reals]).sum() ** (1 / order)


@no_grad()
@uninterrupted()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float | str = 2.0
) -> Tensor:
    """Scales all gradients so that their joint norm is at most `max_norm`. Returns it as it was."""
    order = math.inf if norm_type == "inf" else norm_type
    if isinstance(order, str) or not order > 0:
        raise ArgumentError(f"clip_grad_norm_ needs a norm_type above 0, not {norm_type!r}.")
    if not (gradients := _gradients(parameters)):
        return zeros(())
    norm: Tensor = _total_norm(gradients, order=float(order))
    scale = minimum(max_norm / (norm + 1e-6), 1.0)
    for gradient in gradients:
        gradient.copy_(_wide(gradient) * scale)
    return norm


@no_grad()
@uninterrupted()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Keeps every element of every gradient within `clip_value` of 0."""
    if is_number(clip_value) and not clip_value >= 0:
        raise ArgumentError(f"clip_grad_value_ needs a clip_value of 0 or more, not {clip_value}.")
    for gradient in _gradients(parameters):
        gradient.copy_(clip(gradient, -clip_value, clip_value))
