"""The kinds of Python object that hold others: how each is read, guarded and written."""

import functools
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from types import FunctionType, MappingProxyType, MemberDescriptorType
from typing import Any

from opwright.frontend.tracing.outside.guard import GuardWriter, all_same

MISSING: Any = type("Missing", (), {"__deepcopy__": lambda self, memo: self})()


_BUILTIN = frozenset({OrderedDict, dict, MappingProxyType, list, tuple, deque, set, frozenset})


class Store:
    """Values under keys. Its class methods take the holder, since a later call may have another."""

    is_named = True
    """Whether code reaches its values by name, as with attributes."""
    is_writable = True

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    @property
    def storage(self) -> Any:
        """What holds its values, if another store could have the same."""
        return None

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def fetch(self, guard: GuardWriter, holder: str, key: Any) -> str:
        """An expression for one value."""
        raise NotImplementedError

    def expect_keys(self, guard: GuardWriter, holder: str, keys: Mapping[Any, Any]) -> None:
        """Requires just these keys, in this order."""

    def expect_absent(self, guard: GuardWriter, holder: str, keys: frozenset[Any]) -> None:
        """Requires that it has none of these keys."""

    @classmethod
    def put(cls, holder: Any, key: Any, value: Any) -> None:
        """`MISSING` deletes."""
        raise NotImplementedError


class Items(Store):
    is_named = False

    @staticmethod
    def _mapping(holder: Any) -> Any:
        return holder

    def _expression(self, guard: GuardWriter, holder: str) -> str:
        return holder

    @property
    def storage(self) -> Any:
        return self._mapping(self.holder)

    def read(self) -> dict[Any, Any]:
        mapping = self._mapping(self.holder)
        return dict(_builtin(mapping).items(mapping))

    def fetch(self, guard: GuardWriter, holder: str, key: Any) -> str:
        mapping, name = self._expression(guard, holder), guard.constant(key)
        if type(self._mapping(self.holder)) is dict or self.is_named:
            return f"{mapping}[{name}]"
        # A subclass may answer for a key that it lacks, or even add it.
        return guard.call(_builtin(self.holder).get, mapping, name, guard.constant(MISSING))

    def expect_keys(self, guard: GuardWriter, holder: str, keys: Mapping[Any, Any]) -> None:
        mapping = self._expression(guard, holder)
        if not keys:
            guard.refuse(mapping)
        elif all(type(key) is str for key in keys):
            guard.expect_equal(f"[*{mapping}]", list(keys))
        else:
            guard.refuse(f"not {guard.call(all_same, mapping, guard.constant(list(keys)))}")

    def expect_absent(self, guard: GuardWriter, holder: str, keys: frozenset[Any]) -> None:
        mapping = self._expression(guard, holder)
        if len(keys) > 3:
            guard.refuse(f"not {mapping}.keys().isdisjoint({guard.constant(keys)})")
        else:
            guard.refuse(" or ".join(f"{guard.constant(key)} in {mapping}" for key in keys))

    @classmethod
    def put(cls, holder: Any, key: Any, value: Any) -> None:
        mapping = cls._mapping(holder)
        if value is MISSING:
            _builtin(mapping).pop(mapping, key, None)
        else:
            _builtin(mapping).__setitem__(mapping, key, value)


class Variables(Items):
    """A module's globals."""

    is_named = True


class Attributes(Items):
    is_named = True

    @staticmethod
    def _mapping(holder: Any) -> Any:
        if isinstance(type(holder).__getattribute__, FunctionType):
            return object.__getattribute__(holder, "__dict__")
        return holder.__dict__

    def _expression(self, guard: GuardWriter, holder: str) -> str:
        if isinstance(type(self.holder).__getattribute__, FunctionType):
            return guard.assign(guard.call(self._mapping, holder))
        return guard.assign(f"{holder}.__dict__")


class _SteadyAttributes(Attributes):
    def expect_absent(self, guard: GuardWriter, holder: str, keys: frozenset[Any]) -> None:
        """It seldom gains a name, so counting them comes first."""
        mapping, count = self._expression(guard, holder), len(self.storage)
        guard.refuse(
            f"len({mapping}) != {count} and not {guard.constant(keys)}.isdisjoint({mapping})"
        )


class TensorAttributes(_SteadyAttributes):
    """Those that users have put on a tensor."""

    def read(self) -> dict[Any, Any]:
        return {name: x for name, x in super().read().items() if _is_users(name)}

    def expect_keys(self, guard: GuardWriter, holder: str, keys: Mapping[Any, Any]) -> None:
        own = guard.constant([*keys])
        guard.refuse(
            f"[*filter({guard.constant(_is_users)}, {self._expression(guard, holder)})] != {own}"
        )

    def expect_absent(self, guard: GuardWriter, holder: str, keys: frozenset[Any]) -> None:
        super().expect_absent(guard, holder, frozenset(filter(_is_users, keys)))


