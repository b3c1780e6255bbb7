"""Loss functions. `reduction` is "mean", "sum" or "none"."""

import math

import numpy as np

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import dtypes, ops
from opwright.ir.node import apply
from opwright.ops.activate import log_sigmoid, log_softmax, relu, sigmoid
from opwright.ops.checks import (
    checked_index,
    common_shape,
    floats,
    integers,
    one_of,
    real_numbers,
    whole,
)
from opwright.ops.create import arange
from opwright.ops.elementwise import clip, exp, expm1, log, log1p, maximum, sqrt, where
from opwright.ops.precision import widens
from opwright.ops.reduce import safe_shift, sum

_LEAST_LOG = -100


def _reduced(op: str, losses: Array, reduction: str, count: Array = None) -> Array:
    one_of(op, "reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return losses
    if reduction == "sum":
        return sum(losses)
    # The alias costs nothing, and marks a mean over the batch for `nn/means.py`.
    return wrap(apply(ops.ALIAS, node_of(sum(losses)))) / (losses.size if count is None else count)


def _paired(op: str, input: Array, target: Array) -> tuple[Array, Array]:
    """The shapes must be equal: broadcasting here is usually a bug."""
    if input.shape != target.shape:
        raise ShapeError(f"{op} needs equal shapes, but got {input.shape} and {target.shape}.")
    input, target = floats(op, input), real_numbers(op, target)
    return input, target if dtypes.is_inexact(target.dtype) else target.astype(input.dtype)


def _weighted(op: str, losses: Array, weight: Array) -> Array:
    if weight is not None and common_shape(op, [losses.shape, np.shape(weight)]) != losses.shape:
        raise ShapeError(f"{op} got a weight of shape {weight.shape} for losses of {losses.shape}.")
    return losses if weight is None else losses * weight


@primitive
@widens
def mse_loss(input: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The squared difference."""
    input, target = _paired("mse_loss", input, target)
    return _reduced("mse_loss", (input - target) ** 2, reduction)


@primitive
@widens
def l1_loss(input: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The absolute difference."""
    input, target = _paired("l1_loss", input, target)
    return _reduced("l1_loss", abs(input - target), reduction)


@primitive
@widens
def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """Classes lie on the last axis. `target` holds integer labels, or probabilities.

    A label equal to `ignore_index` adds nothing and is not counted; if all are, the mean is 0.
    `weight` has a factor for each class.
    """
    op, soft = "cross_entropy", dtypes.is_inexact(target.dtype)
    _check_classes(op, logits, target, soft, weight)
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"{op} needs a label_smoothing from 0 to 1, not {label_smoothing}.")
    if soft and ignore_index >= 0:
        raise ArgumentError(f"{op} takes an ignore_index only with integer labels.")
    spread = label_smoothing / max(logits.shape[-1], 1)
    if soft:
        target = _weighted(op, target * (1 - label_smoothing) + spread, weight)
        scores = log_softmax(logits)
        # A class that is masked out, and has no probability either, adds nothing.
        scores = where((target == 0) & (scores == -math.inf), 0, scores)
        return _reduced(op, -sum(scores * target, -1), reduction)

    losses, counted, chosen = _label_losses(op, logits, target, ignore_index)
    shares = counted if weight is None else sum(where(chosen & counted[..., None], weight, 0), -1)
    losses = losses if weight is None else losses * shares
    if label_smoothing:
        everywhere = -sum(_weighted(op, log_softmax(logits), weight), -1)
        losses = losses * (1 - label_smoothing) + everywhere * spread
    total = sum(shares)
    return _reduced(op, where(counted, losses, 0), reduction, where(total == 0, 1, total))


@primitive
@widens
def nll_loss(
    input: Array,
    target: Array,
    weight: Array = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """`cross_entropy` with integer labels, for an `input` that holds log-probabilities already."""
    op = "nll_loss"
    _check_classes(op, input, target, False, weight)
    counted, chosen = _label_masks(op, input, target, ignore_index)
    losses = -sum(where(chosen, floats(op, input), 0), -1)
    shares = counted if weight is None else sum(where(chosen & counted[..., None], weight, 0), -1)
    losses, total = losses if weight is None else losses * shares, sum(shares)
    return _reduced(op, where(counted, losses, 0), reduction, where(total == 0, 1, total))


def _check_classes(op: str, logits: Array, target: Array, soft: bool, weight: Array) -> None:
    expected = logits.shape if soft else logits.shape[:-1]
    if not logits.ndim or target.shape != expected:
        raise ShapeError(
            f"{op} needs {'probabilities' if soft else 'labels'} of shape {expected} for logits "
            f"of shape {logits.shape}, not {target.shape}."
        )
    if weight is not None and weight.shape != logits.shape[-1:]:
        raise ShapeError(f"{op} needs {logits.shape[-1]} class weights, not shape {weight.shape}.")


def _label_masks(op: str, logits: Array, target: Array, ignore_index: int) -> tuple[Array, Array]:
    """Whether each label counts, and a mask of its class."""
    classes, labels = logits.shape[-1], wrap(integers(op, "labels", target))
    counted = labels != ignore_index
    used = node_of(where(counted, labels, 0))
    labels = wrap(checked_index("The label", used, classes, from_end=False))
    # Picking by comparison, not by gather, keeps the gradient in the same sweep as the softmax.
    return counted, arange(classes) == labels[..., None]


def _label_losses(
    op: str, logits: Array, target: Array, ignore_index: int
) -> tuple[Array, Array, Array]:
    """Each label's negative log-probability, whether it counts, and a mask of its class."""
    counted, chosen = _label_masks(op, logits, target, ignore_index)
    shift = safe_shift(op, logits, -1)
    picked = sum(where(chosen, logits, 0), -1) - shift[..., 0]
    return log(sum(exp(logits - shift), -1)) - picked, counted, chosen


@primitive
@widens
def binary_cross_entropy(
    input: Array, target: Array, weight: Array = None, *, reduction: str = "mean"
) -> Array:
    """`input` holds probabilities. As in PyTorch, a logarithm is never below -100."""
    op = "binary_cross_entropy"
    p, target = _paired(op, input, target)
    return _reduced(op, _weighted(op, _surprise(p, target), weight), reduction)


@primitive
def _surprise(p: Array, target: Array) -> Array:
    return -(target * clip(log(p), _LEAST_LOG) + (1 - target) * clip(log1p(-p), _LEAST_LOG))


@_surprise.defvjp
def _(grad: Array, output: Array, p: Array, target: Array) -> tuple[Array, Array]:
    """Where the logarithm is cut off, a wrong answer must still get a gradient."""
    log_odds = clip(log(p), _LEAST_LOG) - clip(log1p(-p), _LEAST_LOG)
    return grad * (p - target) / maximum(
        (p * (1 - p)).astype(dtypes.widened(p.dtype)), 1e-12
    ), -grad * log_odds


@primitive
@widens
def binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    weight: Array = None,
    *,
    reduction: str = "mean",
    pos_weight: Array = None,
) -> Array:
    """`binary_cross_entropy` of `sigmoid(input)`, accurate for logits of any size."""
    op = "binary_cross_entropy_with_logits"
    x, target = _paired(op, input, target)
    losses = -(_weighted(op, target * log_sigmoid(x), pos_weight) + (1 - target) * log_sigmoid(-x))
    return _reduced(op, _weighted(op, losses, weight), reduction)


@primitive
@widens
def hinge_loss(
    input: Array, target: Array, margin: float = 1.0, *, reduction: str = "mean"
) -> Array:
    """`max(0, margin - y * input)`, where y is 1 for a target above 0, and otherwise -1."""
    x, target = _paired("hinge_loss", input, target)
    return _reduced("hinge_loss", relu(margin - where(target > 0, x, -x)), reduction)


@primitive
@widens
def multi_margin_loss(
    input: Array,
    target: Array,
    p: int = 1,
    margin: float = 1.0,
    weight: Array = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """The multi-class hinge loss, of scores with their classes on the last axis, and labels.

    It sums `max(0, margin - right + wrong) ** p` over the wrong classes, divides by the number of
    classes, and multiplies by the right one's `weight`.
    """
    op = "multi_margin_loss"
    if whole(op, "p", p) not in (1, 2):
        raise ArgumentError(f"{op} needs a p of 1 or 2, not {p}.")
    _check_classes(op, input, target, False, weight)
    scores = floats(op, input)
    counted, chosen = _label_masks(op, scores, target, ignore_index)
    right = sum(where(chosen, scores, 0), -1, keepdims=True)
    shortfalls = where(chosen, 0, relu(margin - right + scores))
    losses = sum(shortfalls if p == 1 else shortfalls**2, -1) / scores.shape[-1]
    if weight is not None:
        losses = losses * sum(where(chosen, weight, 0), -1)
    return _reduced(op, where(counted, losses, 0), reduction, maximum(sum(counted), 1))


@primitive
@widens
def focal_loss(
    logits: Array,
    target: Array,
    *,
    gamma: float = 2.0,
    alpha: Array = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """Cross-entropy times `(1 - p) ** gamma`, where p is the probability of the right answer.

    With labels, classes lie on the last axis, and `alpha` is one factor or one for each class.
    With a target of the logits' shape each logit is a yes or no, and `alpha` weighs the yeses
    against `1 - alpha` for the noes.
    """
    op = "focal_loss"
    if gamma < 0:
        raise ArgumentError(f"{op} needs a gamma of 0 or more, not {gamma}.")
    if target.shape == logits.shape:
        counted = real_numbers(op, target).astype(dtypes.float32) != ignore_index
        x, target = _paired(op, logits, where(counted, target, False))
        missed = target * sigmoid(-x) + (1 - target) * sigmoid(x)
        losses = binary_cross_entropy_with_logits(x, target, reduction="none") * missed**gamma
        shares = None if alpha is None else alpha * target + (1 - alpha) * (1 - target)
        losses = where(counted, _weighted(op, losses, shares), 0)
        return _reduced(op, losses, reduction, maximum(sum(counted), 1))
    _check_classes(op, logits, target, False, alpha if np.ndim(alpha) else None)
    losses, counted, chosen = _label_losses(op, logits, target, ignore_index)
    losses = losses * (-expm1(-losses)) ** gamma
    if alpha is not None:
        losses = losses * (sum(where(chosen, alpha, 0), -1) if np.ndim(alpha) else alpha)
    return _reduced(op, where(counted, losses, 0), reduction, maximum(sum(counted), 1))


@primitive
@widens
def contrastive_loss(
    a: Array, b: Array, similar: Array, margin: float = 1.0, *, reduction: str = "mean"
) -> Array:
    """For pairs of vectors at distance d: d² if `similar` is above 0, else max(0, margin - d)²."""
    op = "contrastive_loss"
    a, b = _paired(op, a, b)
    if not a.ndim or similar.shape != a.shape[:-1]:
        raise ShapeError(
            f"{op} needs one label for each pair in {a.shape}, not shape {similar.shape}."
        )
    squared = sum((a - b) ** 2, -1)
    return _reduced(op, where(similar > 0, squared, relu(margin - sqrt(squared)) ** 2), reduction)
