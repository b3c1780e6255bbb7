"""Loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import leaves
from opwright.frontend.tracing.primitive import primitive
from opwright.ir.dtypes import float16, float32, int64, widened
from opwright.ops.checks import at_least
from opwright.ops.create import tensor
from opwright.ops.elementwise import isfinite, where
from opwright.optim.optimizer import Optimizer
from opwright.runtime.context import current, no_grad
from opwright.signals import uninterrupted

_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


class _Round(NamedTuple):
    """What one optimizer's gradients have been through. Tensors, so that `jit` can follow them."""

    unscaled: Tensor
    overflowed: Tensor


@primitive
def _unscaled(grad: Array, factor: Array, overflowed: Array) -> tuple[Array, Array]:
    grad = grad * factor
    return grad, overflowed | ~isfinite(grad).all()


class GradScaler:
    """Multiplies the loss by a large factor, and divides the gradients by it before each step.

    A step whose gradients overflowed is skipped, and the factor shrinks. After `growth_interval`
    good steps in a row it grows.
    """

    def __init__(
        self,
        device: str = "cpu",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not (init_scale > 0 and growth_factor > 1 > backoff_factor > 0):
            raise ArgumentError(
                "GradScaler needs init_scale > 0 and growth_factor > 1 > backoff_factor > 0."
            )
        interval = at_least("GradScaler", "growth_interval", growth_interval, 1)
        self._settings = (growth_factor, backoff_factor, interval)
        self._enabled = enabled
        self._scale = tensor(init_scale, float32, device)
        self._good_steps = tensor(0, int64, device)
        self._rounds: WeakKeyDictionary[Optimizer, _Round] = WeakKeyDictionary()

    def scale(self, outputs: Array) -> Array:
        """The loss times the factor, in at least float32. Call `backward` on this."""
        if not self._enabled:
            return outputs
        # A copy, since `update` changes the factor while a backward pass may still need it.
        return outputs.astype(widened(outputs.dtype)) * self._scale.clone()

    @no_grad()
    @uninterrupted()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Gives the gradients their true size, as clipping needs. Before `update`, it acts once."""
        if not self._enabled:
            return
        if optimizer not in self._rounds:
            self._rounds[optimizer] = _Round(*(Tensor(np.array(False)) for _ in _Round._fields))
        unscaled, overflowed = self._rounds[optimizer]
        for kept in (unscaled, overflowed, self._scale, self._good_steps):
            kept._join(optimizer._parameters()[0])
        factor, seen = where(unscaled, 1, 1 / self._scale), overflowed
        grads = [grad for x in optimizer._parameters() if (grad := x.grad) is not None]
        if any(grad.dtype == float16 for grad in grads):
            raise DTypeError(
                "Unscaled float16 gradients would vanish. Keep the weights in float32."
            )
        for grad in grads:
            value, seen = _unscaled(grad, factor, seen)
            grad.copy_(value)
        unscaled.copy_(True)
        overflowed.copy_(seen)

    @uninterrupted()
    def step(self, optimizer: Optimizer) -> None:
        """`optimizer.step()`, unless a gradient is not finite."""
        self.unscale_(optimizer)
        if not self._enabled:
            optimizer.step()
        elif current.trace:
            _step_unless(optimizer, self._rounds[optimizer].overflowed)
        elif not self._rounds[optimizer].overflowed:
            optimizer.step()

    @no_grad()
    @uninterrupted()
    def update(self) -> None:
        """Adjusts the factor. Call it once, after all optimizers have stepped."""
        if not self._enabled:
            return
        if not self._rounds:
            raise ArgumentError("Call the scaler's step before its update.")
        growth, backoff, interval = self._settings
        overflowed: Array = False
        for flags in self._rounds.values():
            overflowed = flags.overflowed | overflowed
            for flag in flags:
                flag.copy_(False)
        scale, good = self._scale, where(overflowed, 0, self._good_steps + 1)
        grown = where((good >= interval) & isfinite(scale * growth), scale * growth, scale)
        scale.copy_(where(overflowed, scale * backoff, grown))
        self._good_steps.copy_(where(good >= interval, 0, good))

    def get_scale(self) -> float:
        """The present factor, or 1 if the scaler is not enabled."""
        return float(self._scale) if self._enabled else 1.0

    def state_dict(self) -> dict[str, Any]:
        """The factor, the count of good steps and the settings, under PyTorch's keys."""
        counts = {"scale": float(self._scale), "_growth_tracker": int(self._good_steps)}
        return counts | dict(zip(_SETTINGS, self._settings, strict=True))

    @uninterrupted()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a state of its own or of PyTorch's. A compiled step follows it."""
        if missing := sorted(self.state_dict().keys() - state_dict.keys()):
            raise ArgumentError(f"The state is not from GradScaler: no {missing}.")
        growth, backoff, interval = (state_dict[name] for name in _SETTINGS)
        scale, good_steps = float(state_dict["scale"]), int(state_dict["_growth_tracker"])
        self._good_steps.copy_(good_steps)
        self._scale.copy_(scale)
        self._settings = (growth, backoff, interval)


@no_grad()
def _step_unless(optimizer: Optimizer, skip: Tensor) -> None:
    """A trace cannot branch, so it steps and then chooses. The choice fuses with the step."""
    weights = [x for x in optimizer._parameters() if x.grad is not None]
    held = [*weights, *leaves([optimizer.state[x] for x in weights])]
    before = [(x, x.clone()) for x in held if isinstance(x, Tensor)]
    optimizer.step()
    for x, old in before:
        x.copy_(where(skip, old, x))
