"""Lengths that have a name, such as "batch", and no value yet.

Ops only know numbers. So each name stands in as a pair of numbers, each op is traced once with the
first of every pair and once with the second, and a length is the pair that comes out. The pairs are
distinct primes times a unit with many divisors: lengths that are equal both times are equal for all
sizes, and one that is the same both times depends on no name.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import combinations_with_replacement
from typing import TypeAlias

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError

Size: TypeAlias = tuple[int, int]

LARGE_UNIT = 2**6 * 3 * 5 * 7
SMALL_UNIT = 8
"""For when a foreign function must be run on arrays of these sizes."""

_PRIMES = [n for n in range(3, 2000, 2) if all(n % d for d in range(3, math.isqrt(n) + 1))]
_NAME = r"[^\W\d]\w*"
_FACTOR = rf"(?:{_NAME}|[0-9]{{1,12}})"
_TERM = rf"{_FACTOR}(?:\*{_FACTOR}){{0,7}}(?:/[1-9][0-9]{{0,11}})?"
_FORMULA = re.compile(rf"-?{_TERM}(?:[+-]{_TERM}){{0,7}}")
_MOST_FACTORS = 3
_LARGEST_UNIT = 1 << 26


def names_in(text: str) -> list[str]:
    """Those of a formula such as "batch*time" or "time/2-1". Other text has none."""
    return re.findall(_NAME, text) if _FORMULA.fullmatch(text) else []


def evaluate(formula: str, length_of: Callable[[str], int]) -> int:
    total = 0
    for sign, product, divisor in re.findall(r"([+-]?)([^+\-/]+)/?([0-9]*)", formula):
        factors = (int(x) if x[0].isdecimal() else length_of(x) for x in product.split("*"))
        total += (-1 if sign == "-" else 1) * (math.prod(factors) // int(divisor or 1))
    return total


def unit_for(least: int, divisors: Iterable[int]) -> int:
    """A multiple of what the model divides its lengths by, as far as that stays moderate."""
    for divisor in sorted(set(divisors)):
        if divisor > 0 and math.lcm(least, divisor) <= _LARGEST_UNIT:
            least = math.lcm(least, divisor)
    return least


def formula_for(factor: Fraction, names: Sequence[str], rest: int) -> str:
    up, down = abs(factor).as_integer_ratio()
    term = "*".join([str(up)] * (up > 1) + list(names)) + f"/{down}" * (down > 1)
    return "-" * (factor < 0) + term + (f"{rest:+}" if rest else "")


def substituted(formula: str, lengths: Mapping[str, int | str | None]) -> int | str | None:
    """With other text for each name. None if the result would need brackets."""
    if formula in lengths:
        return lengths[formula]
    texts = {name: str(x) for name, x in lengths.items()}
    if None in lengths.values() or re.search("[-+/]", "".join(texts.values())):
        return None
    found = re.sub(_NAME, lambda name: texts[name[0]], formula)
    return found if re.search(_NAME, found) else evaluate(found, int)


class Names:
    """The stand-ins of one model."""

    def __init__(self, unit: int) -> None:
        self.unit = unit
        self.sizes: dict[str, Size] = {}
        self._described: dict[Size, str | None] = {}

    def add(self, name: str) -> Size:
        if len(self.sizes) == limits.NAMED_SIZES:
            raise BlueprintError(
                "limit", None, f"A model can leave at most {limits.NAMED_SIZES} lengths open."
            )
        self.sizes[name] = next(self.spare())
        self._described.clear()
        return self.sizes[name]

    def spare(self) -> Iterator[Size]:
        """Stand-ins that no name has."""
        for n in range(2 * len(self.sizes), len(_PRIMES) - 1, 2):
            yield self.unit * _PRIMES[n], self.unit * _PRIMES[n + 1]

    def describe(self, size: Size) -> int | str | None:
        """A number, a name, or a multiple of a product of names plus a number. Or else None."""
        if size[0] == size[1]:
            return size[0]
        if size not in self._described:
            readings = []
            for reading in self._readings(size):
                readings.append(reading)
                if reading[0] ** 2 < self.unit:
                    break
            # "time-1" is also "2*batch" plus a large number, so the smallest number wins.
            self._described[size] = min(readings)[1] if readings else None
        return self._described[size]

    def _readings(self, size: Size) -> Iterator[tuple[Fraction, str]]:
        for count in range(1, _MOST_FACTORS + 1):
            for names in combinations_with_replacement(self.sizes, count):
                low, high = (math.prod(self.sizes[x][n] for x in names) for n in (0, 1))
                if (size[1] - size[0]) * self.unit % (high - low):
                    continue
                factor = Fraction(size[1] - size[0], high - low)
                rest = size[0] - factor * low
                if factor > 0 and rest.denominator == 1 and abs(rest) < self.unit:
                    yield abs(rest), formula_for(factor, names, int(rest))
