"""Reading and writing elements, and reading members."""

import sys
from types import ModuleType
from typing import Any

import opwright as ow
from opwright.cortex.conversion import as_array, as_indices, from_python, with_integers
from opwright.cortex.native import Builtin, Native
from opwright.cortex.operators import binary, updated, writing_to
from opwright.cortex.source import suggestion
from opwright.cortex.values import (
    DENSE,
    TENSORS,
    fixed,
    kind_of,
    leaves_of,
    mapped,
    quoted,
    whole,
)
from opwright.errors import ArgumentError, BoundsError, DTypeError, TraceError
from opwright.frontend.tracing.outside.varying import present
from opwright.ir.dtypes import is_inexact
from opwright.nn import Module
from opwright.runtime.context import current, guard


def _sole_counts() -> tuple[int, int]:
    local: list[Any] = [[]]
    return sys.getrefcount(local), sys.getrefcount(local[0])


SOLE_IN_LOCAL, SOLE_IN_ITEM = _sole_counts()
"""What `getrefcount` says of a value with one holder. It depends on the version of Python."""


def copied(value: Any) -> Any:
    """The copy is shallow. It gives the items a second holder, so each is copied in its turn."""
    return value.copy() if type(value) in (list, dict) else value


def owned(container: Any, index: list[Any]) -> Any:
    """An element, ready to be written to: copied first if anything else holds it."""
    if type(container) not in (list, dict):
        return element(container, index)
    key = existing(container, index)
    if sys.getrefcount(container[key]) > SOLE_IN_ITEM:
        container[key] = copied(container[key])
    return container[key]


def is_indexable(value: Any) -> bool:
    return type(value) in (list, dict, str) or (isinstance(value, DENSE) and value.shape != ())


def as_key(value: Any) -> Any:
    if type(value := fixed(value)) not in (str, float):
        raise DTypeError(f"A dictionary's key is a string or a number, not {kind_of(value)}.")
    return value


def _single(container: Any, index: list[Any]) -> Any:
    if type(container) not in (list, dict, str):
        raise DTypeError(f"Cannot index or call {kind_of(container)}.")
    if len(index) != 1:
        kind = kind_of(container).capitalize()
        raise ArgumentError(f"{kind} takes one index, but got {len(index)}.")
    return index[0]


def _bounds(part: slice) -> slice:
    ends = (part.start, part.stop, part.step)
    start, stop, step = (x if x is None else whole(x, "Each part of a slice") for x in ends)
    if step == 0:
        raise ArgumentError("The step of a slice cannot be 0.")
    return slice(start, stop, step)


def _tensor_index(index: list[Any]) -> tuple[Any, ...]:
    def converted(part: Any) -> Any:
        if type(part) is slice:
            return _bounds(part)
        if part is None or part is ...:
            return part
        return as_indices(part) if isinstance(part, (list, *DENSE)) else whole(part, "An index")

    return tuple(map(converted, index))


def element(container: Any, index: list[Any]) -> Any:
    if isinstance(container, DENSE):
        return container[_tensor_index(index)]
    key = _single(container, index)
    if type(container) is dict:
        return container[existing(container, index)]
    if type(key) is slice:
        return container[_bounds(key)]
    position = whole(key, "An index")
    return container[position] if 0 <= position < len(container) else None


def existing(container: Any, index: list[Any]) -> Any:
    """The key or position of an element that must be there."""
    key = _single(container, index)
    if type(container) is dict:
        if (key := as_key(key)) not in container:
            close = suggestion(str(key), (x for x in container if type(x) is str))
            raise BoundsError(f"This dictionary has no key {quoted(key)}.{close}")
        return key
    if type(container) is str:
        raise DTypeError("A string cannot be changed. Build a new one.")
    if not 0 <= (position := whole(key, "An index")) < len(container):
        raise BoundsError(f"Cannot write at {position} in an array of length {len(container)}.")
    return position


def store(container: Any, index: list[Any], value: Any) -> None:
    """A list or a dict must be `owned`."""
    if isinstance(container, DENSE):
        value = as_array(value if is_inexact(container.dtype) else with_integers(fixed(value)))
        with writing_to(container):
            container[_tensor_index(index)] = value
    elif type(container) is dict:
        container[as_key(_single(container, index))] = value
    else:
        container[existing(container, index)] = value


def write(container: Any, index: list[Any], symbol: str | None, value: Any) -> None:
    """`container[index] := value`, or `+=` and its like if there is a `symbol`."""
    if symbol:
        if type(container) in (list, dict):
            existing(container, index)
        # A tensor's index of arrays gives a copy, so a change in place would be lost.
        change = binary if isinstance(container, ow.Tensor) else updated
        value = change(symbol, element(container, index), value)
    store(container, index, value)


def write_to_member(container: Any, index: list[Any], symbol: str | None, value: Any) -> None:
    """`net.parameters[0] -= step` changes a tensor. `:=` would change only a copy of the array."""
    if not isinstance(container, ow.Tensor) and not (
        symbol and isinstance(element(container, index), ow.Tensor)
    ):
        raise ArgumentError("Only a member's tensors can be changed.")
    write(container, index, symbol, value)


def member(owner: Any, name: str) -> Any:
    is_plain = owner is None or type(fixed(owner)) in (float, bool, str, list, dict)
    if is_plain or hasattr(type(owner), "invoke"):
        hint = f' Write ["{name}"].' * (type(owner) is dict)
        raise DTypeError(f"{kind_of(owner).capitalize()} has no members.{hint}")
    is_exported = not isinstance(owner, ModuleType) or name in owner.__all__
    if name.startswith("_") or not is_exported or not hasattr(owner, name):
        close = suggestion(name, (x for x in dir(owner) if not x.startswith("_") and x != name))
        raise DTypeError(f"There is no member {name} in {kind_of(owner)}.{close}")
    found = present(getattr(owner, name))
    if name == "parameters" and isinstance(owner, Module):
        return list(found())
    if callable(found) and not isinstance(found, Module):
        return _method(owner, name, found)
    if current.trace and not isinstance(owner, TENSORS):
        guard((id(owner), "member", name), lambda: _fingerprint(present(getattr(owner, name))))
    return from_python(found)


def _fingerprint(value: Any) -> Any:
    return mapped(lambda x: id(x) if isinstance(x, TENSORS) else x, from_python(value))


class _Method(Native):
    """Of an object whose state a compiled program cannot follow, unless it is in tensors."""

    def _call(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        result = super()._call(args, keywords)
        if current.trace and any(type(x) in (float, bool, str) for x in leaves_of(result)):
            raise TraceError(
                f"The result of {self.__name__} would never change in a compiled function. "
                "Call it outside, and pass the result in."
            )
        return result


def _method(owner: Any, name: str, found: Any) -> Builtin:
    if not isinstance(owner, TENSORS):
        return _Method(name, found)
    if (
        isinstance(owner, DENSE)
        and name in ow.__all__
        and (name not in ("reshape", "permute", "transpose"))
    ):
        # The function has the annotations, which its method form lacks.
        function = Native(name, getattr(ow, name))
        return Builtin(name, lambda *args, **keywords: function.invoke([owner, *args], keywords))
    return Native(name, found)
