"""Modules that hold other modules, or parameters."""

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from opwright.errors import BoundsError, DTypeError
from opwright.frontend.tensor.tensor import Array
from opwright.nn.checks import name_of
from opwright.nn.module import Module, Parameter
from opwright.runtime.array_libraries import library_of


def _checked_module(container: Module, item: Any) -> Module:
    if not isinstance(item, Module):
        raise DTypeError(f"{name_of(container)} holds modules, not {type(item).__name__}.")
    return item


class _Numbered(Module):
    """Its items are the members of one kind, and are named by their positions."""

    _kind: type[Any] = Module

    def _as_item(self, value: Any) -> Any:
        return _checked_module(self, value)

    def _sliced(self, named: list[tuple[str, Any]]) -> Any:
        return ModuleList(item for _, item in named)

    def append(self, module: Any) -> Self:
        """Adds an item at the end, named by its position."""
        position = len(self)
        while str(position) in self._members:  # Names that were given may be numbers too.
            position += 1
        setattr(self, str(position), self._as_item(module))
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        """Appends each item."""
        for item in items:
            self.append(item)
        return self

    def __iter__(self) -> Iterator[Any]:
        return (item for _, item in self._own(self._kind))

    def __len__(self) -> int:
        return len(self._own(self._kind))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._sliced(self._own(self._kind)[index])
        return self._named_at(index)[1]

    def __setitem__(self, index: int, item: Any) -> None:
        setattr(self, self._named_at(index)[0], self._as_item(item))

    def _named_at(self, index: int) -> tuple[str, Any]:
        named = self._own(self._kind)
        if not -len(named) <= operator.index(index) < len(named):
            raise BoundsError(f"{name_of(self)} has {len(named)} items, so no index {index}.")
        return named[index]


class ModuleList(_Numbered):
    """A list whose modules count as members, which those of a plain list do not."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class Sequential(_Numbered):
    """Calls its modules one after another. A single dictionary gives them names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, self._as_item(module))
        else:
            self.extend(modules)

    def _sliced(self, named: list[tuple[str, Any]]) -> Any:
        if all(name.isdigit() for name, _ in named):
            return Sequential(*(module for _, module in named))
        return Sequential(dict(named))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ParameterList(_Numbered):
    """An array that is not yet a parameter is copied into one."""

    _kind = Parameter

    def __init__(self, values: Iterable[Array] | None = None) -> None:
        self.extend(() if values is None else values)

    def _as_item(self, value: Any) -> Parameter:
        if not library_of(value):
            raise DTypeError(f"{name_of(self)} holds arrays, not {type(value).__name__}.")
        return value if isinstance(value, Parameter) else Parameter(value)

    def _sliced(self, named: list[tuple[str, Any]]) -> Any:
        return ParameterList(item for _, item in named)

    def extra_repr(self) -> str:
        """What printing shows between its brackets."""
        return ", ".join(f"{parameter.dtype} {parameter.shape}" for parameter in self)


class ModuleDict(Module):
    """Modules by name, in the order in which they were added."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        self.update(() if modules is None else modules)

    def _by_name(self) -> dict[str, Any]:
        return dict(self._own(Module))

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Adds the modules. One whose name is taken replaces the old one in its place."""
        for name, module in dict(modules).items():
            self[name] = module

    def __getitem__(self, key: str) -> Any:
        return self._by_name()[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, _checked_module(self, module))

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def pop(self, key: str) -> Any:
        """Removes a module and returns it."""
        module = self[key]
        delattr(self, key)
        return module

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name())

    def __len__(self) -> int:
        return len(self._by_name())

    def keys(self) -> KeysView[str]:
        """The names, as they are now."""
        return self._by_name().keys()

    def values(self) -> ValuesView[Any]:
        """The modules, as they are now."""
        return self._by_name().values()

    def items(self) -> ItemsView[str, Any]:
        """The pairs of a name and a module, as they are now."""
        return self._by_name().items()
