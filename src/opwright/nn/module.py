"""`Module`: a tree of named parameters."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Self

from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.context import guard, no_grad
from opwright.frontend.derivatives import clear_gradients
from opwright.frontend.hosts import extra
from opwright.frontend.tensor import Array, Tensor
from opwright.ops.create import tensor


class Parameter(Tensor):
    """A tensor that a module lists as one of its own when it is assigned to an attribute."""

    def __init__(self, data: Array, requires_grad: bool = True) -> None:
        super().__init__(tensor(data).numpy())
        self.requires_grad = requires_grad


class Module:
    """The base of layers and models. A subclass assigns its members and defines `forward`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module).update(_members={}, _revision=0, _training=True)
        return module

    _members: dict[str, Parameter | Module]
    _revision: int
    _training: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watched_members()
        return self.forward(*args, **kwargs)

    def _watched_members(self) -> dict[str, Parameter | Module]:
        """A `jit` function that looks at the members is traced again when they change."""
        guard((id(self), "members"), lambda: self._revision)
        return self._members

    def __getattr__(self, name: str) -> Any:
        try:
            return self._watched_members()[name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter | Module):
            if hasattr(type(self), name):
                raise ArgumentError(f"'{name}' is taken by the class {type(self).__name__}.")
            vars(self).pop(name, None)
            if self._members.get(name) is not value:
                self._members[name] = value
                self._revision += 1
            return
        if name in self._members:
            if value is not None and name not in vars(self):
                raise DTypeError(
                    f"'{name}' must stay a Parameter, a Module or None. To change a parameter's "
                    "values, use .copy_() under ow.no_grad()."
                )
            delattr(self, name)
        # `checkpoint(layer)` is not a module, but the layer's parameters must still be found.
        inner = inspect.unwrap(value) if callable(value) else None
        if isinstance(inner, Module) and inner not in self.modules():
            self._members[name] = inner
            self._revision += 1
        old = vars(self).get(name)
        if old is not value and (isinstance(old, Tensor) or isinstance(value, Tensor)):
            self._revision += 1
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._members.pop(name, None) is None or name in vars(self):
            super().__delattr__(name)
        self._revision += 1

    @property
    def training(self) -> bool:
        guard((id(self), "training"), lambda: self._training)
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = mode

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def _walk(
        self, prefix: str = "", above: tuple[Module, ...] = ()
    ) -> Iterator[tuple[str, Parameter | Module]]:
        members = self._watched_members().items()
        for name, member in sorted(members, key=lambda item: isinstance(item[1], Module)):
            yield prefix + name, member
            if isinstance(member, Module) and member not in (self, *above):
                yield from member._walk(f"{prefix}{name}.", (self, *above))

    def modules(self) -> Iterator[Module]:
        """This module and all those below it, each once."""
        below = (member for _, member in self._walk() if isinstance(member, Module))
        return iter({id(module): module for module in (self, *below)}.values())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """A parameter with several names comes once, under the first."""
        seen = set()
        for name, member in self._walk():
            if isinstance(member, Parameter) and id(member) not in seen:
                seen.add(id(member))
                yield name, member

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def to_torch(self) -> Any:
        """A `torch.nn.Module` that runs this one on our kernels, in its parameters' memory."""
        parameters = {name: x for name, x in self._walk() if isinstance(x, Parameter)}
        return extra("opwright.bridges.torch.module", "torch").TorchModule(self, parameters)

    def state_dict(self) -> dict[str, Tensor]:
        """Every parameter under every name. The tensors share the parameters' memory."""
        return {name: x.detach() for name, x in self._walk() if isinstance(x, Parameter)}

    def load_state_dict(self, state_dict: Mapping[str, Array]) -> None:
        """Copies the values in. Nothing changes unless all the names and shapes match."""
        own = self.state_dict()
        missing, unexpected = own.keys() - state_dict.keys(), state_dict.keys() - own.keys()
        if missing or unexpected:
            raise ArgumentError(
                f"The state does not fit {type(self).__name__}. Missing: {sorted(missing)}. "
                f"Unexpected: {sorted(unexpected)}."
            )
        values = {name: tensor(value) for name, value in state_dict.items()}
        for name, value in values.items():
            if value.shape != own[name].shape:
                raise ShapeError(f"'{name}' needs shape {own[name].shape}, not {value.shape}.")
        with no_grad():
            for name, value in values.items():
                own[name].copy_(value)
