"""Polynomials with whole coefficients, over symbols and over quotients that do not come out.

They are nested tuples in a canonical order, so equal ones compare and hash alike in any process.
`T % 128` is `T - 128 * (T // 128)`, and adding the whole blocks back gives `T` again.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

Factor: TypeAlias = tuple[Any, ...]
"""`(SYMBOL, number)`, or `(QUOTIENT, dividend, divisor)`, which rounds down."""
Monomial: TypeAlias = tuple[Factor, ...]
Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]
"""Its leading term is the last."""

SYMBOL, QUOTIENT = range(2)
_cached = lru_cache(1 << 13)


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def symbol(number: int) -> Polynomial:
    return ((((SYMBOL, number),), 1),)


def as_number(p: Polynomial) -> int | None:
    return 0 if not p else None if p[-1][0] else p[0][1]


def _of(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    totals = Counter[Monomial]()
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    kept = ((x, n) for x, n in totals.items() if n)
    return tuple(sorted(kept, key=lambda term: (len(term[0]), term[0][::-1])))


@_cached
def add(a: Polynomial, b: Polynomial, scale: int = 1) -> Polynomial:
    """`a + scale * b`"""
    return _of([*a, *((x, n * scale) for x, n in b)])


@_cached
def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return _of((tuple(sorted(x + y)), n * m) for x, n in a for y, m in b)


@_cached
def long_division(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """`q` and `r` with `a = q * b + r`, where the leading term of `b` divides no term of `r`."""
    (lead, scale), quotient, rest = b[-1], [], []
    while a:
        monomial, coefficient = a[-1]
        others = Counter(monomial)
        others.subtract(lead)
        if coefficient % scale or min(others.values(), default=0) < 0:
            rest.append(a[-1])
            a = a[:-1]
        else:
            quotient.append((tuple(sorted(others.elements())), coefficient // scale))
            a = add(a, multiply((quotient[-1],), b), -1)
    return _of(quotient), _of(rest)


@_cached
def floor_division(a: Polynomial, b: Polynomial) -> Polynomial:
    whole, rest = long_division(a, b)
    if not rest:
        return whole
    top, bottom = as_number(rest), as_number(b)
    if top is not None and bottom is not None:
        return add(whole, constant(top // bottom))
    common = math.gcd(*(n for _, n in (*rest, *b)))
    rest, b = (tuple((x, n // common) for x, n in p) for p in (rest, b))
    return add(whole, ((((QUOTIENT, rest, b),), 1),))


def evaluated(p: Polynomial, values: Sequence[Any] | Mapping[int, Any]) -> Any:
    """`values` are those of the symbols, and may be numbers of any kind."""
    total = 0
    for monomial, term in p:
        for kind, *parts in monomial:
            if kind == SYMBOL:
                term = term * values[parts[0]]
            else:
                term = term * (evaluated(parts[0], values) // evaluated(parts[1], values))
        total = total + term
    return total


@_cached
def far_out(p: Polynomial) -> int:
    """Its value for huge symbols, with each quotient off by an amount of its own.

    It keeps products. And nothing cancels, as `T % 4` otherwise would to 0 or 1.
    """

    def value(factor: Factor) -> int:
        if factor[0] == SYMBOL:
            return int(1_000_003 + 1_000 * factor[1] ** 3)
        return far_out(factor[1]) // far_out(factor[2]) + 1_000 + hash(factor) % 9_973

    return sum(n * math.prod(map(value, monomial)) for monomial, n in p)


def substituted(p: Polynomial, known: Mapping[int, Polynomial]) -> Polynomial:
    total: Polynomial = ()
    for monomial, coefficient in p:
        term = constant(coefficient)
        for kind, *parts in monomial:
            if kind == SYMBOL:
                term = multiply(term, known.get(parts[0], symbol(parts[0])))
            else:
                term = multiply(term, floor_division(*(substituted(x, known) for x in parts)))
        total = add(total, term)
    return total


def factors(p: Polynomial) -> list[Factor]:
    """With repeats, and with those inside its quotients."""
    found = [factor for monomial, _ in p for factor in monomial]
    return found + [y for x in found if x[0] == QUOTIENT for part in x[1:] for y in factors(part)]


def symbols(p: Polynomial) -> list[int]:
    return [x[1] for x in factors(p) if x[0] == SYMBOL]


def text(p: Polynomial, name: Callable[[int], str] = "s{}".format) -> str:
    """As a Python expression."""

    def factor(x: Factor) -> str:
        return name(x[1]) if x[0] == SYMBOL else f"(({text(x[1], name)}) // ({text(x[2], name)}))"

    terms = (
        "*".join([str(n)] * (n != 1 or not monomial) + [*map(factor, monomial)])
        for monomial, n in reversed(p)
    )
    return " + ".join(terms) or "0"
