"""Entries for `interpolate` and `grid_sample`.

PyTorch's kernels take shortcuts that its decompositions lack, such as copying an axis whose length
stays the same, whatever the scale.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opwright.bridges.torch.aten.entries import Entry, only_if, pulled_back
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.custom import graded
from opwright.frontend.tracing.trace import wrap
from opwright.ir import build, dtypes
from opwright.ir.sizes import same
from opwright.ops import create, sample
from opwright.ops.checks import unrounded


def _on_axis(values: Any, axis: int, count: int) -> Tensor:
    return wrap(build.array(np.reshape(values, (-1, *[1] * (count - 1 - axis)))))


def _nearest(name: str, x: Tensor, lengths: Sequence[int], *scales: Any) -> Any:
    """The kernel itself says which element each result copies, as that depends on its rounding."""
    if same(tuple(lengths), tuple(2 * n for n in x.shape[2:])) and {*scales} <= {None, 2}:
        apart = (*x.shape[:2], *(m for n in x.shape[2:] for m in (n, 1)))
        doubled = (*x.shape[:2], *(m for n in x.shape[2:] for m in (n, 2)))
        return x.reshape(apart).broadcast_to(doubled).reshape(*x.shape[:2], *lengths).clone()
    space, lengths = list(map(int, x.shape[2:])), list(map(int, lengths))
    dtype = torch.float64 if x.dtype == dtypes.float64 else torch.float32
    indices, backward = [], []
    for axis, length in enumerate(space):
        # An axis is followed across a single line of the others. Their results keep their length.
        line = [length if n == axis else 1 for n in range(len(space))]
        positions = torch.arange(length, dtype=dtype, device="cpu").reshape(1, 1, *line)
        found = getattr(torch.ops.aten, name)(positions, lengths, *scales)[0, 0]
        found = found.movedim(axis, 0).reshape(lengths[axis], -1)[:, 0]
        indices.append(found.long().numpy())
        # The backward kernel always takes the shortcuts, and the forward one only at some sizes.
        is_short = name.startswith("upsample") and lengths[axis] in (length, 2 * length)
        backward.append(
            np.arange(length).repeat(lengths[axis] // length) if is_short else indices[-1]
        )
    value, proxy = (
        x[(..., *(_on_axis(index, axis, len(space)) for axis, index in enumerate(each)))]
        for each in (indices, backward)
    )
    return graded(value, proxy)


def _neighbours(old: int, new: int, aligned: bool, scale: float | None, real: Any) -> list[Any]:
    """The positions and the weights of the elements on either side of each result."""
    steps = np.arange(new, dtype=real)
    if old == new:
        at = steps
    elif aligned:
        at = steps * (real(old - 1) / real(max(new - 1, 1)))
    else:
        ratio = real(1 / scale) if scale and scale > 0 else real(old) / real(new)
        at = np.maximum(ratio * (steps + 0.5) - 0.5, 0)
    below = np.minimum(at.astype(np.int64), old - 1)
    share = np.clip(at - below.astype(real), 0, 1)
    return [(below, 1 - share), (np.minimum(below + (old != new), old - 1), share)]


def _linear(x: Tensor, lengths: Sequence[int], aligned: bool, *scales: Any) -> Any:
    only_if(dtypes.is_inexact(x.dtype), "of integers")
    count, real = len(lengths), dtypes.widened(x.dtype).type
    sides = [
        [[_on_axis(part, axis, count) for part in side] for side in _neighbours(*sizes, real)]
        for axis, sizes in enumerate(
            zip(x.shape[2:], lengths, [aligned] * count, scales, strict=True)
        )
    ]
    terms = [x[(..., *(at for at, _ in corner))] for corner in itertools.product(*sides)]
    for (_, first), (_, second) in reversed(sides):
        terms = [a * first + b * second for a, b in zip(terms[::2], terms[1::2], strict=True)]
    return unrounded(terms[0], x.dtype)


def _transposed(forward: Entry) -> Entry:
    return lambda grad, lengths, shape, *rest: pulled_back(
        lambda x: forward(x, lengths, *rest), grad, create.zeros(shape, grad.dtype)
    )[0]


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Any:
    only_if(mode < 2, "when it is bicubic")
    modes = ("bilinear", "nearest")[mode], ("zeros", "border", "reflection")[padding]
    return sample.grid_sample(x, grid, *modes, aligned)


def _grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    return pulled_back(lambda *pair: _grid_sample(*pair, *options[:3]), grad, x, grid)


_NEAREST = [
    f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]
_FORWARD: dict[str, Entry] = {
    **{name: functools.partial(_nearest, name) for name in _NEAREST},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _linear),
}

TABLE = _FORWARD | {f"{name}_backward": _transposed(entry) for name, entry in _FORWARD.items()}
for _count in (2, 3):
    TABLE |= {
        f"grid_sampler_{_count}d": _grid_sample,
        f"grid_sampler_{_count}d_backward": _grid_sample_backward,
    }
