"""Adam and AdamW."""

from collections.abc import Iterable, Mapping
from typing import Any

from opwright.errors import ArgumentError
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Tensor
from opwright.ir.dtypes import float64, widened
from opwright.ops.create import zeros
from opwright.ops.elementwise import rsqrt, sqrt
from opwright.optim.optimizer import Optimizer


@primitive
def _adam(
    weight: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    *,
    decoupled: bool,
) -> tuple[Tensor, dict[str, Tensor]]:
    if decoupled:
        weight = weight * (1 - lr * weight_decay)
    else:
        grad = grad + weight_decay * weight
    step = state["step"] + 1
    mean = beta1 * state["exp_avg"] + (1 - beta1) * grad
    square = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
    size = sqrt(square) * rsqrt(1 - beta2**step) + eps
    weight = weight - lr / (1 - beta1**step) * (mean / size)
    return weight, {"step": step, "exp_avg": mean, "exp_avg_sq": square}


class _AdamFamily(Optimizer):
    _decoupled: bool

    def __init__(self, params: Iterable[Any], betas: tuple[float, float], **rest: float) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"betas must be two numbers from 0 up to 1, not {betas}.")
        super().__init__(params, {"betas": betas, **rest})

    def _initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        # In float16, the square of an ordinary gradient would vanish.
        mean, square = (zeros(parameter.shape, widened(parameter.dtype)) for _ in range(2))
        return {"step": zeros((), float64), "exp_avg": mean, "exp_avg_sq": square}

    def _update(self, parameter: Tensor, grad: Tensor, settings: Mapping[str, Any]) -> None:
        state = self.state[parameter]
        numbers = (settings["lr"], *settings["betas"], settings["eps"], settings["weight_decay"])
        weight, new_state = _adam(parameter, grad, state, *numbers, decoupled=self._decoupled)
        parameter.copy_(weight)
        for name, value in new_state.items():
            state[name].copy_(value)


class Adam(_AdamFamily):
    """Adam. Weight decay is added to the gradient."""

    _decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, betas, lr=lr, eps=eps, weight_decay=weight_decay)


class AdamW(_AdamFamily):
    """Adam, with weight decay applied to the weights directly."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, betas, lr=lr, eps=eps, weight_decay=weight_decay)
