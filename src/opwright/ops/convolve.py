"""Convolutions, with PyTorch's arguments and layouts."""

from typing import Any

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import wrap
from opwright.ir import build
from opwright.ir.convolution import Role, convolve
from opwright.ir.node import Node, Shape
from opwright.ops.checks import at_least, promoted
from opwright.ops.contract import by_parts
from opwright.ops.precision import narrows
from opwright.ops.windows import Frame, batched, frames_for, per_axis, positions_in


def filtered(
    x: Tensor, role: Role, weight: Tensor, groups: int, frames: list[Frame], space: Shape
) -> Tensor:
    """`x` is the image of a convolution, or the output of one that is transposed."""
    (source, filters), _ = promoted((x, weight))
    source = build.reshape(source, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    filters = build.reshape(filters, (groups, weight.shape[0] // groups, *weight.shape[1:]))

    def product(a: Node, b: Node) -> Node:
        return convolve({role: a, Role.FILTER: b}, tuple(x.slide for x in frames), space)

    y = by_parts(product, source, filters)
    return wrap(build.reshape(y, (x.shape[0], groups * y.shape[2], *space)))


def _finished(op: str, y: Tensor, bias: Tensor | None, given: Tensor) -> Tensor:
    if bias is not None:
        if bias.shape != y.shape[1:2]:
            raise ShapeError(f"{op} needs a bias of shape {y.shape[1:2]}, not {bias.shape}.")
        y = y + bias.reshape(bias.shape[0], *[1] * (y.ndim - 2))
    return y.reshape(y.shape[-given.ndim :])


def _convolve(
    axes: int, given: Tensor, weight: Tensor, bias: Any, moves: tuple[Any, Any, Any], groups: int
) -> Tensor:
    op = f"conv{axes}d"
    x, groups = batched(op, given, axes), at_least(op, "groups", groups, 1)
    fits = weight.ndim == x.ndim and weight.shape[1] * groups == x.shape[1]
    if not fits or weight.shape[0] % groups or 0 in weight.shape[2:]:
        raise ShapeError(
            f"{op} needs a weight of shape (out_channels, in_channels / groups, *kernel), but got "
            f"{weight.shape} for an input of shape {given.shape} and groups={groups}."
        )
    frames = frames_for(op, weight.shape[2:], *moves)
    y = filtered(x, Role.IMAGE, weight, groups, frames, positions_in(op, x, frames))
    return _finished(op, y, bias, given)


def _convolve_transposed(
    axes: int,
    given: Tensor,
    weight: Tensor,
    bias: Any,
    moves: tuple[Any, Any, Any],
    output_padding: Any,
    groups: int,
) -> Tensor:
    op, (stride, padding, dilation) = f"conv_transpose{axes}d", moves
    x, groups = batched(op, given, axes), at_least(op, "groups", groups, 1)
    fits = weight.ndim == x.ndim and weight.shape[0] == x.shape[1]
    if not fits or weight.shape[0] % groups or 0 in weight.shape[2:]:
        raise ShapeError(
            f"{op} needs a weight of shape (in_channels, out_channels / groups, *kernel), but got "
            f"{weight.shape} for an input of shape {given.shape} and groups={groups}."
        )
    padding = per_axis(op, "padding", padding, axes, 0)
    frames = frames_for(op, weight.shape[2:], stride, padding, dilation)
    extra = per_axis(op, "output_padding", output_padding, axes, 0)
    if any(n >= max(frame.stride, frame.dilation) for n, frame in zip(extra, frames, strict=True)):
        raise ArgumentError(
            f"{op} needs an output_padding below the stride or the dilation, not {extra}."
        )
    space = tuple(
        (length - 1) * frame.stride + frame.reach - 2 * frame.before + n
        for length, frame, n in zip(x.shape[2:], frames, extra, strict=True)
    )
    if min(*space, *x.shape[2:]) < 1:
        raise ShapeError(f"{op} would have no output for {x.shape[2:]} with padding={padding}.")
    return _finished(op, filtered(x, Role.OUTPUT, weight, groups, frames, space), bias, given)


@primitive
@narrows
def conv1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """`input` is (batch, channels, length), and `weight` (outputs, channels / groups, taps)."""
    return _convolve(1, input, weight, bias, (stride, padding, dilation), groups)


@primitive
@narrows
def conv2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """As `conv1d`, over a height and a width. Each option is one number, or one for each."""
    return _convolve(2, input, weight, bias, (stride, padding, dilation), groups)


@primitive
@narrows
def conv3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """As `conv2d`, over a depth, a height and a width."""
    return _convolve(3, input, weight, bias, (stride, padding, dilation), groups)


@primitive
@narrows
def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Array:
    """The transpose of `conv1d`. `weight` is (channels, outputs / groups, taps)."""
    return _convolve_transposed(
        1, input, weight, bias, (stride, padding, dilation), output_padding, groups
    )


@primitive
@narrows
def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Array:
    """As `conv_transpose1d`, over a height and a width."""
    return _convolve_transposed(
        2, input, weight, bias, (stride, padding, dilation), output_padding, groups
    )


@primitive
@narrows
def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Array:
    """As `conv_transpose1d`, over a depth, a height and a width."""
    return _convolve_transposed(
        3, input, weight, bias, (stride, padding, dilation), output_padding, groups
    )
