"""`compare`: an op's errors and time beside those of a reference."""

import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.tools.gradcheck import in_full_precision, random_like
from opwright.frontend.transforms.functional import grad
from opwright.ir import dtypes
from opwright.runtime.array_libraries import ArrayLibrary, common_library, library_of, settled

_DIRECTIONS = 3
_TIMED_RUNS = 5

Function = Callable[[list[Any]], list[Any]]
"""From the float arrays among the arguments to a list of arrays."""
Weights = list[NDArray[Any] | None]


@dataclass(frozen=True)
class Comparison:
    errors: tuple[float, ...]
    """For the values, then each order of derivative: the largest difference from the reference,
    as a share of the largest number in that array."""
    seconds: float
    reference_seconds: float
    timed: str
    """What the two times cover."""

    def __str__(self) -> str:
        names = ["values", "gradients", *(f"order {n}" for n in range(2, len(self.errors)))]
        lines = [f"{name}: error {x:.1e}" for name, x in zip(names, self.errors, strict=False)]
        ours, theirs = self.seconds * 1e3, self.reference_seconds * 1e3
        lines.append(
            f"{self.timed}: {ours:.3g} ms, reference {theirs:.3g} ms ({theirs / ours:.2f}x)"
        )
        return "\n".join(lines)

    __repr__ = __str__


def compare(
    op: Callable[..., Any], reference: Callable[..., Any], *args: Any, order: int = 1
) -> Comparison:
    """Holds `op(*args)` and its derivatives against `reference`, which gets `args` in float64.

    The reference is written in the library of `args`. NumPy cannot differentiate it, so there its
    derivatives are finite differences in a few directions, and only the forward pass is timed.
    """
    if not isinstance(order, int) or order < 0:
        raise ArgumentError(f"compare needs an order of 0 or more, not {order!r}.")
    args = map_leaves(settled, args)
    library = common_library(
        "compare", [x for leaf in leaves(args) if (x := library_of(leaf))], TENSORS
    )
    point = [library.from_numpy(_numpy(x)) for x in leaves(args) if _is_float(x)]
    exact = [library.from_numpy(in_full_precision(_numpy(x))) for x in point]
    ours, theirs = _of_floats(op, args), _of_floats(reference, args)
    timed, label = (ours, theirs), "forward"
    errors = [_error(ours(point), theirs(exact))]
    random, mixes = np.random.default_rng(0), []
    for level in range(order if point else 0):
        mixes.append([_weights_for(_numpy(y), random) for y in ours(point)])
        if all(weights is None for weights in mixes[-1]):
            break
        if library.yields and level:
            mixes[-1] = _within_reach(mixes[-1], point)
        ours = _gradient(library, ours, mixes[-1])
        if library.yields:
            errors.append(_error_by_differences(ours(point), theirs, exact, mixes, random))
            continue
        theirs = _gradient(library, theirs, mixes[-1])
        errors.append(_error(ours(point), theirs(exact)))
        if level == 0:
            timed, label = (ours, theirs), "forward and backward"
    return Comparison(tuple(errors), _seconds(timed[0], point), _seconds(timed[1], point), label)


def _numpy(array: Any) -> NDArray[Any]:
    library = library_of(array)
    return library.to_numpy(array) if library else np.asarray(array)


def _is_float(value: Any) -> bool:
    library = library_of(value)
    return library is not None and dtypes.is_inexact(library.describe(value)[1])


def _of_floats(function: Callable[..., Any], args: Any) -> Function:
    def call(point: list[Any]) -> list[Any]:
        fresh = iter(point)
        return leaves(function(*map_leaves(lambda x: next(fresh) if _is_float(x) else x, args)))

    return call


def _weights_for(result: NDArray[Any], random: np.random.Generator) -> NDArray[Any] | None:
    """In the op's own dtype, so that they add no error themselves."""
    return random_like(result, random).astype(result.dtype) if _is_float(result) else None


def _gradient(library: ArrayLibrary, function: Function, weights: Weights) -> Function:
    def mixed(point: list[Any]) -> Any:
        pairs = zip(function(point), weights, strict=True)
        return sum((y * library.from_numpy(w)).sum().real for y, w in pairs if w is not None)

    return lambda point: library.gradient(mixed, point) or list(grad(mixed)(point))


def _error(found: list[Any], expected: list[Any]) -> float:
    shapes = [[tuple(np.shape(x)) for x in arrays] for arrays in (found, expected)]
    if shapes[0] != shapes[1]:
        raise ShapeError(
            f"compare got the shapes {shapes[0]} from the op, and {shapes[1]} from the reference."
        )
    worst = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        a, b = (_numpy(x).astype(np.complex128) for x in (ours, theirs))
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        gaps = np.nan_to_num(np.abs(a[differs] - b[differs]), nan=np.inf, posinf=np.inf)
        worst = max(worst, gaps.max(initial=0) / (np.abs(b[np.isfinite(b)]).max(initial=0) or 1))
    return float(worst)


def _error_by_differences(
    found: list[Any],
    function: Function,
    point: list[Any],
    mixes: list[Weights],
    random: np.random.Generator,
) -> float:
    """Each mix after the first is a direction in which the first one's total is differentiated."""
    step = np.finfo(float).eps ** (1 / (len(mixes) + 2))

    def slope(at: list[Any], directions: Sequence[Any]) -> Any:
        if not directions:
            pairs = zip(function(at), mixes[0], strict=True)
            finite = ((np.where(np.isfinite(y), y, 0), w) for y, w in pairs if w is not None)
            return sum((y * in_full_precision(w)).sum().real for y, w in finite)
        moves = [step * in_full_precision(d) for d in directions[0]]
        above, below = ([x + sign * d for x, d in zip(at, moves, strict=True)] for sign in (1, -1))
        return (slope(above, directions[1:]) - slope(below, directions[1:])) / (2 * step)

    errors = []
    for _ in range(_DIRECTIONS):
        direction = _within_reach([random_like(x, random) for x in point], point)
        pairs = zip(found, direction, strict=True)
        terms = np.concatenate([(in_full_precision(g).conj() * d).real.ravel() for g, d in pairs])
        expected = slope(point, [direction, *mixes[1:]])
        errors.append(abs(terms.sum() - expected) / (np.linalg.norm(terms) or 1))
    return float(np.max(errors))


def _within_reach(direction: list[Any], point: list[Any]) -> list[Any]:
    """Small numbers move by a small share of themselves, and so stay on their side of 0."""
    pairs = zip(direction, point, strict=True)
    return [d * np.where(x == 0, 1, np.minimum(abs(x), 1)).astype(d.dtype) for d, x in pairs]


def _seconds(function: Function, point: list[Any]) -> float:
    return statistics.median(timeit.repeat(lambda: function(point), number=1, repeat=_TIMED_RUNS))
