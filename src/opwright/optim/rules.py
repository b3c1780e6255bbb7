"""The built-in optimizers. Each says how one parameter changes."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from opwright.errors import ArgumentError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.ir.dtypes import float64, widened
from opwright.ops.checks import is_number
from opwright.ops.create import zeros
from opwright.ops.elementwise import maximum, rsqrt, sqrt, where
from opwright.optim.groups import Group
from opwright.optim.optimizer import Optimizer, State

_SETTINGS = (
    *("alpha", "amsgrad", "betas", "centered", "dampening", "eps", "initial_accumulator_value"),
    *("learning_rate", "lr_decay", "momentum", "nesterov"),
)
"""A group may have keys of the user's own, such as a name. These would be meant as settings."""


class _BuiltIn(Optimizer):
    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        # A subclass may read keys that have no default.
        is_ours = type(self).__module__ == __name__
        for name in param_group.keys() - self.defaults.keys() if is_ours else ():
            is_misspelt = get_close_matches(str(name), self.defaults, cutoff=0.9)
            if name in _SETTINGS or is_misspelt:
                raise ArgumentError(
                    f"{type(self).__name__} has no setting {name!r}. It has "
                    f"{', '.join(self.defaults)}."
                )
        if not param_group.get("decoupled_weight_decay", True) and isinstance(self, AdamW):
            raise ArgumentError("AdamW's weight decay is always decoupled. Use Adam.")
        super().add_param_group(param_group)

    def _check(self, group: Group) -> None:
        for name in self.defaults:
            if is_number(group[name]) and not group[name] >= 0:
                raise ArgumentError(f"{name} must be 0 or more, not {group[name]}.")
        if group.get("maximize"):
            raise ArgumentError("maximize is not supported. Negate the loss.")


def _zeros(weight: Tensor, *, step: bool = True, **wanted: Any) -> State:
    """A count of steps, and an average for each name that is wanted."""
    if weight.dtype.kind == "c":
        raise ArgumentError("Train a complex parameter as its real and imaginary parts.")
    # In float16, the square of an ordinary gradient would vanish.
    form = (weight.shape, widened(weight.dtype), weight.device)
    averages = {name: zeros(*form) for name in wanted if wanted[name]}
    return ({"step": zeros((), float64)} if step else {}) | averages


def _with_decay(grad: Array, weight: Array, group: Group) -> Array:
    """With no decay, a weight that is infinite on purpose, as a mask is, must not give 0 * inf."""
    decay = group["weight_decay"]
    return grad + where(decay == 0, 0, decay * weight)


def _kept(state: State, name: str, setting: str) -> Array:
    if name not in state:
        raise ArgumentError(
            f"{setting} was off when the optimizer was made, so it keeps no {name}. Make a new one."
        )
    return state[name]


