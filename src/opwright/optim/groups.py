"""Parameter groups, whose settings a compiled step follows."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from opwright.errors import UnfusableError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.outside.varying import present
from opwright.runtime.context import current, follow, guard, live_setting

_FLOATS, _SEQUENCES = (float, np.floating), (tuple, list)


class Group(dict[str, Any]):
    """A dictionary. While a function is traced, its floats are values read afresh on each call."""

    _followed = ()

    def __getitem__(self, name: str) -> Any:
        value = self._stored(name)
        if not current.trace:
            return value
        if name != "params":
            return _live(self.key(name), partial(self._stored, name))
        guard(self.key(name), lambda: self._stored(name) is value)
        follow(value)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        if current.trace:
            raise UnfusableError(current.trace.name, "changes a setting of an optimizer")
        super().__setitem__(name, value)

    def __contains__(self, name: object) -> bool:
        guard((id(self), name, "is there"), partial(dict.__contains__, self, name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def key(self, name: str) -> tuple[Hashable, ...]:
        """What a trace calls this setting."""
        return id(self), name

    def is_on(self, name: str) -> bool:
        """Whether a setting is other than 0. A step that asks is traced again if that changes."""
        guard((*self.key(name), "is on"), lambda: bool(self._stored(name)))
        return bool(self._stored(name))

    def _stored(self, name: str) -> Any:
        return dict.__getitem__(self, name)


class _View(Group):
    """Of a plain dictionary that the user put in a group's place, and may go on changing."""

    def __init__(self, source: dict[str, Any]) -> None:
        super().__init__(source)
        self._source = source

    def key(self, name: str) -> tuple[Hashable, ...]:
        return id(self._source), name

    def _stored(self, name: str) -> Any:
        return present(self._source[name])


def as_group(group: dict[str, Any]) -> Group:
    return group if isinstance(group, Group) else _View(group)


def _live(key: tuple[Hashable, ...], read: Callable[[], Any]) -> Any:
    """A change to anything but a float traces again."""

    def fixed_part() -> Any:
        if isinstance(now := read(), _FLOATS):
            return float
        if isinstance(now, _SEQUENCES):
            return tuple, len(now)
        return (Tensor, id(now)) if isinstance(now, Tensor) else now

    def item(n: int) -> Any:
        return _live((*key, n), lambda: read()[n])

    guard(key, fixed_part)
    if isinstance(value := read(), tuple | list):
        return tuple(map(item, range(len(value))))
    return live_setting(key, read) if isinstance(value, (*_FLOATS, Tensor)) else value
