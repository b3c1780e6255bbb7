"""What all optimizers share: parameter groups, state, and the walk over the parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.context import guard, live_setting, no_grad
from opwright.frontend.derivatives import clear_gradients
from opwright.frontend.tensor import Tensor


class Optimizer(ABC):
    """Updates parameters from their gradients.

    `param_groups` are plain dictionaries. A number changed in one takes effect on the next step,
    also in a function compiled by `ow.jit`.
    """

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise DTypeError("An optimizer takes a list of tensors, not a single one.")
        self.defaults = dict(defaults)
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        given = list(params)
        if not given:
            raise ArgumentError("The optimizer got no parameters.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    @abstractmethod
    def _initial_state(self, parameter: Tensor) -> dict[str, Tensor]: ...

    @abstractmethod
    def _update(self, parameter: Tensor, grad: Tensor, settings: Mapping[str, Any]) -> None:
        """Changes the parameter and its state in place."""

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if "params" not in param_group:
            raise ArgumentError("A parameter group needs its tensors under 'params'.")
        members = param_group["params"]
        parameters = [members] if isinstance(members, Tensor) else list(members)
        group = {**self.defaults, **param_group, "params": parameters}
        for name in self.defaults:
            if isinstance(group[name], int | float) and not group[name] >= 0:
                raise ArgumentError(f"{name} must be 0 or more, not {group[name]}.")
        if not all(isinstance(parameter, Tensor) for parameter in parameters):
            raise DTypeError("An optimizer's parameters must be Opwright tensors.")
        if any(x.requires_grad and not x._is_leaf_with_grad for x in parameters):
            raise ArgumentError("An optimizer cannot train a tensor that was computed from others.")
        if len({*self.state, *parameters}) < len(self.state) + len(parameters):
            raise ArgumentError("A parameter appears twice in the optimizer.")
        # Made now, because a traced step can update state but not create it.
        self.state.update((parameter, self._initial_state(parameter)) for parameter in parameters)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self._watched_groups():
            clear_gradients(group["params"], set_to_none)

    @no_grad()
    def step(self) -> None:
        """Updates every parameter that has a gradient."""
        for group in self._watched_groups():
            settings = {name: _live(group, name) for name in self.defaults}
            for parameter in group["params"]:
                if (grad := parameter.grad) is not None:
                    self._update(parameter, grad, settings)

    def _watched_groups(self) -> list[dict[str, Any]]:
        guard(id(self), self._identities)
        return self.param_groups

    def _identities(self) -> list[int]:
        """What a traced step holds on to. It must be traced again if any of it is replaced."""
        held: list[Any] = [x for group in self.param_groups for x in (group, *group["params"])]
        return [*map(id, held), *(id(x) for state in self.state.values() for x in state.values())]


def _live(group: dict[str, Any], name: str) -> Any:
    if not isinstance(group[name], tuple | list):
        return live_setting((id(group), name), lambda: group[name])

    def item(n: int) -> Any:
        return live_setting((id(group), name, n), lambda: group[name][n])

    return tuple(map(item, range(len(group[name]))))
