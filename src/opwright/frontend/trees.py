"""Nested tuples, lists and dictionaries of arguments or results."""

from collections.abc import Callable, Hashable
from typing import Any

from opwright.errors import DTypeError


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*items)
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def static_key(value: Any, owner: str) -> Hashable:
    """Tells apart values that Python calls equal, such as 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, float | slice):
        return repr(value)
    try:
        hash(value)
    except TypeError:
        raise DTypeError(
            f"{owner} got a {type(value).__name__}, which is neither an array nor hashable."
        ) from None
    return type(value).__qualname__, value
