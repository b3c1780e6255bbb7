"""Nested tuples, lists and dictionaries of arguments or results."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from opwright.errors import DTypeError


class Composite:
    """An object made of arrays, which passes in and out of compiled functions as a tuple does."""

    def _parts(self) -> tuple[Any, ...]:
        """The arguments from which its class makes it again."""
        raise NotImplementedError


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Composite):
        return type(tree)(*map_leaves(function, tree._parts()))
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return _sequence_like(tree, [map_leaves(function, item) for item in tree])
    return function(tree)


def _sequence_like(model: Any, items: list[Any]) -> Any:
    if hasattr(model, "_fields"):
        return type(model)(*items)
    return items if isinstance(model, list) else tuple(items)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def filled(tree: Any, values: Iterable[Any]) -> Any:
    """`tree`, with `values` for its leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def outline(tree: Any) -> str:
    """Its structure, for an error message."""
    return str(map_leaves(lambda leaf: None if leaf is None else "array", tree)).replace(
        "'array'", "array"
    )


def arranged_as(model: Any, tree: Any) -> Any:
    """`tree`, with the kinds of sequence and the order of keys that `model` has, where it can."""
    if isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        return {key: arranged_as(model[key], tree[key]) for key in model}
    if (
        isinstance(model, tuple | list)
        and isinstance(tree, tuple | list)
        and len(model) == len(tree)
    ):
        return _sequence_like(model, list(map(arranged_as, model, tree)))
    return tree


def static_key(value: Any, owner: str) -> Hashable:
    """Tells apart values that Python calls equal, such as 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, float | complex | slice):
        return repr(value)
    try:
        hash(value)
    except TypeError:
        raise DTypeError(
            f"{owner} got a {type(value).__name__}, which is neither an array nor hashable."
        ) from None
    return type(value).__qualname__, value
