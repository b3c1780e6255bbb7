"""Calls that differ only in their lengths, and the traces that serve many of them.

A length that has been seen to change becomes a symbol, and lengths that have always been equal
share one. A length of 0 or 1 never does, since those two have rules of their own.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.outside.varying import VaryingNumber
from opwright.ir import polynomials
from opwright.ir.assumptions import Assumptions, Conditions, Values
from opwright.ir.node import Shape
from opwright.ir.sizes import sized

_MOST_TRACES = 16
_MOST_DEBT = 6
"""Symbolic traces that no further size has repaid. With more, each size gets a plain trace."""


class Pattern(NamedTuple):
    """For each of a call's lengths: its symbol, or None and the length itself."""

    places: tuple[tuple[int | None, int], ...]

    def values_for(self, lengths: Sequence[int]) -> Values | None:
        values: dict[int, int] = {}
        for (symbol, fixed), length in zip(self.places, lengths, strict=True):
            is_free = symbol is not None and length > 1
            if length != (values.setdefault(symbol or 0, length) if is_free else fixed):
                return None
        return tuple(values.values())


class Symbols:
    """Those of a trace that is being made."""

    stand_in_class: type = VaryingNumber
    is_guarded = True
    twins: Any = None
    """Another library's symbols for them."""

    def __init__(self, pattern: Pattern, call: Arguments) -> None:
        values = pattern.values_for(call.lengths())
        assert values
        self.count = len(values)
        self.pattern, self.assumptions = pattern, Assumptions(values, is_exact=True)
        sizes = (x if n is None else sized(polynomials.symbol(n)) for n, x in pattern.places)
        self.shapes: list[Shape] = [tuple(next(sizes) for _ in shape) for shape in call.shapes()]
        """One for each of the call's values, and then for each int that may vary."""


class _General(NamedTuple):
    trace: Any
    pattern: Pattern
    conditions: Conditions
    lifelines: list["weakref.ref[Any]"]


class Family:
    def __init__(self, lengths: Sequence[int]) -> None:
        self._first = lengths
        self._classes: list[int | None] = [None] * len(self._first)
        """Equal for lengths that have changed, and always been equal."""
        self._traces: list[_General] = []
        self.debt = 0
        self.owners: list[Any] = []

    def found(self, call: Arguments) -> Iterator[tuple[Any, Values, list[Any]]]:
        """Each trace whose conditions hold, the values of its symbols, and its lifelines."""
        lengths = call.lengths()
        for trace, pattern, conditions, lifelines in self._traces:
            if (given := pattern.values_for(lengths)) and (values := conditions.check(*given)):
                yield trace, values, [y for x in lifelines if (y := x()) is not None]

    def symbols_for(self, call: Arguments) -> Symbols | None:
        """For a new trace, unless it is to be a plain one."""
        lengths, numbers = call.lengths(), dict[tuple[Any, ...], int]()
        self._classes = [
            None
            if old is None and now == first
            else numbers.setdefault((old, first, now), len(numbers))
            for old, first, now in zip(self._classes, self._first, lengths, strict=True)
        ]
        symbols: dict[int, int] = {}
        places = tuple(
            (None, length) if x is None or length < 2 else (symbols.setdefault(x, len(symbols)), -1)
            for x, length in zip(self._classes, lengths, strict=True)
        )
        if not symbols or self.debt >= _MOST_DEBT:
            return None
        self.debt += 2
        return Symbols(Pattern(places), call)

    def add(self, trace: Any, symbols: Symbols, lifelines: Sequence[Any]) -> None:
        """The trace is dropped when one of its `lifelines` is."""
        if symbols.assumptions.is_general:
            self.debt -= 1
            drop = functools.partial(_drop, weakref.ref(self), id(trace))
            references = [weakref.ref(x, drop) for x in lifelines]
            general = _General(trace, symbols.pattern, symbols.assumptions.conditions(), references)
            self._traces = [general, *self._traces[: _MOST_TRACES - 1]]

    def note_reuse(self) -> None:
        self.debt = max(self.debt - 1, 0)


def _drop(owner: "weakref.ref[Family]", trace: int, _: object) -> None:
    if family := owner():
        family._traces = [x for x in family._traces if id(x.trace) != trace]
