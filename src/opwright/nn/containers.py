"""Modules that hold other modules in order."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from opwright.errors import DTypeError
from opwright.nn.module import Module


class _Numbered(Module):
    def append(self, module: Module) -> Self:
        if not isinstance(module, Module):
            raise DTypeError(f"{type(self).__name__} holds modules, not {type(module).__name__}.")
        setattr(self, str(len(self)), module)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._watched_members().values())

    def __len__(self) -> int:
        return len(self._watched_members())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        for module in list(self)[index]:
            part.append(module)
        return part


class ModuleList(_Numbered):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        for module in modules:
            self.append(module)


class Sequential(_Numbered):
    """Calls its modules one after another."""

    def __init__(self, *modules: Module) -> None:
        for module in modules:
            self.append(module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input
