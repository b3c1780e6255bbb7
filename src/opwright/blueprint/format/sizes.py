"""Formulas of named lengths, such as "batch*time" or "time/2-1", as blueprints write them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import combinations_with_replacement
from typing import TypeVar

K = TypeVar("K")

_NAME = r"[^\W\d]\w*"
_FACTOR = rf"(?:{_NAME}|[0-9]{{1,12}})"
_TERM = rf"{_FACTOR}(?:\*{_FACTOR}){{0,7}}(?:/[1-9][0-9]{{0,11}})?"
_FORMULA = re.compile(rf"-?{_TERM}(?:[+-]{_TERM}){{0,7}}")
_MOST_FACTORS = 3


def names_in(text: str) -> list[str]:
    """Text that is no formula has none."""
    return re.findall(_NAME, text) if _FORMULA.fullmatch(text) else []


def evaluate(formula: str, length_of: Callable[[str], int]) -> int:
    total = 0
    for sign, product, divisor in re.findall(r"([+-]?)([^+\-/]+)/?([0-9]*)", formula):
        factors = (int(x) if x[0].isdecimal() else length_of(x) for x in product.split("*"))
        total += (-1 if sign == "-" else 1) * (math.prod(factors) // int(divisor or 1))
    return total


def formula_for(terms: Sequence[tuple[Fraction, Sequence[str]]], rest: int) -> str:
    """Each term is a multiple of a product of names."""
    text = ""
    for factor, names in terms:
        up, down = abs(factor).as_integer_ratio()
        text += "-" if factor < 0 else "+"
        text += "*".join([str(up)] * (up > 1) + list(names)) + f"/{down}" * (down > 1)
    return text.removeprefix("+") + (f"{rest:+}" if rest else "")


def substituted(formula: str, lengths: Mapping[str, int | str | None]) -> int | str | None:
    """With other text for each name. None if the result would need brackets."""
    if formula in lengths:
        return lengths[formula]
    texts = {name: str(x) for name, x in lengths.items()}
    if None in lengths.values() or re.search("[-+/]", "".join(texts.values())):
        return None
    found = re.sub(_NAME, lambda name: texts[name[0]], formula)
    return found if re.search(_NAME, found) else evaluate(found, int)


def line_through(
    values: Sequence[int], points: Sequence[Mapping[K, int]]
) -> tuple[Fraction, tuple[K, ...], int] | None:
    """`values`, which differ, as a multiple of a product of the points' lengths plus a number."""
    at = next(n for n, value in enumerate(values) if value != values[0])
    for count in range(1, _MOST_FACTORS + 1):
        for keys in combinations_with_replacement(points[0], count):
            products = [math.prod(point[x] for x in keys) for point in points]
            if products[at] == products[0]:
                continue
            factor = Fraction(values[at] - values[0], products[at] - products[0])
            rests = {y - int(factor * x) for x, y in zip(products, values, strict=True)}
            if len(rests) == 1:
                return factor, keys, rests.pop()
    return None