@functools.cache
def _is_users(name: str) -> bool:
    return not name.startswith("_") and name not in ("device", "dtype", "shape")


class ClassAttributes(_SteadyAttributes):
    @classmethod
    def put(cls, holder: Any, key: Any, value: Any) -> None:
        _set_attribute(type, holder, key, value)


class Fields(Store):
    """Attributes that are not in a dictionary: slots, a cell's content, a function's code."""

    def __init__(self, holder: Any, names: Iterable[str], *, is_writable: bool = True) -> None:
        super().__init__(holder)
        self._names, self.is_writable = tuple(names), is_writable

    @staticmethod
    def _get(holder: Any, name: str) -> Any:
        try:
            return object.__getattribute__(holder, name)
        except (AttributeError, ValueError):  # The latter is an empty cell's.
            return MISSING

    def read(self) -> dict[Any, Any]:
        return {name: self._get(self.holder, name) for name in self._names}

    def fetch(self, guard: GuardWriter, holder: str, key: Any) -> str:
        is_builtin = type(self.holder).__module__ == "builtins"
        if is_builtin and self._get(self.holder, key) is not MISSING:
            return f"{holder}.{key}"
        return guard.call(self._get, holder, guard.constant(key))

    @classmethod
    def put(cls, holder: Any, key: Any, value: Any) -> None:
        _set_attribute(object, holder, key, value)


class Elements(Store):
    """Of a list, tuple, deque or set, by position."""

    is_named = False

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.is_writable = isinstance(holder, list | deque)

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(_builtin(self.holder).__iter__(self.holder)))

    def fetch(self, guard: GuardWriter, holder: str, key: Any) -> str:
        if isinstance(self.holder, set | frozenset):
            holder = guard.assign(f"[*{holder}]")
        return f"{holder}[{key:d}]"

    def expect_keys(self, guard: GuardWriter, holder: str, keys: Mapping[Any, Any]) -> None:
        guard.refuse(f"len({holder}) != {len(keys)}")

    @classmethod
    def put(cls, holder: Any, key: Any, value: Any) -> None:
        holder[key] = value


class Referent(Store):
    """What a context variable holds, or a weak reference points to."""

    is_named = is_writable = False

    @staticmethod
    def _get(holder: Any) -> Any:
        if not isinstance(holder, ContextVar):
            return holder()
        try:
            return holder.get()
        except LookupError:
            return MISSING

    def read(self) -> dict[Any, Any]:
        return {0: self._get(self.holder)}

    def fetch(self, guard: GuardWriter, holder: str, key: Any) -> str:
        return guard.call(self._get, holder)

    @classmethod
    def put(cls, holder: Any, key: Any, value: Any) -> None:
        if value is not MISSING:  # Only the token of a `set` can take it back.
            holder.set(value)


class Bytes(Store):
    """The memory of an `array.array`, a `bytearray` or a value of `ctypes`."""

    is_named = is_writable = False

    def __init__(self, holder: Any) -> None:
        super().__init__(memoryview(holder).obj)

    def read(self) -> dict[Any, Any]:
        return {0: bytes(self.holder)}

    def fetch(self, guard: GuardWriter, holder: str, key: Any) -> str:
        return f"bytes({holder})"

    @classmethod
    def put(cls, holder: Any, key: Any, value: Any) -> None:
        memoryview(holder).cast("B")[:] = value


def _builtin(container: Any) -> Any:
    """Its nearest class that is not written in Python, whose methods run none of the user's."""
    return next(x for x in type(container).__mro__ if x in _BUILTIN)


def _set_attribute(base: Any, holder: Any, name: str, value: Any) -> None:
    if value is MISSING:
        base.__delattr__(holder, name)
    else:
        base.__setattr__(holder, name, value)


def slots_of(kind: type) -> list[str]:
    classes = (x for x in kind.__mro__ if "__slots__" in vars(x))
    return [name for x in classes for name, y in vars(x).items() if type(y) is MemberDescriptorType]


def refill(container: Any, values: Any) -> None:
    """Gives a list, deque, set or dictionary other contents."""
    builtin = _builtin(container)
    builtin.clear(container)
    if isinstance(container, dict):
        for key, value in values.items():
            builtin.__setitem__(container, key, value)
    else:
        (builtin.update if isinstance(container, set) else builtin.extend)(container, values)


def extend(container: Any, values: Any) -> None:
    _builtin(container).extend(container, values)
