"""The sliding windows that convolutions and pooling share. Arrays are (batch, channels, *space)."""

from typing import Any, NamedTuple

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Tensor
from opwright.ir.convolution import Slide
from opwright.ops.checks import at_least, one_of, wholes

SPACES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def per_axis(op: str, what: str, value: Any, axes: int, least: int) -> tuple[int, ...]:
    given = () if isinstance(value, str) else wholes(op, what, value)
    values = tuple(at_least(op, what, x, least) for x in given)
    if len(values) not in (1, axes):
        raise ArgumentError(f"{op} needs one number or {axes} as {what}, not {value!r}.")
    return values * (axes // len(values))


class Frame(NamedTuple):
    """A window on one axis, and the padding at both ends of that."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def slide(self) -> Slide:
        return Slide(self.stride, self.dilation, self.before)

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, length: int) -> int:
        return (self.before + length + self.after - self.reach) // self.stride + 1


def batched(op: str, x: Tensor, axes: int) -> Tensor:
    if x.ndim not in (axes + 1, axes + 2):
        space = ", ".join(SPACES[axes])
        raise ShapeError(f"{op} needs an input of shape (batch, channels, {space}), not {x.shape}.")
    return x if x.ndim == axes + 2 else x[None]


def frames_for(
    op: str, taps: tuple[int, ...], stride: Any, padding: Any, dilation: Any
) -> list[Frame]:
    strides, dilations = (
        per_axis(op, *given, len(taps), 1) for given in (("stride", stride), ("dilation", dilation))
    )
    if not isinstance(padding, str):
        widths = per_axis(op, "padding", padding, len(taps), 0)
        return list(map(Frame, taps, strides, dilations, widths, widths))
    one_of(op, "padding", padding, ("same", "valid"))
    if padding == "same" and max(strides) > 1:
        raise ArgumentError(f"{op} takes padding='same' only with a stride of 1.")
    totals = [(n - 1) * d * (padding == "same") for n, d in zip(taps, dilations, strict=True)]
    return list(
        map(Frame, taps, strides, dilations, (n // 2 for n in totals), (n - n // 2 for n in totals))
    )


def positions_in(op: str, x: Tensor, frames: list[Frame]) -> tuple[int, ...]:
    space = tuple(frame.positions(n) for frame, n in zip(frames, x.shape[2:], strict=True))
    if min(space) < 1:
        raise ShapeError(
            f"{op} cannot fit a window of {tuple(frame.reach for frame in frames)} into "
            f"{x.shape[2:]}, even with its padding."
        )
    return space
