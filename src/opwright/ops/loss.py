"""Loss functions. `reduction` is "mean", "sum" or "none"."""

from opwright.errors import ShapeError
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array
from opwright.frontend.trace import node_of, wrap
from opwright.ops.activate import log_softmax
from opwright.ops.checks import checked_index, floats, integers, one_of
from opwright.ops.create import arange
from opwright.ops.elementwise import exp, log, maximum, where
from opwright.ops.reduce import safe_shift, sum


def _reduced(op: str, losses: Array, reduction: str, count: Array) -> Array:
    one_of(op, "reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return losses
    return sum(losses) / count if reduction == "mean" else sum(losses)


@primitive
def mse_loss(input: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The squared difference. The shapes must be equal: broadcasting here is usually a bug."""
    if input.shape != target.shape:
        raise ShapeError(f"mse_loss needs equal shapes, but got {input.shape} and {target.shape}.")
    return _reduced("mse_loss", (floats(input) - target) ** 2, reduction, input.size)


@primitive
def cross_entropy(
    logits: Array, target: Array, *, ignore_index: int = -100, reduction: str = "mean"
) -> Array:
    """Classes lie on the last axis. `target` holds integer labels, or probabilities.

    A label equal to `ignore_index` adds nothing and is not counted; if all are, the mean is 0.
    """
    op, soft = "cross_entropy", target.dtype.kind == "f"
    expected = logits.shape if soft else logits.shape[:-1]
    if not logits.ndim or target.shape != expected:
        raise ShapeError(
            f"{op} needs {'probabilities' if soft else 'labels'} of shape {expected} for logits "
            f"of shape {logits.shape}, not {target.shape}."
        )
    if soft:
        losses = -sum(target * log_softmax(logits), -1)
        return _reduced(op, losses, reduction, losses.size)

    classes, labels = logits.shape[-1], wrap(integers(op, "labels", target))
    counted = labels != ignore_index
    used = node_of(where(counted, labels, 0))
    labels = wrap(checked_index("The label", used, classes, from_end=False))
    shifted = logits - safe_shift(op, logits, -1)
    # Picking by comparison, not by gather, keeps the gradient in the same sweep as the softmax.
    picked = sum(where(arange(classes) == labels[..., None], shifted, 0), -1)
    losses = where(counted, log(sum(exp(shifted), -1)) - picked, 0)
    return _reduced(op, losses, reduction, maximum(sum(counted), 1))
