"""Gradient clipping."""

from collections.abc import Iterable
from typing import Any

from opwright.frontend.context import no_grad
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Tensor
from opwright.ops.create import zeros
from opwright.ops.elementwise import minimum, sqrt
from opwright.ops.shape import stack

__all__ = ["clip_grad_norm_"]


@primitive
def _total_norm(gradients: list[Tensor]) -> Any:
    return sqrt(stack([(gradient * gradient).sum() for gradient in gradients]).sum())


@no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales all gradients so that their joint norm is at most `max_norm`. Returns it as it was."""
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = [grad for parameter in parameters if (grad := parameter.grad) is not None]
    if not gradients:
        return zeros(())
    norm: Tensor = _total_norm(gradients)
    scale = minimum(max_norm / (norm + 1e-6), 1.0)
    for gradient in gradients:
        gradient *= scale
    return norm
