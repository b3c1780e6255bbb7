"""The multiplication table of a Clifford algebra, worked out from its metric."""

import math
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Term(NamedTuple):
    """`sign * x[left] * y[right]`"""

    sign: int
    left: int
    right: int


class Table(NamedTuple):
    grades: list[int]
    """The grade of each blade. Blades are ordered by grade, then lexicographically."""
    paths: list[tuple[int, int, int]]
    """The sorted (grade of x, grade of the output, grade of y) that have a non-zero product."""
    terms: list[dict[int, list[Term]]]
    """For each blade of the output, its terms by the number of their path."""


@cache
def product_table(metric: tuple[int, ...]) -> Table:
    """`metric` holds the square of each basis vector."""
    vectors = range(len(metric))
    blades = [blade for grade in range(len(metric) + 1) for blade in combinations(vectors, grade)]
    found = []
    for (left, a), (right, b) in product(enumerate(blades), repeat=2):
        # Sorting the joined vectors flips the sign at each swap, and equal neighbours contract.
        swaps = sum(i > j for i in a for j in b)
        sign = (-1) ** swaps * math.prod(metric[i] for i in set(a) & set(b))
        out = tuple(sorted(set(a) ^ set(b)))
        if sign:
            found.append(((len(a), len(out), len(b)), blades.index(out), Term(sign, left, right)))
    paths = sorted({path for path, _, _ in found})
    terms: list[dict[int, list[Term]]] = [{} for _ in blades]
    for path, out_blade, term in found:
        terms[out_blade].setdefault(paths.index(path), []).append(term)
    return Table([len(blade) for blade in blades], paths, terms)


@cache
def cayley_table(metric: tuple[int, ...]) -> NDArray[np.float32]:
    """Blade i times blade j is the sum over k of `table[i, j, k]` times blade k."""
    table = np.zeros((2 ** len(metric),) * 3, np.float32)
    for out, by_path in enumerate(product_table(metric).terms):
        for sign, left, right in (term for terms in by_path.values() for term in terms):
            table[left, right, out] = sign
    table.flags.writeable = False
    return table
