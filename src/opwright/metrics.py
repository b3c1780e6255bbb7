"""Measures of predictions against targets.

For classes, predictions are labels of the targets' shape, or scores with one more, last axis. A
sample with a NaN among its scores predicts no class, and so is never right. As in the losses,
a sample whose target is `ignore_index` is left out.
"""

from collections.abc import Callable
from typing import NamedTuple

from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import dtypes
from opwright.ops.checks import at_least, checked_index, one_of, real_numbers, whole
from opwright.ops.create import zeros
from opwright.ops.elementwise import isnan, maximum, sqrt, where
from opwright.ops.reduce import any, argmax, mean, sum
from opwright.ops.scatter import scatter_add

__all__ = [
    "accuracy",
    "confusion_matrix",
    "f1_score",
    "mean_squared_error",
    "precision",
    "recall",
    "root_mean_squared_error",
]

_ANY_LABEL = 2**63 - 1


class _Samples(NamedTuple):
    """Checked labels, along one axis."""

    predicted: Array
    actual: Array
    answered: Array
    """False where the sample is left out, or a NaN leaves `predicted` without meaning."""
    counted: Array
    classes: int

    @property
    def right(self) -> Array:
        return self.answered & (self.predicted == self.actual)


class _Tally(NamedTuple):
    """For each class, how many samples were rightly given it, were given it, and have it."""

    right: Array
    predicted: Array
    actual: Array


def _are_scores(op: str, predictions: Array, targets: Array) -> bool:
    if predictions.shape == targets.shape:
        if dtypes.is_inexact(predictions.dtype) and predictions.size:
            raise DTypeError(
                f"{op} cannot tell whether {predictions.dtype} predictions of the targets' shape "
                f"{targets.shape} are logits or probabilities. Threshold them, as in `logits > 0` "
                f"or `probabilities > 0.5`. If the targets are one-hot, pass their argmax."
            )
        return False
    if not predictions.ndim or predictions.shape[:-1] != targets.shape:
        raise ShapeError(
            f"{op} needs labels of the targets' shape {targets.shape}, or scores with one more, "
            f"last axis, but got predictions of shape {predictions.shape}."
        )
    if predictions.shape[-1] < 2:
        raise ShapeError(
            f"{op} needs scores for two classes or more, but got shape {predictions.shape} for "
            f"targets of shape {targets.shape}. For one output, drop its axis and threshold it."
        )
    return True


def _labels(op: str, what: str, values: Array, counted: Array, classes: int) -> Array:
    if dtypes.is_inexact(values.dtype) and values.size:
        raise DTypeError(
            f"{op} needs integers or booleans as {what}s, not {values.dtype}. Convert them, as in "
            f"`{what}s > 0.5`."
        )
    flat = node_of(where(counted, values.astype(dtypes.int64).reshape(values.size), 0))
    return wrap(checked_index(f"The {what}", flat, classes, from_end=False))


def _samples(
    op: str,
    predictions: Array,
    targets: Array,
    classes: int | None,
    ignore_index: int,
    otherwise: int | None = None,
) -> _Samples:
    """`otherwise` is the number of classes if neither `classes` nor the predictions give it."""
    predictions, targets = real_numbers(op, predictions), real_numbers(op, targets)
    classes = None if classes is None else at_least(op, "num_classes", classes, 1)
    ignored = whole(op, "ignore_index", ignore_index)
    counted = targets.astype(dtypes.int64).reshape(targets.size) != ignored
    if _are_scores(op, predictions, targets):
        if classes not in (None, count := predictions.shape[-1]):
            raise ShapeError(f"{op} got num_classes={classes}, but scores for {count} classes.")
        scores = predictions.reshape(targets.size, count)
        actual = _labels(op, "target", targets, counted, count)
        answered = counted & ~any(isnan(scores), -1)
        return _Samples(argmax(scores, -1), actual, answered, counted, count)
    classes = classes or (2 if predictions.dtype == dtypes.boolean else otherwise)
    if classes is None:
        raise ArgumentError(f"{op} needs num_classes= when the predictions are integer labels.")
    predicted = _labels(op, "prediction", predictions, counted, classes)
    actual = _labels(op, "target", targets, counted, classes)
    return _Samples(predicted, actual, counted, counted, classes)


def _counted(labels: Array, counts: Array, classes: int) -> Array:
    return scatter_add(zeros(classes, dtypes.int64), labels, counts * 1)


def _ratio(part: Array, total: Array) -> Array:
    """`total` is a count. Where it is 0 so is `part`, and the ratio is taken to be 0."""
    return part / maximum(total, 1)


