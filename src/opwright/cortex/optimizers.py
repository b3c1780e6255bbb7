"""Optimizers whose rule is a Cortex function."""

import inspect
from functools import partial
from typing import Any

import opwright as ow
from opwright import optim
from opwright.cortex.native import Builtin, Native
from opwright.cortex.values import DENSE, kind_of
from opwright.errors import ArgumentError, DTypeError, ShapeError


class _Optimizer(optim.Optimizer):
    def __init__(self, params: Any, defaults: dict[str, Any], rule: Any, start: Any) -> None:
        self._rule, self._start = rule, start
        super().__init__(params, defaults)

    def initial_state(self, weight: ow.Tensor, group: Any) -> dict[str, Any]:
        state = self._start(weight.detach()) if self._start else {}
        if type(state) is not dict or not all(isinstance(x, DENSE) for x in state.values()):
            raise DTypeError("An optimizer's initial_state must give a dictionary of tensors.")
        # Copies, since two entries that share a tensor would overwrite each other.
        return {name: x.eval().clone() for name, x in state.items()}

    def update(self, weight: ow.Tensor, grad: ow.Tensor, state: Any, group: Any) -> tuple[Any, Any]:
        result = self._rule(weight, grad, state, {name: group[name] for name in self.defaults})
        value, changed = result if type(result) is list and len(result) == 2 else (result, {})
        if not isinstance(value, DENSE) or type(changed) is not dict:
            raise DTypeError("An optimizer's update must give the new weight, or [weight, state].")
        if value.shape != weight.shape:
            raise ShapeError(f"update gave shape {value.shape} for a weight of {weight.shape}.")
        return value.eval(), changed


def register_optimizer(
    name: Any,
    update: Any,
    initial_state: Any = None,
    *,
    settings: Any = None,
    replace: Any = False,
) -> Builtin:
    """Names the optimizer for networks, and gives a function that makes one for any tensors."""
    from opwright import networks

    for function in (update, *([] if initial_state is None else [initial_state])):
        if not callable(function):
            raise DTypeError(f"register_optimizer needs a function, not {kind_of(function)}.")
    if type(settings) not in (dict, type(None)):
        raise DTypeError(f"An optimizer's settings are a dictionary, not {kind_of(settings)}.")
    defaults = {"lr": 1e-3, **(settings or {})}
    if bad := [x for x in defaults if x == "params" or not str(x).isidentifier()]:
        raise ArgumentError(f"An optimizer cannot have a setting named {bad[0]!r}.")

    def make(params: Any, lr: Any = defaults["lr"], **options: Any) -> _Optimizer:
        given = {key: float(x) if type(x) is int else x for key, x in {"lr": lr, **options}.items()}
        return _Optimizer(params, defaults | given, update, initial_state)

    # Networks and Cortex check options against the signature.
    first = list(inspect.signature(make).parameters.values())[:2]
    keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    others = [keyword(key, default=x) for key, x in defaults.items() if key != "lr"]
    vars(make)["__signature__"] = inspect.Signature([*first, *others])
    networks.register_optimizer(name, make, replace=replace)
    return Native(name, make, traceable=False)
