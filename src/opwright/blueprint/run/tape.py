"""Reverse mode across fused runs and foreign functions, for NumPy, which has none of its own."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

import opwright as ow
from opwright.blueprint.run.backends import Arrays
from opwright.frontend.tensor.tensor import Array

Pullback = Callable[[list[Array]], Iterable[tuple[str, Array]]]
"""From the results' cotangents to pairs of an edge and its gradient."""


class Tape:
    def __init__(self, point: Arrays) -> None:
        self._point, self._varying = point, set(point)
        self._entries: list[tuple[Arrays, Pullback]] = []

    def run(self, op: Callable[..., Any], inputs: Arrays, outputs: list[str]) -> Any:
        if not (varying := {edge: x for edge, x in inputs.items() if edge in self._varying}):
            return op(*inputs.values())
        results, pull = ow.vjp(lambda point: op(*(inputs | point).values()), varying)
        self.note(inputs, dict(zip(outputs, results, strict=True)), lambda g: pull(g)[0].items())
        return results

    def note(self, inputs: Collection[str], results: Arrays, pull: Pullback) -> None:
        if not self._varying.isdisjoint(inputs):
            self._varying |= {edge for edge, y in results.items() if y.dtype.kind not in "biu"}
            self._entries.append((results, pull))

    def gradients(self, seeds: Iterable[tuple[str, Array]]) -> Arrays:
        sums: Arrays = {}

        def add(pairs: Iterable[tuple[str, Array]]) -> None:
            for edge, g in pairs:
                sums[edge] = sums[edge] + g if edge in sums else g

        add(seeds)
        for results, pull in reversed(self._entries):
            if not sums.keys().isdisjoint(results):
                add(
                    pull(
                        [sums.pop(x) if x in sums else np.zeros_like(y) for x, y in results.items()]
                    )
                )
        return {x: np.array(sums.get(x, np.zeros_like(y)), y.dtype) for x, y in self._point.items()}
