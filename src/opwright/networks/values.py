"""The kinds of value that settings take, and the checks of them."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Meta
from packaging.version import InvalidVersion, Version

from opwright.errors import ArgumentError, DTypeError, Error

_LARGEST = sys.float_info.max
_DEEPEST = 12
_MOST_VALUES = 2**20

Text = Annotated[str, Meta(max_length=256)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Names = Annotated[tuple[Name, ...], Meta(max_length=256)]
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Amount = Annotated[float, Meta(ge=0, le=_LARGEST)]
_Finite = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST)]
_Whole = Annotated[int, Meta(ge=-(2**53), le=2**53)]
_Numbers = Annotated[tuple[_Whole | _Finite, ...], Meta(max_length=256)]
Options = Annotated[
    dict[Name, bool | _Whole | _Finite | Text | _Numbers | None], Meta(max_length=64)
]

_Entry = TypeVar("_Entry")
fields_of = cache(msgspec.structs.fields)  # It evaluates the annotations on each call.


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Fields that are checked against their annotations, also when they come from Python."""

    def __post_init__(self) -> None:
        for field in fields_of(type(self)):
            what = f"{field.name} of {type(self).__name__}"
            value = checked(what, getattr(self, field.name), field.type)
            msgspec.structs.force_setattr(self, field.name, value)


def checked(what: str, value: Any, kind: Any) -> Any:
    """A copy of `value` as the type `kind`."""
    try:
        return msgspec.convert(plain(value), kind)
    except msgspec.ValidationError as error:
        reason = error.__cause__.message if isinstance(error.__cause__, Error) else error
        raise ArgumentError(f"Cannot use the {what}: {str(reason).rstrip('.')}.") from None


def plain(value: Any) -> Any:
    """As dictionaries, lists and Python's scalars. A cycle or a flood of values is refused."""
    count = 0

    def visit(part: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > _DEEPEST or count > _MOST_VALUES:
            raise ArgumentError(
                f"Settings hold at most {_MOST_VALUES:,} values, nested at most {_DEEPEST} deep."
            )
        if part is None or type(part) in (int, float, bool):
            return part
        if isinstance(part, msgspec.Struct):
            tag = part.__struct_config__.tag
            part = ({"kind": tag} if tag else {}) | msgspec.structs.asdict(part)
        if isinstance(part, Mapping):
            return {_writable(key): visit(item, depth + 1) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [visit(item, depth + 1) for item in part]
        return _writable(part.item() if isinstance(part, np.generic) else part)

    return visit(value, 0)


def _writable(value: Any) -> Any:
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeError:
            raise ArgumentError(f"The text {value[:40]!a} is not valid Unicode.") from None
    return value


def checked_version(version: Any) -> str:
    text: str = checked("version", version, Name)
    try:
        Version(text)
    except InvalidVersion:
        raise ArgumentError(f"A version is written like '1.2.0', not {text!r}.") from None
    return text


def check_options(
    owner: str, function: Callable[..., Any], options: Mapping[str, Any], skip: int = 1
) -> None:
    """`options` must be keywords that `function` takes after its first `skip` arguments."""
    signature = inspect.signature(function)
    try:
        signature.bind(*[None] * skip, **options)
    except TypeError as error:
        taken = ", ".join(list(signature.parameters)[skip:]) or "no options"
        raise ArgumentError(f"{owner} takes {taken}: {error}.") from None
    for name, value in options.items():
        default = getattr(signature.parameters.get(name), "default", None)
        if type(default) in (bool, int, float, str):
            # A default of `2` is as likely to stand for any number as for a count.
            checked(f"{name} of {owner}", value, float if type(default) is int else type(default))


class Table(Generic[_Entry]):
    """Code by name. A file holds only names, so it reaches nothing that is not in a table."""

    def __init__(self, kind: str, built_in: Mapping[str, _Entry]) -> None:
        self._kind, self._built_in, self._entries = kind, frozenset(built_in), dict(built_in)

    def __getitem__(self, name: str) -> _Entry:
        if not isinstance(name, str):
            raise DTypeError(
                f"Give the {self._kind} by name, not as {type(name).__name__}. One of your own "
                f"gets a name from networks.register_{self._kind}."
            )
        if name not in self._entries:
            raise ArgumentError(
                f"The {self._kind} {name!r} is not registered. Use one of "
                f"{', '.join(sorted(self._entries))}, or call networks.register_{self._kind} first."
            )
        return self._entries[name]

    def register(self, name: str, entry: Any, replace: bool) -> Any:
        """Returns `entry`, or a decorator if it is None."""
        name = checked(f"name of the {self._kind}", name, Name)
        if entry is None:
            return lambda decorated: self.register(name, decorated, replace)
        if not callable(entry):
            raise DTypeError(f"The {self._kind} {name!r} must be callable, not {entry!r}.")
        if name in self._built_in:
            raise ArgumentError(f"The {self._kind} {name!r} is built in. Choose another name.")
        if self._entries.get(name, entry) is not entry and not replace:
            raise ArgumentError(f"The {self._kind} {name!r} exists already. Pass replace=True.")
        self._entries[name] = entry
        return entry
