"""What all optimizers share: parameter groups, state, and the walk over the parameters."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import isfunction
from typing import Any

import numpy as np

from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import map_leaves
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.jit import jit
from opwright.frontend.transforms.derivatives import clear_gradients
from opwright.ops.create import tensor
from opwright.optim.groups import Group, as_group
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current, no_grad, recording_gradients
from opwright.signals import uninterrupted

State = dict[str, Any]


class Optimizer:
    """Updates parameters from their gradients. A subclass defines `update`, and `initial_state`.

    `param_groups` are dictionaries. A setting changed in one takes effect on the next step,
    also in a function compiled by `ow.jit`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass's own `step` is also taken whole or not at all."""
        super().__init_subclass__(**options)
        if isfunction(step := vars(cls).get("step")):
            cls.step = uninterrupted()(step)  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise DTypeError("An optimizer takes a list of tensors, not a single one.")
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, State] = {}
        self._compiled_update = jit(self._update_in_place)
        given = list(params)
        if not given:
            raise ArgumentError("The optimizer got no parameters.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def initial_state(self, weight: Tensor, group: Group) -> State:
        """The tensors to keep for one parameter, by name."""
        return {}

    def update(
        self, weight: Tensor, grad: Tensor, state: State, group: Group
    ) -> tuple[Array, State]:
        """One parameter's new value, and the entries of its state that change.

        It is compiled, so the floats in `group` are run-time values that Python cannot branch on.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define update.")

    def _check(self, group: Group) -> None:
        """Raises if a group's settings cannot be used."""

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds the tensors under "params". Settings that it lacks are the optimizer's defaults."""
        if "params" not in param_group:
            raise ArgumentError("A parameter group needs its tensors under 'params'.")
        members = param_group["params"]
        if isinstance(members, set):
            raise DTypeError("A set of parameters has no order to save them in. Pass a list.")
        parameters = [members] if isinstance(members, Tensor) else list(members)
        group = Group({**self.defaults, **param_group, "params": parameters})
        self._check(group)
        if not all(isinstance(parameter, Tensor) for parameter in parameters):
            raise DTypeError("An optimizer's parameters must be Opwright tensors.")
        if any(x.requires_grad and not x._is_leaf_with_grad for x in parameters):
            raise ArgumentError("An optimizer cannot train a tensor that was computed from others.")
        if len({*self.state, *parameters}) < len(self.state) + len(parameters):
            raise ArgumentError("A parameter appears twice in the optimizer.")
        # Made now, because a traced step can update state but not create it.
        with no_grad():
            states = {x: self.initial_state(x, group) for x in parameters}
        if not all(isinstance(x, Tensor) for state in states.values() for x in state.values()):
            raise DTypeError("An optimizer's state must be tensors. Count with ow.zeros(()).")
        self.state.update(states)
        self.param_groups.append(group)

    @uninterrupted()
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the parameters' gradients, or without `set_to_none` fills them with zeros."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, after calling `closure` for the loss."""
        with recording_gradients(True):
            loss = closure() if closure else None
        with no_grad():
            updates = [
                self._ready_update(weight, grad, number)
                for number, group in enumerate(self.param_groups)
                for weight in group["params"]
                if (grad := weight.grad) is not None
            ]
            with uninterrupted():
                for update in updates:
                    update()
        return loss

    def _ready_update(self, weight: Tensor, grad: Tensor, number: int) -> Callable[[], Any]:
        """Traced before any update runs, so that an error in one leaves all weights as they are."""
        for kept in self.state[weight].values():
            kept._join(weight)
        arguments, update = (weight, grad, self.state[weight], number), self._compiled_update
        if current.trace:
            return partial(update, *arguments)
        prepared = update.prepare(Arguments(update.signature, arguments, {}), runs_eagerly=True)
        if prepared is None:
            return partial(self._update_in_place, *arguments)
        variant, bound = prepared
        # An update that writes to Python objects must see what the one before it has written.
        return partial(update, *arguments) if variant.deferred else partial(variant.run, *bound)

    def _update_in_place(self, weight: Tensor, grad: Tensor, state: State, number: int) -> None:
        # Copies, so that one entry's new value can be another's old one.
        copies = {name: value.clone() for name, value in state.items()}
        group = as_group(self.param_groups[number])
        value, changed = self.update(weight.clone(), grad.clone(), copies, group)
        weight.copy_(value)
        for name, entry in (copies | changed).items():
            if name not in state:
                raise ArgumentError(f"update gave '{name}', which initial_state does not make.")
            state[name].copy_(entry)

    def _parameters(self) -> list[Tensor]:
        return [x for group in self.param_groups for x in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's layout, where parameters are numbered. The tensors are not copies."""
        numbers = {x: n for n, x in enumerate(self._parameters())}
        return {
            "state": {n: dict(self.state[x]) for x, n in numbers.items() if self.state[x]},
            "param_groups": [
                group | {"params": [numbers[x] for x in group["params"]]}
                for group in self.param_groups
            ],
        }

    @no_grad()
    @uninterrupted()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies settings and state in. Nothing changes unless all of it fits."""
        if not {"state", "param_groups"} <= state_dict.keys():
            raise ArgumentError("An optimizer's state has the keys 'state' and 'param_groups'.")
        ours, theirs = self.param_groups, list(map(Group, state_dict["param_groups"]))
        own_sizes, sizes = ([len(group["params"]) for group in x] for x in (ours, theirs))
        if sizes != own_sizes:
            raise ArgumentError(f"The state has groups of {sizes} parameters, not of {own_sizes}.")
        states = {}
        for own, saved in zip(ours, theirs, strict=True):
            if missing := sorted(self.defaults.keys() - saved.keys()):
                raise ArgumentError(f"The state is not from {type(self).__name__}: no {missing}.")
            self._check(saved)
            for weight, n in zip(own["params"], saved["params"], strict=True):
                fresh = self.initial_state(weight, saved)
                states[weight] = _restored(fresh, state_dict["state"].get(n), n)
        self.state.update(states)
        for own, saved in zip(ours, theirs, strict=True):
            own.update(saved | {"params": own["params"]})


def _restored(fresh: State, saved: State | None, number: int) -> State:
    """PyTorch saves nothing for a parameter that it has never stepped."""
    if not (saved := {name: x for name, x in (saved or {}).items() if x is not None}):
        return fresh
    if not saved.keys() >= fresh.keys():
        raise ArgumentError(f"Parameter {number} needs {sorted(fresh)}, not {sorted(saved)}.")
    for name, entry in fresh.items():
        if (shape := np.shape(saved[name])) != entry.shape:
            raise ShapeError(
                f"'{name}' of parameter {number} needs shape {entry.shape}, not {shape}."
            )
        entry.copy_(tensor(saved[name]) if library_of(saved[name]) else saved[name])
    # These belong to a setting that is now off, or were made by a subclass's own `step`.
    others = {name: x for name, x in saved.items() if name not in fresh}
    return {**fresh, **map_leaves(lambda x: tensor(x) if library_of(x) else x, others)}
