"""The loss of many batches, as one large batch would have it."""

import math
from collections.abc import Iterable, Sequence

Sums = tuple[float, float, float]
"""A mean's numerator, its count, and what a guard against 0 adds to that count."""


class Tally:
    """Term 0 is a mean over the items. The others are the loss's means, in their order."""

    def __init__(self) -> None:
        self.terms: list[Sums] = []

    def add_batch(self, items: int, numbers: Sequence[float]) -> None:
        """`numbers` are term 0, and then each mean's value, count and divisor."""
        rest, *others = numbers
        means = zip(others[::3], others[1::3], others[2::3], strict=True)
        terms = [(rest, items, items), *means] if items else []
        self.add([_sums(*term) for term in terms])

    def add(self, terms: Sequence[Sums]) -> None:
        self.terms += [(0.0, 0.0, math.inf)] * (len(terms) - len(self.terms))
        for n, (total, count, guard) in enumerate(terms):
            old = self.terms[n]
            self.terms[n] = old[0] + total, old[1] + count, min(old[2], guard)

    @classmethod
    def joined(cls, many: Iterable[Sequence[Sums]]) -> "Tally":
        tally = cls()
        for terms in many:
            tally.add(terms)
        return tally

    @property
    def factors(self) -> list[float]:
        """What each term's numerator is multiplied by. A division by 0 gives NaN."""
        return [1 / (count + guard or math.nan) for _, count, guard in self.terms]

    @property
    def loss(self) -> float:
        return sum(total / (count + guard or math.nan) for total, count, guard in self.terms)


def _sums(value: float, count: float, divisor: float) -> Sums:
    """A mean over nothing adds nothing. Unless it is NaN, the loss has guarded against that."""
    if divisor == 0:
        return 0.0, 0.0, float(math.isfinite(value))
    return value * divisor, count, divisor - count
