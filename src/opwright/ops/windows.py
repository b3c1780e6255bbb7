"""The sliding windows that convolutions and pooling share. Arrays are (batch, channels, *space)."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build
from opwright.ops.checks import at_least, one_of, wholes
from opwright.ops.indexing import rows_at
from opwright.ops.shape import pad, stack

MOST_UNROLLED_TAPS = 64


def per_axis(op: str, what: str, value: Any, axes: int, least: int) -> tuple[int, ...]:
    values = tuple(at_least(op, what, x, least) for x in wholes(op, what, value))
    if len(values) not in (1, axes):
        raise ArgumentError(f"{op} needs one number or {axes} as {what}, not {value!r}.")
    return values * (axes // len(values))


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, length: int) -> int:
        return (self.before + length + self.after - self.reach) // self.stride + 1


def batched(op: str, x: Tensor, axes: int) -> Tensor:
    if x.ndim not in (axes + 1, axes + 2):
        space = "length" if axes == 1 else "height, width"
        raise ShapeError(f"{op} needs an input of shape (batch, channels, {space}), not {x.shape}.")
    return x if x.ndim == axes + 2 else x[None]


def slides_for(
    op: str, taps: tuple[int, ...], stride: Any, padding: Any, dilation: Any
) -> list[Slide]:
    strides, dilations = (
        per_axis(op, *given, len(taps), 1) for given in (("stride", stride), ("dilation", dilation))
    )
    if not isinstance(padding, str):
        widths = per_axis(op, "padding", padding, len(taps), 0)
        return list(map(Slide, taps, strides, dilations, widths, widths))
    one_of(op, "padding", padding, ("same", "valid"))
    if padding == "same" and max(strides) > 1:
        raise ArgumentError(f"{op} takes padding='same' only with a stride of 1.")
    totals = [(n - 1) * d * (padding == "same") for n, d in zip(taps, dilations, strict=True)]
    return list(
        map(Slide, taps, strides, dilations, (n // 2 for n in totals), (n - n // 2 for n in totals))
    )


class Windows:
    def __init__(self, op: str, x: Tensor, slides: list[Slide], fill: float = 0) -> None:
        self.slides = slides
        self.space = tuple(slide.positions(n) for slide, n in zip(slides, x.shape[2:], strict=True))
        self.count = math.prod(slide.taps for slide in slides)
        if min(self.space) < 1:
            raise ShapeError(
                f"{op} cannot fit a window of {tuple(slide.reach for slide in slides)} into "
                f"{x.shape[2:]}, even with its padding."
            )
        # A whole number of strides, so that each axis can be seen as (positions, stride).
        widths = [
            (slide.before, slide.after + -(slide.before + n + slide.after) % slide.stride)
            for slide, n in zip(slides, x.shape[2:], strict=True)
        ]
        self._padded: Tensor = pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)

    def taps(self) -> list[Tensor]:
        """For each place in the window, what it meets at every position."""
        batch, channels, *space = self._padded.shape
        split = (
            n
            for slide, length in zip(self.slides, space, strict=True)
            for n in (length // slide.stride, slide.stride)
        )
        grid = self._padded.reshape(batch, channels, *split)
        # Taps with the same offset within a stride share a view, which spares the gradient zeros.
        phases: dict[tuple[int, ...], Tensor] = {}
        found = []
        for place in itertools.product(*(range(slide.taps) for slide in self.slides)):
            pairs = zip(place, self.slides, strict=True)
            starts, phase = zip(*(divmod(n * x.dilation, x.stride) for n, x in pairs), strict=True)
            if phase not in phases:
                phases[phase] = grid[:, :, *(item for n in phase for item in (slice(None), n))]
            cuts = (slice(start, start + n) for start, n in zip(starts, self.space, strict=True))
            found.append(phases[phase][:, :, *cuts])
        return found

    def stacked(self) -> Tensor:
        """All of them as (channels, taps, batch, *positions)."""
        if self.count <= MOST_UNROLLED_TAPS:
            joined: Tensor = stack([tap.swapaxes(0, 1) for tap in self.taps()], 1)
            return joined
        node, axes = node_of(self._padded), len(self.slides)
        for axis in reversed(range(axes)):
            slide = self.slides[axis]
            shape = (slide.taps, self.space[axis])
            offsets = build.reshape(build.iota(slide.taps) * slide.dilation, (slide.taps, 1))
            starts = build.iota(self.space[axis]) * slide.stride
            node = rows_at(
                node, build.broadcast(offsets, shape) + build.broadcast(starts, shape), 2 + axis
            )
        windows = wrap(node).permute(1, *range(2, node.ndim, 2), 0, *range(3, node.ndim, 2))
        return windows.reshape(node.shape[1], self.count, node.shape[0], *self.space)
