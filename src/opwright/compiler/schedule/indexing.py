"""Index arithmetic that makes views free.

A loop nest is described by a single counter `i`. Any index is a constant plus multiples of
*digits* of that counter, as in a number with mixed radix. The form is canonical: a (B, T, C)
nest and a (B*T, C) nest give equal indices for equal elements, so reshapes do not block fusion.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

from opwright.ir.assumptions import active
from opwright.ir.node import Shape
from opwright.ir.sizes import divides, exact_quotient, magnitude

_SQUARE = 8
"""The least side of a transposition that vectors do better than a gather."""


class Term(NamedTuple):
    """`scale * (i // place % radix)`"""

    place: int
    radix: int
    scale: int


def _rank(term: Term) -> tuple[int, ...]:
    return term if active.assumptions is None else tuple(map(magnitude, term))


class Index(NamedTuple):
    offset: int = 0
    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(offset: int, terms: Iterable[Term]) -> "Index":
        merged: list[Term] = []
        for term in sorted(terms, key=_rank):
            if term.radix == 1 or term.scale == 0:
                continue
            if merged:
                place, radix, scale = merged[-1]
                if (term.place, term.scale) == (place * radix, scale * radix):
                    merged[-1] = Term(place, radix * term.radix, scale)
                    continue
            merged.append(term)
        return Index(offset, tuple(merged))

    def affine(self, scale: int, offset: int) -> "Index":
        terms = tuple(Term(t.place, t.radix, t.scale * scale) for t in self.terms)
        return Index(self.offset * scale + offset, terms)

    def per_row(self, width: int) -> "Index":
        """The same index, for a counter that takes `width` steps for each one of this."""
        return Index(self.offset, tuple(Term(t.place * width, *t[1:]) for t in self.terms))

    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        spans = [term.scale * (term.radix - 1) for term in self.terms]
        low, high = sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)
        return self.offset + low, self.offset + high

    def distinct_values(self) -> int:
        return math.prod(term.radix for term in self.terms)

    def cuts(self) -> set[int]:
        """Where the loop nest must be cut into axes for this index to be linear in them."""
        return {place for t in self.terms for place in (t.place, t.place * t.radix)}

    def stride_at(self, place: int) -> int:
        """How far the index moves for one step of the axis that starts at `place`."""
        for term in self.terms:
            if magnitude(term.place) <= magnitude(place) < magnitude(term.place * term.radix):
                return term.scale * (place // term.place)
        return 0

    def transposed_width(self) -> int | None:
        """If it walks down the columns of a large matrix, their length.

        A core reads such an array a band at a time, if its kernel's rows are just that long.
        """
        if len(self.terms) < 2 or self.terms[0].place != 1:
            return None
        down, across = self.terms[:2]
        is_transposed = across.scale == 1 and across.place == down.radix
        sides = (down.radix, across.radix, down.scale)
        return down.radix if is_transposed and min(map(magnitude, sides)) >= _SQUARE else None

    def divide(self, divisor: int) -> tuple["Index", "Index"] | None:
        """Quotient and remainder, or None if a carry would pass from one to the other."""
        high, low = [], []
        for place, radix, scale in self.terms:
            if divides(divisor, scale):
                high.append(Term(place, radix, scale // divisor))
            elif (steps := exact_quotient(divisor, abs(scale))) is not None and divides(
                steps, radix
            ):
                low.append(Term(place, steps, scale))
                high.append(Term(place * steps, radix // steps, 1 if scale > 0 else -1))
            else:
                low.append(Term(place, radix, scale))
        least, greatest = Index(self.offset, tuple(low)).bounds()
        whole = least // divisor
        if greatest // divisor != whole:
            return None
        return Index.of(whole, high), Index.of(self.offset - whole * divisor, low)


def counter(size: int) -> Index:
    """The counter itself."""
    return Index.of(0, [Term(1, size, 1)])


def coordinates(shape: Shape, order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """The index on each axis when `shape` is walked with its axes nested in `order`."""
    found, place = [Index()] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        found[axis] = Index.of(0, [Term(place, shape[axis], 1)])
        place *= shape[axis]
    return tuple(found)


def flatten(indices: Sequence[Index], strides: Sequence[int], offset: int = 0) -> Index:
    terms = []
    for index, stride in zip(indices, strides, strict=True):
        offset += index.offset * stride
        terms += [Term(t.place, t.radix, t.scale * stride) for t in index.terms]
    return Index.of(offset, terms)


def unflatten(index: Index, shape: Sequence[int]) -> list[Index] | None:
    found = []
    for length in reversed(shape[1:]):
        if (parts := index.divide(length)) is None:
            return None
        index, remainder = parts
        found.append(remainder)
    return [index, *reversed(found)]


def nests(cuts: Iterable[int]) -> bool:
    """Whether one loop nest can be cut at all of these places."""
    return all(starmap(divides, pairwise(sorted(cuts, key=magnitude))))
