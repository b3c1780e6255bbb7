"""Loss functions as modules. Their weights are buffers."""

from typing import Any

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ir.dtypes import is_inexact
from opwright.nn.checks import name_of, probability, unsupported
from opwright.nn.module import Module
from opwright.ops import loss
from opwright.ops.checks import is_number, one_of


class _Loss(Module):
    def __init__(
        self, size_average: None = None, reduce: None = None, reduction: str = "mean"
    ) -> None:
        unsupported(self, size_average=size_average is not None, reduce=reduce is not None)
        one_of(name_of(self), "reduction", reduction, ("mean", "sum", "none"))
        self.reduction = reduction


class _WeightedLoss(_Loss):
    def __init__(
        self,
        weight: Array = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)


class MSELoss(_Loss):
    """The squared difference of an input and a target, whose shapes must be equal."""

    def forward(self, input: Array, target: Array) -> Array:
        return loss.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The absolute difference of an input and a target, whose shapes must be equal."""

    def forward(self, input: Array, target: Array) -> Array:
        return loss.l1_loss(input, target, reduction=self.reduction)


class BCELoss(_WeightedLoss):
    """Binary cross-entropy of probabilities. A logarithm is never below -100."""

    def forward(self, input: Array, target: Array) -> Array:
        return loss.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """`BCELoss` of `sigmoid(input)`, accurate for any logit. `pos_weight` scales the positives."""

    def __init__(
        self,
        weight: Array = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        pos_weight: Array = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Array, target: Array) -> Array:
        return loss.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class CrossEntropyLoss(_WeightedLoss):
    """Classes lie on axis 1, as in PyTorch. `ow.cross_entropy` has them on the last axis."""

    def __init__(
        self,
        weight: Array = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = ignore_index
        self.label_smoothing = probability(self, "label_smoothing", label_smoothing)

    def forward(self, input: Array, target: Array) -> Array:
        return _cross_entropy_on_axis_1(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(_WeightedLoss):
    """The negated log-probability of each label, as after `LogSoftmax`. Classes lie on axis 1."""

    def __init__(
        self,
        weight: Array = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Array, target: Array) -> Array:
        options = {"ignore_index": self.ignore_index, "reduction": self.reduction}
        return _nll_on_axis_1(input, target, self.weight, **options)


class HingeLoss(_Loss):
    """`max(0, margin - y * input)`, where y is 1 for a target above 0, and otherwise -1."""

    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin

    def forward(self, input: Array, target: Array) -> Array:
        return loss.hinge_loss(input, target, self.margin, reduction=self.reduction)


class MultiMarginLoss(_WeightedLoss):
    """The multi-class hinge loss. Classes lie on axis 1, as in `CrossEntropyLoss`."""

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Array = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        *,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        if p not in (1, 2):
            raise ArgumentError(f"{name_of(self)} needs a p of 1 or 2, not {p}.")
        self.p, self.margin, self.ignore_index = int(p), margin, ignore_index

    def forward(self, input: Array, target: Array) -> Array:
        options = {"ignore_index": self.ignore_index, "reduction": self.reduction}
        return _multi_margin_on_axis_1(input, target, self.p, self.margin, self.weight, **options)


class FocalLoss(_Loss):
    """`ow.focal_loss`, but classes lie on axis 1, as in `CrossEntropyLoss`."""

    def __init__(
        self,
        *,
        gamma: float = 2.0,
        alpha: Array = None,
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        if gamma < 0:
            raise ArgumentError(f"{name_of(self)} needs a gamma of 0 or more, not {gamma}.")
        self.gamma, self.ignore_index = gamma, ignore_index
        if is_number(alpha):
            self.alpha = alpha
        else:
            self.register_buffer("alpha", alpha)

    def forward(self, input: Array, target: Array) -> Array:
        return _focal_on_axis_1(
            input,
            target,
            gamma=self.gamma,
            alpha=self.alpha,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
        )


class ContrastiveLoss(_Loss):
    """For pairs of vectors at distance d: d² if `similar` is above 0, else max(0, margin - d)²."""

    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin

    def forward(self, a: Array, b: Array, similar: Array) -> Array:
        return loss.contrastive_loss(a, b, similar, self.margin, reduction=self.reduction)


def _classes_last(
    layer: str, function: str, scores: Array, target: Array, soft: bool = False
) -> tuple[Array, Array]:
    """The layers take classes on axis 1, and the functions on the last axis."""
    if scores.ndim <= 2:
        return scores, target
    expected = scores.shape if soft else scores.shape[:1] + scores.shape[2:]
    if target.shape != expected:
        raise ShapeError(
            f"{layer} takes classes on axis 1, so an input of shape {scores.shape} needs a target "
            f"of shape {expected}, not {target.shape}. For classes on the last axis, use "
            f"ow.{function}."
        )
    order = (0, *range(2, scores.ndim), 1)
    return scores.permute(order), target.permute(order) if soft else target


@primitive
def _nll_on_axis_1(scores: Array, target: Array, weight: Array, **options: Any) -> Array:
    return loss.nll_loss(*_classes_last("NLLLoss", "nll_loss", scores, target), weight, **options)


@primitive
def _multi_margin_on_axis_1(
    scores: Array, target: Array, p: int, margin: float, weight: Array, **options: Any
) -> Array:
    if scores.ndim == 1 and target.shape == (1,):  # PyTorch takes this for a single sample.
        scores = scores[None]
    pair = _classes_last("MultiMarginLoss", "multi_margin_loss", scores, target)
    return loss.multi_margin_loss(*pair, p, margin, weight, **options)


@primitive
def _focal_on_axis_1(
    logits: Array, target: Array, *, gamma: float, alpha: Array, ignore_index: int, reduction: str
) -> Array:
    if target.shape != logits.shape:
        logits, target = _classes_last("FocalLoss", "focal_loss", logits, target)
    elif getattr(alpha, "ndim", 0) == 1 and logits.ndim > 2:  # One factor for each class.
        alpha = alpha.reshape(-1, *[1] * (logits.ndim - 2))
    return loss.focal_loss(
        logits, target, gamma=gamma, alpha=alpha, ignore_index=ignore_index, reduction=reduction
    )


@primitive
def _cross_entropy_on_axis_1(
    logits: Array,
    target: Array,
    weight: Array,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Array:
    soft = is_inexact(target.dtype)
    if soft and ignore_index >= 0:
        raise ArgumentError("CrossEntropyLoss takes an ignore_index only with integer labels.")
    logits, target = _classes_last("CrossEntropyLoss", "cross_entropy", logits, target, soft)
    return loss.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
