"""Shape signatures such as "... d, d -> ... d"."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.errors import ArgumentError, ShapeError
from opwright.ir.build import broadcast_together
from opwright.ir.node import Shape

_ANY = "..."
_AXIS = re.compile(r"\.\.\.|[^\W\d]\w*|[0-9]+")

Pattern = tuple[str, ...]


class Shapes:
    """One pattern for each of the first parameters, and one for each result.

    A name stands for one length throughout, a number for itself, and `...` for any axes. What `...`
    takes from the arguments must broadcast together, and is what it stands for in a result.
    """

    def __init__(self, text: str, owner: str, parameters: Sequence[str]) -> None:
        self.text, self._owner, self._parameters = text, owner, parameters
        sides = text.split("->") if isinstance(text, str) else []
        if len(sides) != 2:
            raise ArgumentError(
                f"The shapes of {owner} must read like 'n d, d -> n', not {text!r}."
            )
        self.inputs, self.outputs = ([self._parsed(x) for x in side.split(",")] for side in sides)
        if len(self.inputs) > len(parameters):
            raise ArgumentError(
                f"{owner} has {len(parameters)} positional parameters, but the shapes {text!r} "
                f"describe {len(self.inputs)}."
            )

    def _parsed(self, text: str) -> Pattern:
        axes = tuple(text.replace(_ANY, f" {_ANY} ").split())
        if axes.count(_ANY) > 1 or not all(map(_AXIS.fullmatch, axes)):
            raise ArgumentError(
                f"In the shapes of {self._owner}, {text.strip()!r} is not a list of names and "
                "numbers with at most one '...'."
            )
        return axes

    def check_arguments(self, arguments: dict[str, Any]) -> "Sizes":
        sizes = Sizes(self._owner)
        for name, pattern in zip(self._parameters, self.inputs, strict=False):
            if arguments.get(name) is not None:
                sizes.add_batch(name, sizes.match(name, pattern, np.shape(arguments[name])))
        return sizes

    def check_results(self, sizes: "Sizes", results: Sequence[Any]) -> None:
        if len(results) != len(self.outputs):
            raise ShapeError(
                f"{self._owner} returned {len(results)} arrays, but its shapes {self.text!r} "
                f"promise {len(self.outputs)}."
            )
        for n, (pattern, result) in enumerate(zip(self.outputs, results, strict=True), 1):
            name = "the result" if len(results) == 1 else f"result {n}"
            batch = sizes.match(name, pattern, result.shape)
            if _ANY in pattern and batch != sizes.batch:
                raise ShapeError(
                    f'{self._owner} needs "..." to be {sizes.batch}, as in its arguments, but '
                    f"{name} has {batch}."
                )


class Sizes:
    """What the names stand for in one call."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.batch: Shape = ()
        self._lengths: dict[str, tuple[int, str]] = {}

    @property
    def lengths(self) -> dict[str, int]:
        return {axis: length for axis, (length, _) in self._lengths.items()}

    def match(self, name: str, pattern: Pattern, shape: Shape) -> Shape:
        """Returns the axes that `...` took."""
        named = [axis for axis in pattern if axis != _ANY]
        spare, at = len(shape) - len(named), pattern.index(_ANY) if _ANY in pattern else 0
        lengths = dict(enumerate((*shape[:at], *shape[at + spare :])))
        fixed = all(lengths.get(n) == int(x) for n, x in enumerate(named) if x.isdecimal())
        if spare < 0 or (spare and _ANY not in pattern) or not fixed:
            raise ShapeError(
                f'{self.owner} needs {name} to have the shape "{" ".join(pattern)}", not {shape}.'
            )
        for axis, length in zip(named, lengths.values(), strict=True):
            known, source = self._lengths.setdefault(axis, (length, name))
            if known != length:
                raise ShapeError(
                    f'{self.owner} needs one size for "{axis}", but {source} has {known} and '
                    f"{name} has {length}."
                )
        return shape[at : at + spare]

    def add_batch(self, name: str, batch: Shape) -> None:
        if (common := broadcast_together([self.batch, batch])) is None:
            raise ShapeError(
                f'{self.owner} cannot broadcast the "..." of {name}, {batch}, with that of the '
                f"arguments before it, {self.batch}."
            )
        self.batch = common
