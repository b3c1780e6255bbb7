"""Lengths as formulas of the IR's symbols, one for each name such as "batch".

A name is `unit * symbol`, and the unit has many divisors. So it is long, and divides evenly.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.format import sizes
from opwright.ir import polynomials
from opwright.ir.assumptions import Values
from opwright.ir.polynomials import SYMBOL, Polynomial

LARGE_UNIT = 2**6 * 3 * 5 * 7
SMALL_UNIT = 8
"""For when a foreign function must be run on arrays of these sizes."""
EXAMPLE: Values = tuple(range(3, 600, 2))
"""The symbols' values, for code that compares lengths or needs a plain number."""

_LARGEST_UNIT = 1 << 26


class Length(NamedTuple):
    terms: Polynomial

    @property
    def number(self) -> int | None:
        return polynomials.as_number(self.terms)

    @property
    def symbols(self) -> set[int]:
        return set(polynomials.symbols(self.terms))

    def at(self, values: Values) -> int:
        return int(polynomials.evaluated(self.terms, values))

    def plus(self, number: int) -> "Length":
        return Length(polynomials.add(self.terms, polynomials.constant(number)))

    def solved(self, spare: "Length", goal: "Length") -> "Length | None":
        """What `spare` must be for this to be `goal`, if this is linear in it."""
        (((symbol,), unit),) = spare.terms
        slope, rest = polynomials.long_division(self.terms, polynomials.symbol(symbol[1]))
        if not slope:
            return None
        scaled = polynomials.add((), polynomials.add(goal.terms, rest, -1), unit)
        found = Length(polynomials.floor_division(scaled, slope))
        return found if found.at(EXAMPLE) > 0 else None

    def equals(self, other: "Length") -> bool:
        """A quotient has several spellings, such as `n // 2 // 2` and `n // 4`."""
        if self == other:
            return True
        factors = polynomials.factors(polynomials.add(self.terms, other.terms, -1))
        return any(x[0] != SYMBOL for x in factors) and all(
            self.at(x) == other.at(x) for x in examples([self, other])
        )


def fixed(number: int) -> Length:
    return Length(polynomials.constant(number))


def examples(lengths: Iterable[Length]) -> list[Values]:
    """The usual one, one for a change of each of their symbols, and one for a change of all."""
    symbols = sorted({n for x in lengths for n in x.symbols})
    each = [(*EXAMPLE[:n], EXAMPLE[n] + 1, *EXAMPLE[n + 1 :]) for n in symbols]
    return [EXAMPLE, *each, tuple(x + 3 for x in EXAMPLE)] if symbols else [EXAMPLE]


def read_off(
    runs: Mapping[Values, Sequence[Sequence[int | None]]],
    known: Sequence[Length],
    names: "Names | None",
) -> list[list[Length | None]]:
    """The shapes that code which takes only plain numbers has made from the `known` lengths."""

    def length(*numbers: Any) -> Length | None:
        if None in numbers:
            return None
        found = dict(zip(runs, numbers, strict=True))
        return _fitted(found, known) or (names.unnamed(tuple(found.items())) if names else None)

    return [list(map(length, *shapes)) for shapes in zip(*runs.values(), strict=True)]


def _fitted(found: Mapping[Values, int], known: Sequence[Length]) -> Length | None:
    numbers = list(found.values())
    pairs = combinations_with_replacement(known, 2)
    sums = (Length(polynomials.add(a.terms, b.terms)) for a, b in pairs)
    for length in (fixed(numbers[0]), *known, *sums):
        if [length.at(x) for x in found] == numbers:
            return length
    if not (line := sizes.line_through(numbers, [{x: x.at(y) for x in known} for y in found])):
        return None
    factor, lengths, rest = line
    product = polynomials.constant(factor.numerator)
    for length in lengths:
        product = polynomials.multiply(product, length.terms)
    return Length(polynomials.floor_division(product, fixed(factor.denominator).terms)).plus(rest)


def unit_for(divisors: Iterable[int]) -> int:
    """A multiple of what the model divides its lengths by, as far as that stays moderate."""
    unit = LARGE_UNIT
    for divisor in sorted(set(divisors)):
        if divisor > 0 and math.lcm(unit, divisor) <= _LARGEST_UNIT:
            unit = math.lcm(unit, divisor)
    return unit


class Names:
    """The symbols of one model."""

    def __init__(self, unit: int) -> None:
        self.unit = unit
        self.lengths: dict[str, Length] = {}
        self._unnamed: dict[object, Length] = {}

    def add(self, name: str) -> Length:
        return self.lengths.setdefault(name, self._new())

    def unnamed(self, key: object) -> Length:
        """For a length that no formula gives. It equals only those of the same key."""
        return self._unnamed.get(key) or self._unnamed.setdefault(key, self._new())

    def _new(self) -> Length:
        if len(self.lengths) + len(self._unnamed) == limits.NAMED_SIZES:
            raise BlueprintError(
                "limit", None, f"A model can leave at most {limits.NAMED_SIZES} lengths open."
            )
        return next(self.spare())

    def spare(self) -> Iterator[Length]:
        """Those of the symbols that are not in use."""
        for n in range(len(self.lengths) + len(self._unnamed), len(EXAMPLE)):
            yield Length(polynomials.add((), polynomials.symbol(n), self.unit))

    def describe(self, length: Length) -> int | str | None:
        """A number, or a formula as blueprints write it. None if they cannot."""
        if length.number is not None:
            return length.number
        names, terms, rest = list(self.lengths), [], 0
        places = {x.terms[0][0][0]: n for n, x in enumerate(self.lengths.values())}
        for monomial, coefficient in length.terms:
            if not places.keys() >= set(monomial):
                return None
            if monomial:
                factor = Fraction(coefficient, self.unit ** len(monomial))
                terms.append((factor < 0, sorted(places[x] for x in monomial), factor))
            else:
                rest = coefficient
        text = sizes.formula_for([(x, [names[n] for n in ns]) for _, ns, x in sorted(terms)], rest)
        return text if sizes.names_in(text) else None
