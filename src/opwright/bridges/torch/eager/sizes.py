"""Symbolic result shapes for PyTorch's compiler, from a tracer that knows only concrete ones.

A length is fitted as linear in each symbol, from traces at neighbouring sizes, and tested at
others. A symbol that does not fit is fixed at its present value, which makes PyTorch compile again
when it changes. A fit can still be wrong far away, so each run checks it.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.errors import TraceError
from opwright.ir.node import Shape
from opwright.runtime.operation import Operation

ShapeRule = Callable[[Sequence[Shape]], list[Shape]]

_MOST_SYMBOLS = 4
_TESTED_STEPS = (3, 64, 4097)

_fits: dict[str, list["_Fit"]] = {}


def present(shape: Sequence[Any]) -> Shape:
    """Reading a length this way does not fix it."""
    return tuple(n if isinstance(n, int) else n.node.hint for n in shape)


class _Fit:
    """`places[s]` are the (tensor, axis) at which symbol s stands."""

    def __init__(self, rule: ShapeRule, shapes: list[Shape], places: list[list[tuple[int, int]]]):
        self.shapes, self.places = shapes, places
        self.origin = [shapes[n][axis] for (n, axis), *_ in places]
        corners = itertools.product((0, 1), repeat=len(places))
        self.corners = {steps: rule(self._moved(steps)) for steps in corners}
        for size in _TESTED_STEPS if places else ():
            steps = [size + n for n in range(len(places))]
            if self._at(steps) != rule(self._moved(steps)):
                raise TraceError("not linear")
        self.least = [self._least(rule, n) for n in range(len(places))]

    def _least(self, rule: ShapeRule, symbol: int) -> int:
        """The length down to which it holds, as `x[-16:]` does to 16. PyTorch fixes 0 and 1."""

        def holds(length: int) -> bool:
            steps = [(length - x) * (n == symbol) for n, x in enumerate(self.origin)]
            try:
                return self._at(steps) == rule(self._moved(steps))
            except Exception:  # The user's own code may refuse a size in any way.
                return False

        return 2 if holds(2) else bisect.bisect_left(range(self.origin[symbol]), True, 2, key=holds)

    def _moved(self, steps: Sequence[int]) -> list[Shape]:
        shapes = [list(shape) for shape in self.shapes]
        for places, step in zip(self.places, steps, strict=True):
            for n, axis in places:
                shapes[n][axis] += step
        return list(map(tuple, shapes))

    def _at(self, steps: Sequence[Any]) -> list[Any]:
        weights = [
            math.prod(step if bit else 1 - step for step, bit in zip(steps, corner, strict=True))
            for corner in self.corners
        ]
        return [
            tuple(
                lengths[0]
                if len(set(lengths)) == 1
                else sum(w * n for w, n in zip(weights, lengths, strict=True))
                for lengths in zip(*shapes, strict=True)
            )
            for shapes in zip(*self.corners.values(), strict=True)
        ]

    def results(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return self._at(self._steps(tensors))

    def covers(self, tensors: Sequence[torch.Tensor]) -> bool:
        steps = self._steps(tensors)
        is_long = all(n + x >= m for n, x, m in zip(steps, self.origin, self.least, strict=True))
        return is_long and self._moved(steps) == [tuple(x.shape) for x in tensors]

    def _steps(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        pairs = zip(self.places, self.origin, strict=True)
        return [tensors[n].shape[axis] - start for ((n, axis), *_), start in pairs]


def inferred(name: str, rule: ShapeRule, tensors: Sequence[torch.Tensor]) -> list[Any]:
    shapes = [present(x.shape) for x in tensors]
    if " back " in name:
        # Gradients have the shapes of their inputs.
        return [x.shape for x, flag in zip(tensors, name.split()[-2], strict=False) if flag == "1"]
    # Lengths that are equal now are taken to be one, as PyTorch's own broadcasting would find.
    by_length: dict[int, list[tuple[int, int]]] = {}
    for n, x in enumerate(tensors):
        for axis, length in enumerate(x.shape):
            if isinstance(length, torch.SymInt) and not length.node.expr.is_number:
                by_length.setdefault(shapes[n][axis], []).append((n, axis))
    free = [places for places in by_length.values() if _fitted(rule, shapes, [places])][
        :_MOST_SYMBOLS
    ]
    fit = _fitted(rule, shapes, free) or _Fit(rule, shapes, [])
    for length, places in by_length.items():
        first, *others = (tensors[n].shape[axis] for n, axis in places)
        for other in others if places in fit.places else (first, *others):
            torch._check(other == (first if places in fit.places else length))
    for ((n, axis), *_), least in zip(fit.places, fit.least, strict=True):
        torch._check(tensors[n].shape[axis] >= least)
    if fit.places:
        _fits.setdefault(name, []).append(fit)
    return fit.results(tensors)


def _fitted(
    rule: ShapeRule, shapes: list[Shape], places: list[list[tuple[int, int]]]
) -> _Fit | None:
    try:
        return _Fit(rule, shapes, places)
    except Exception:  # The user's own code may refuse a size in any way.
        return None


def verify(name: str, tensors: Sequence[torch.Tensor], operation: Operation) -> None:
    actual = [shape for shape, _ in operation.outputs]
    for fit in _fits.get(name, ()):
        if fit.covers(tensors) and fit.results(tensors) != actual:
            raise TraceError(
                f"The result shapes of {name.split()[0]} do not follow its arguments' as they did "
                "when it was compiled. Pass dynamic=False to torch.compile."
            )
