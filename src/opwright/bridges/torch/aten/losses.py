"""Entries for the losses whose decompositions lose a check, or a derivative at a kink."""

from typing import Any

from opwright.bridges.torch.aten.checks import is_probability, position, require
from opwright.bridges.torch.aten.entries import Entry, backward_of
from opwright.frontend.tensor.tensor import Tensor
from opwright.ops import create, indexing, loss, reduce
from opwright.ops import elementwise as each

_REDUCTIONS = ("none", "mean", "sum")


def _reduced(losses: Tensor, reduction: int) -> Any:
    return (reduce.mean, reduce.sum)[reduction - 1](losses) if reduction else losses


def _binary_cross_entropy(p: Tensor, target: Tensor, weight: Any, reduction: int) -> Any:
    target = target.reshape(p.shape)
    require(
        is_probability(p) & is_probability(target),
        "All elements of binary_cross_entropy's input and target must lie between 0 and 1.",
    )
    return loss.binary_cross_entropy(p, target, weight, reduction=_REDUCTIONS[reduction])


def _huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Any:
    gap = x - target
    losses = each.where(abs(gap) >= delta, delta * (abs(gap) - 0.5 * delta), 0.5 * gap * gap)
    return _reduced(losses, reduction)


def _smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    gap = x - target
    if not beta:
        return _reduced(abs(gap), reduction)
    losses = each.where(abs(gap) >= beta, abs(gap) - 0.5 * beta, 0.5 * gap * gap / beta)
    return _reduced(losses, reduction)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(1, x.size)


def _multi_margin(x: Tensor, target: Tensor, p: int, margin: float, weight: Any, how: int) -> Any:
    x = _rows(x)
    classes = x.shape[1]
    labels = position(target.reshape(x.shape[0], 1), classes, "The label")
    gaps = margin - indexing.take_along_axis(x, labels, 1) + x
    losses = each.where((gaps > 0) & (create.arange(classes) != labels), gaps**p, 0)
    losses = losses if weight is None else losses * weight.reshape(-1)[labels]
    return _reduced(losses.sum(1) / classes, how)


def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> Any:
    """Each row's labels end at its first -1. Also gives the mask of the labelled classes."""
    x, target = _rows(x), _rows(target)
    classes = x.shape[1]
    require((target >= -1) & (target < classes), f"A label must lie from -1 to {classes - 1}.")
    counted = ((target < 0).cumsum(1) == 0)[..., None]
    is_label = (counted & (target[..., None] == create.arange(classes))).any(1)
    scores = indexing.take_along_axis(x, each.clip(target, 0, classes - 1), 1)
    gaps = 1 - scores[..., None] + x[:, None]
    losses = each.where(counted & ~is_label[:, None] & (gaps > 0), gaps, 0)
    return _reduced(losses.sum((1, 2)) / classes, reduction), is_label


TABLE: dict[str, Entry] = {
    "binary_cross_entropy": _binary_cross_entropy,
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
    "multi_margin_loss": _multi_margin,
    "multilabel_margin_loss_forward": _multilabel_margin,
    "huber_loss_backward": backward_of(_huber),
    "smooth_l1_loss_backward": backward_of(_smooth_l1),
    "multi_margin_loss_backward": backward_of(_multi_margin),
    "multilabel_margin_loss_backward": backward_of(
        lambda x, target, reduction, is_label: _multilabel_margin(x, target, reduction)[0]
    ),
}
