"""Nested tuples, lists and dictionaries of arguments or results."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from opwright.errors import DTypeError


class Composite:
    """An object made of arrays, which passes in and out of compiled functions as a tuple does."""

    def _parts(self) -> tuple[Any, ...]:
        """The arguments from which its class makes it again."""
        raise NotImplementedError


_CONTAINERS = (tuple, list, dict, Composite)


def map_leaves(function: Callable[[Any], Any], tree: Any, keeps_classes: bool = False) -> Any:
    """With `keeps_classes`, a container whose class would be lost counts as a leaf."""
    if not isinstance(tree, _CONTAINERS):
        return function(tree)
    if isinstance(tree, Composite):
        return type(tree)(*map_leaves(function, tree._parts(), keeps_classes))
    if keeps_classes and type(tree) not in _CONTAINERS and not hasattr(tree, "_fields"):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, value, keeps_classes) for key, value in tree.items()}
    return sequence_like(tree, [map_leaves(function, item, keeps_classes) for item in tree])


def sequence_like(model: Any, items: list[Any]) -> Any:
    if hasattr(model, "_fields"):
        return type(model)(*items)
    return items if isinstance(model, list) else tuple(items)


def containers(tree: Any) -> list[Any]:
    """Its lists and dictionaries, outer ones first."""
    if not isinstance(tree, tuple | list | dict):
        return []
    inner = [y for x in (tree.values() if isinstance(tree, dict) else tree) for y in containers(x)]
    return inner if isinstance(tree, tuple) else [tree, *inner]


class Copies:
    """A tree with other leaves, for code that may change its lists and dictionaries."""

    def __init__(self, tree: Any, convert: Callable[[Any], Any] = lambda leaf: leaf) -> None:
        self.tree = map_leaves(convert, tree)
        self.pairs = list(zip(containers(tree), containers(self.tree), strict=True))
        self._before = [copy.copy() for _, copy in self.pairs]
        self.originals: dict[int, Any] = {}
        """By the id of what stands for them."""
        if self.pairs:
            self.originals = dict(zip(map(id, leaves(self.tree)), leaves(tree), strict=True))
            self.originals |= {id(copy): original for original, copy in self.pairs}

    def changed(self) -> list[tuple[Any, Any]]:
        """Each container whose copy has been changed, with that copy."""
        states = zip(self.pairs, self._before, strict=True)
        return [pair for pair, before in states if _identities(pair[1]) != _identities(before)]

    def write_back(self, convert: Callable[[Any], Any] = lambda leaf: leaf) -> None:
        def restored(x: Any) -> Any:
            return (
                self.originals[id(x)] if id(x) in self.originals else map_leaves(convert, x, True)
            )

        for original, copy in self.changed():
            original.clear()
            if isinstance(original, dict):
                original.update({key: restored(x) for key, x in copy.items()})
            else:
                original.extend(map(restored, copy))


def _identities(container: Any) -> list[int]:
    return list(
        map(id, [*container, *container.values()] if type(container) is dict else container)
    )


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def filled(tree: Any, values: Iterable[Any]) -> Any:
    """`tree`, with `values` for its leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def present(tree: Any) -> list[Any]:
    """Its leaves, but for None."""
    return [x for x in leaves(tree) if x is not None]


def refilled(tree: Any, values: Iterable[Any]) -> Any:
    """`filled`, with each None left in its place."""
    remaining = iter(values)
    return map_leaves(lambda x: None if x is None else next(remaining), tree)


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
        return sequence_like(model, list(map(arranged_as, model, tree)))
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