def _averaged(
    op: str,
    predictions: Array,
    targets: Array,
    average: str | None,
    num_classes: int | None,
    ignore_index: int,
    score: Callable[[_Tally], Array],
) -> Array:
    if average is not None:
        one_of(op, "average", average, ("macro", "micro", "weighted", "binary"))
    otherwise = 2 if average == "binary" else None
    samples = _samples(op, predictions, targets, num_classes, ignore_index, otherwise)
    tally = _Tally(
        _counted(samples.actual, samples.right, samples.classes),
        _counted(samples.predicted, samples.answered, samples.classes),
        _counted(samples.actual, samples.counted, samples.classes),
    )
    match average:
        case "macro":  # A class that is neither predicted nor present does not count.
            return _ratio(sum(score(tally)), sum(tally.predicted + tally.actual > 0))
        case "micro":
            return score(_Tally(*map(sum, tally)))
        case "weighted":
            return _ratio(sum(score(tally) * tally.actual), sum(tally.actual))
        case "binary":
            if samples.classes != 2:
                raise ArgumentError(
                    f'{op} needs two classes for average="binary", but there are {samples.classes}.'
                )
            return score(tally)[1]
    return score(tally)


@primitive
def accuracy(
    predictions: Array, targets: Array, *, num_classes: int | None = None, ignore_index: int = -100
) -> Array:
    """The share of the samples that are right."""
    samples = _samples("accuracy", predictions, targets, num_classes, ignore_index, _ANY_LABEL)
    return sum(samples.right) / sum(samples.counted)


@primitive
def confusion_matrix(
    predictions: Array, targets: Array, *, num_classes: int | None = None, ignore_index: int = -100
) -> Array:
    """Entry (i, j) counts the samples of class i that were taken for class j."""
    samples = _samples("confusion_matrix", predictions, targets, num_classes, ignore_index)
    predicted, actual, answered, _, n = samples
    return _counted(actual * n + predicted, answered, n * n).reshape(n, n)


@primitive
def precision(
    predictions: Array,
    targets: Array,
    *,
    average: str | None = "macro",
    num_classes: int | None = None,
    ignore_index: int = -100,
) -> Array:
    """Of the samples that were given a class, the share that have it."""

    def score(tally: _Tally) -> Array:
        return _ratio(tally.right, tally.predicted)

    return _averaged("precision", predictions, targets, average, num_classes, ignore_index, score)


@primitive
def recall(
    predictions: Array,
    targets: Array,
    *,
    average: str | None = "macro",
    num_classes: int | None = None,
    ignore_index: int = -100,
) -> Array:
    """Of the samples that have a class, the share that were given it."""

    def score(tally: _Tally) -> Array:
        return _ratio(tally.right, tally.actual)

    return _averaged("recall", predictions, targets, average, num_classes, ignore_index, score)


@primitive
def f1_score(
    predictions: Array,
    targets: Array,
    *,
    average: str | None = "macro",
    num_classes: int | None = None,
    ignore_index: int = -100,
) -> Array:
    """The harmonic mean of a class's precision and recall."""

    def score(tally: _Tally) -> Array:
        return _ratio(2 * tally.right, tally.predicted + tally.actual)

    return _averaged("f1_score", predictions, targets, average, num_classes, ignore_index, score)


def _mean_square(op: str, predictions: Array, targets: Array) -> Array:
    predictions, targets = real_numbers(op, predictions), real_numbers(op, targets)
    if predictions.shape != targets.shape:
        raise ShapeError(
            f"{op} needs equal shapes, but got {predictions.shape} and {targets.shape}."
        )
    # At least float32: integers would wrap around, and an error of 256 overflows float16.
    dtype = dtypes.promote(dtypes.promote(predictions.dtype, dtypes.float32), targets.dtype)
    # The difference comes first, since float32 cannot tell large integers apart.
    has_integers = "i" in (predictions.dtype.kind, targets.dtype.kind)
    exact = dtypes.float64 if has_integers else dtype
    return mean((predictions.astype(exact) - targets.astype(exact)).astype(dtype) ** 2)


@primitive
def mean_squared_error(predictions: Array, targets: Array) -> Array:
    """Over all elements."""
    return _mean_square("mean_squared_error", predictions, targets)


@primitive
def root_mean_squared_error(predictions: Array, targets: Array) -> Array:
    """The root of the mean over all elements."""
    return sqrt(_mean_square("root_mean_squared_error", predictions, targets))
