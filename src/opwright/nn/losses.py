"""Loss functions as modules. Their weights are buffers."""

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ir.dtypes import is_inexact
from opwright.nn.checks import name_of, probability, unsupported
from opwright.nn.module import Module
from opwright.ops import loss
from opwright.ops.checks import one_of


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
    if logits.ndim > 2:
        expected = logits.shape if soft else logits.shape[:1] + logits.shape[2:]
        if target.shape != expected:
            raise ShapeError(
                f"CrossEntropyLoss takes classes on axis 1, so an input of shape {logits.shape} "
                f"needs a target of shape {expected}, not {target.shape}. For classes on the last "
                "axis, use ow.cross_entropy."
            )
        order = (0, *range(2, logits.ndim), 1)
        logits, target = logits.permute(order), target.permute(order) if soft else target
    return loss.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