class SGD(_BuiltIn):
    """Gradient descent, with plain or Nesterov momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, settings | {"weight_decay": weight_decay})

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ArgumentError("nesterov needs a momentum above 0, and no dampening.")

    def initial_state(self, weight: Tensor, group: Group) -> State:
        is_dampened = bool(group["momentum"] and group["dampening"])
        return _zeros(weight, step=is_dampened, momentum_buffer=group["momentum"])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """PyTorch counts no steps for dampening: a buffer shows that the first is over."""
        groups = state_dict.get("param_groups", ())
        dampened = {n for group in groups if group.get("dampening") for n in group["params"]}
        state = {
            n: {"step": 1.0} | x if n in dampened and x.get("momentum_buffer") is not None else x
            for n, x in state_dict.get("state", {}).items()
        }
        super().load_state_dict({**state_dict, "state": state} if state else state_dict)

    def update(
        self, weight: Tensor, grad: Array, state: State, group: Group
    ) -> tuple[Array, State]:
        grad = _with_decay(grad, weight, group)
        if not group.is_on("momentum"):
            return weight - group["lr"] * grad, {}
        momentum, pull, changed = group["momentum"], (1 - group["dampening"]) * grad, {}
        if "step" in state:  # The first gradient is not dampened.
            pull, changed = where(state["step"] == 0, grad, pull), {"step": state["step"] + 1}
        velocity = momentum * _kept(state, "momentum_buffer", "momentum") + pull
        direction = grad + momentum * velocity if group["nesterov"] else velocity
        return weight - group["lr"] * direction, changed | {"momentum_buffer": velocity}


class Adagrad(_BuiltIn):
    """Divides each step by the root of the sum of all squared gradients so far."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        settings = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(
            params, settings | {"initial_accumulator_value": initial_accumulator_value}
        )

    def initial_state(self, weight: Tensor, group: Group) -> State:
        state = _zeros(weight, sum=True)
        state["sum"].copy_(group["initial_accumulator_value"])
        return state

    def update(
        self, weight: Tensor, grad: Array, state: State, group: Group
    ) -> tuple[Array, State]:
        grad = _with_decay(grad, weight, group)
        total = state["sum"] + grad * grad
        rate = group["lr"] / (1 + state["step"] * group["lr_decay"])
        weight = weight - rate * (grad / (sqrt(total) + group["eps"]))
        return weight, {"step": state["step"] + 1, "sum": total}


class RMSprop(_BuiltIn):
    """Divides each step by the root of a moving average of squared gradients."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"momentum": momentum, "centered": centered})

    def initial_state(self, weight: Tensor, group: Group) -> State:
        return _zeros(
            weight, square_avg=True, momentum_buffer=group["momentum"], grad_avg=group["centered"]
        )

    def update(
        self, weight: Tensor, grad: Array, state: State, group: Group
    ) -> tuple[Array, State]:
        alpha, grad = group["alpha"], _with_decay(grad, weight, group)
        spread = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        changed = {"step": state["step"] + 1, "square_avg": spread}
        if group["centered"]:
            mean = alpha * _kept(state, "grad_avg", "centered") + (1 - alpha) * grad
            changed["grad_avg"], spread = mean, maximum(spread - mean * mean, 0)
        direction = grad / (sqrt(spread) + group["eps"])
        if group.is_on("momentum"):
            direction += group["momentum"] * _kept(state, "momentum_buffer", "momentum")
            changed["momentum_buffer"] = direction
        return weight - group["lr"] * direction, changed


class Adam(_BuiltIn):
    """Adam. Weight decay is added to the gradient."""

    _decays_weights_directly = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"amsgrad": amsgrad})

    def _check(self, group: Group) -> None:
        super()._check(group)
        if len(betas := group["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"betas must be two numbers from 0 up to 1, not {betas}.")
        if group.get("decoupled_weight_decay") and not self._decays_weights_directly:
            raise ArgumentError("Adam has no decoupled_weight_decay. Use AdamW.")

    def initial_state(self, weight: Tensor, group: Group) -> State:
        return _zeros(weight, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=group["amsgrad"])

    def update(self, weight: Array, grad: Array, state: State, group: Group) -> tuple[Array, State]:
        lr, (beta1, beta2), step = group["lr"], group["betas"], state["step"] + 1
        if self._decays_weights_directly:
            weight = weight * (1 - lr * group["weight_decay"])
        else:
            grad = _with_decay(grad, weight, group)
        mean = beta1 * state["exp_avg"] + (1 - beta1) * grad
        square = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        changed = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if group["amsgrad"]:
            square = maximum(_kept(state, "max_exp_avg_sq", "amsgrad"), square)
            changed["max_exp_avg_sq"] = square
        size = sqrt(square) * rsqrt(1 - beta2**step) + group["eps"]
        return weight - lr / (1 - beta1**step) * (mean / size), changed


class AdamW(Adam):
    """Adam, with weight decay applied to the weights directly."""

    _decays_weights_directly = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)
