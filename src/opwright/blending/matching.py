"""Which unit of one source does the work of which unit of the other.

The two methods are those of Ainsworth, Hayase and Srinivasa's Git Re-Basin.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from opwright.blending.drafts import Array
from opwright.blending.pairs import Pair

Partners = dict[str, tuple[Array, Array]]
"""For each space, the units of a that have a partner, and their partners in b."""

_MOST_SWEEPS = 100
_TIE_BREAK = 1e-3


def in_order(pair: Pair) -> Partners:
    """The nth unit of a kind meets the nth."""
    return {
        space: _joined([(x[: len(y)], y[: len(x)]) for x, y in _by_kind(kinds)])
        for space, kinds in pair.kinds.items()
    }


def by_weights(pair: Pair) -> Partners:
    """Raises the inner product of all the weights, one space at a time, until it stops growing."""
    best, most = in_order(pair), -np.inf
    partners = _anchors(pair)
    for _ in range(_MOST_SWEEPS):
        for space in _free_spaces(pair):
            partners[space] = _assigned(_weight_scores(pair, partners, space), pair.kinds[space])
        _match_heads(pair, partners)
        if (product := _inner_product(pair, partners)) <= most:
            break
        best, most = dict(partners), product
    # The search is local, and may miss an order that the sources share from a common start.
    return max(best, in_order(pair), key=lambda x: _inner_product(pair, x))


def by_activations(pair: Pair, correlations: Sequence[Array]) -> Partners:
    """Weights decide for heads, and between units that the samples cannot tell apart."""
    partners = _anchors(pair)
    for space in _free_spaces(pair):
        weights = _weight_scores(pair, partners, space)
        scores = _TIE_BREAK * weights / (np.abs(weights).max() or 1)
        for own, correlation in zip(pair.symmetry.outputs, correlations, strict=True):
            scores += correlation if own == space else 0
        partners[space] = _assigned(scores, pair.kinds[space])
    _match_heads(pair, partners)
    return partners


def cosines(pair: Pair, partners: Partners, layer: int) -> Array:
    """Between the incoming weights and biases of a layer's partners. NaN where both are zero."""
    weights, bias = (_shared(pair, partners, f"{x}.{layer}") for x in ("weights", "bias"))
    first, second = (np.vstack(x) for x in zip(weights, bias, strict=True))
    norms = np.linalg.norm([first, second], axis=1)
    found = (first * second).sum(0) / np.maximum(norms.prod(0), np.finfo(float).tiny)
    return np.where(norms.any(0), found, np.nan)


def _free_spaces(pair: Pair) -> list[str]:
    return [x for x in dict.fromkeys(pair.symmetry.outputs) if x not in pair.symmetry.fixed]


def _anchors(pair: Pair) -> Partners:
    """Free spaces start without partners, so that their arbitrary order misleads nothing."""
    nobody = np.zeros(0, int)
    fixed = pair.symmetry.fixed
    return {k: x if k in fixed else (nobody, nobody) for k, x in in_order(pair).items()}


def _shared(pair: Pair, partners: Partners, name: str, whole: int | None = None) -> list[Array]:
    """Both sources' tensor, cut down to partners on every axis but `whole`."""
    found = [x[name] for x in pair.tensors]
    for axis, space in enumerate(pair.symmetry.axes[name]):
        if space and axis != whole:
            found = [x.take(units, axis) for x, units in zip(found, partners[space], strict=True)]
    return found


def _inner_product(pair: Pair, partners: Partners) -> float:
    named = (name for name, axes in pair.symmetry.axes.items() if any(axes))
    return float(sum(np.multiply(*_shared(pair, partners, x)).sum() for x in named))


def _weight_scores(pair: Pair, partners: Partners, space: str) -> Array:
    scores = np.zeros([x.sizes[space] for x in pair.symmetries])
    for name, axes in pair.symmetry.axes.items():
        for axis in (n for n, x in enumerate(axes) if x == space):
            first, second = _shared(pair, partners, name, axis)
            others = [n for n in range(len(axes)) if n != axis]
            scores += np.tensordot(first, second, (others, others))
    return scores


def _solved(scores: Array) -> Any:
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(scores, maximize=True)


def _by_kind(kinds: list[list[Hashable]]) -> list[tuple[Array, Array]]:
    units: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, labels in enumerate(kinds):
        for unit, label in enumerate(labels):
            units[label][side].append(unit)
    return [(np.array(x, int), np.array(y, int)) for x, y in units.values()]


def _joined(groups: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    first, second = (np.concatenate(x) for x in zip(*groups, strict=True))
    return np.sort(first), second[np.argsort(first)]


def _assigned(scores: Array, kinds: list[list[Hashable]]) -> tuple[Array, Array]:
    groups = []
    for first, second in _by_kind(kinds):
        rows, columns = _solved(scores[np.ix_(first, second)])
        groups.append((first[rows], second[columns]))
    return _joined(groups)


def _match_heads(pair: Pair, partners: Partners) -> None:
    """Two heads are worth the best assignment of the units inside them."""
    for block, heads in pair.symmetry.heads.items():
        worth, orders = np.zeros((heads, heads)), {}
        spaces = f"{block}.qk", f"{block}.v"
        width = pair.symmetry.sizes[spaces[0]] // heads
        for space in spaces:
            scores = _weight_scores(pair, partners, space).reshape(heads, width, heads, width)
            for first, second in np.ndindex(heads, heads):
                rows, columns = _solved(scores[first, :, second])
                worth[first, second] += scores[first, rows, second, columns].sum()
                orders[space, first, second] = second * width + columns
        chosen = list(zip(*_solved(worth), strict=True))
        for space in spaces:
            order = np.concatenate([orders[space, first, second] for first, second in chosen])
            partners[space] = np.arange(len(order)), order
