"""Looking for lengths at which a module computes something other than its blueprint does."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations, islice, product
from typing import TypeAlias

from opwright.blueprint.extract.conditions import Conditions

Lengths: TypeAlias = dict[str, int]

_SHORT = (1, 2, 3)
_LONG = (11, 37, 131, 1031, 2**20 + 7)
_LONGEST = 2**40
_MOST_PAIRS = 256


def explore(
    check: Callable[[Lengths], bool], values: Mapping[str, Sequence[int]], conditions: Conditions
) -> None:
    """Calls `check` wherever a branch could hide. It says whether the module takes those lengths.

    A threshold shows at the ends of a length's range, and a test for one value at a number of
    `conditions`. Short lengths go first, since a branch may cost more the longer they are.
    """
    first = {name: x[0] for name, x in values.items()}
    known = {tuple(first.values()): True}

    def accepts(changes: Lengths) -> bool:
        lengths = first | changes
        if (key := tuple(lengths.values())) not in known:
            known[key] = check(lengths)
        return known[key]

    if not conditions.has_user_code:
        # Our own layers branch on no length. Their formulas need a test at a long, odd one.
        for name in values:
            any(accepts({name: n}) for n in _LONG[-2::-1])
        return

    stated, combined = sorted(conditions.stated), sorted(conditions.combined)
    ends, notable = {}, {}
    for name, given in values.items():
        step = math.gcd(*(x - given[0] for x in given))

        def takes(n: int, name: str = name) -> bool:
            return accepts({name: n})

        near = {n + d for n in stated for d in (-1, 0, 1)} | {*_SHORT, *_LONG, *combined}
        # A module may take only every so many lengths, as one that cuts patches does.
        tries = ((n, n + (given[0] - n) % step) for n in _possible({*near, *given}))
        taken = list(filter(None, (next(filter(takes, pair), None) for pair in tries)))
        ends[name] = min(taken), _longest(takes, max(taken), step)
        notable[name] = _possible({*ends[name], *stated})

    for end in (0, 1):
        accepts({name: x[end] for name, x in ends.items()})
    for a, b in combinations(values, 2):
        corners, pairs = product(ends[a], ends[b]), product(notable[a], notable[b])
        for m, n in (*corners, *islice(sorted(pairs, key=min), _MOST_PAIRS)):
            accepts({a: m, b: n})


def _possible(lengths: Iterable[int]) -> list[int]:
    return sorted(n for n in lengths if 0 < n <= _LONGEST)


def _longest(takes: Callable[[int], bool], taken: int, step: int) -> int:
    """By bisection, up to the next of the long lengths."""
    stride = step << (next((n for n in _LONG if n > taken), taken) // step).bit_length()
    while taken < _LONG[-1] and (stride := stride // 2) >= step:
        taken += stride * takes(taken + stride)
    return taken
