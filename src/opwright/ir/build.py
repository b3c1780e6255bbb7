"""Constructors, and so the shape rules, of the core ops that are not elementwise.

Each returns its input when there is nothing to do. Users' arguments are checked before they
arrive here, so the assertions guard our own code.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.errors import BoundsError, Error, Origin
from opwright.ir import dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.node import Bundle, Node, Shape, const
from opwright.ir.ops import Op
from opwright.ir.sizes import same

GradientRule = Callable[..., Sequence[Node | None]]
"""From lists of cotangents, results and arguments, gives each argument's cotangent or None."""


@dataclass(frozen=True)
class NamedRule:
    """The gradient of a function of one value, where that is not its formula's."""

    name: str
    rule: Callable[[Node, Node], Node]
    """From the cotangent and the result."""

    def __call__(self, cotangents: Sequence[Node], results: Sequence[Node], _: Any) -> list[Node]:
        return [self.rule(cotangents[0], results[0])]


class Frozen:
    """A private copy of an array, compared by content."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = np.array(array, order="C")
        self.array.flags.writeable = False
        self.digest = hashlib.sha256(self.array.reshape(-1).view(np.uint8).data).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and self.digest == other.digest

    def __repr__(self) -> str:
        return self.digest


class Bounds(NamedTuple):
    """An index must lie in `range(low, size)`. `what` names it in the error."""

    low: int
    size: int
    what: str
    origin: Origin | None
    error: type[Error] = BoundsError
    is_index: bool = True
    """Otherwise the value is 1 where some rule is broken, and `what` is the whole message."""


class Transform(NamedTuple):
    """A discrete Fourier transform, divided by its length in either direction.

    NumPy does an unscaled float32 transform in float64, which takes four times as long.
    """

    axis: int
    inverse: bool
    length: int
    is_real: bool
    """It takes real values, or as the inverse gives them, and has no frequency past length // 2."""


class Precision(NamedTuple):
    """What the compiler has settled about a matmul's rounding."""

    operands: DType | None = None
    """The 16-bit dtype that they are rounded to."""
    longest_sum: int | None = None
    """A core adds up at most so many terms in a row, and then adds those sums."""


class Window(NamedTuple):
    """`axis` counts the windows, and `taps`, which had length 1, runs within each."""

    axis: int
    taps: int
    stride: int
    dilation: int


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def array(values: NDArray[Any]) -> Node:
    if values.size <= 1:
        return const(values.item() if values.size else 0, values.dtype, values.shape)
    return Node(ops.ARRAY, (), values.shape, values.dtype, Frozen(values))


def iota(length: int) -> Node:
    return Node(ops.IOTA, (), (length,), dtypes.int64)


def reshape(x: Node, shape: Shape) -> Node:
    assert math.prod(shape) == x.size
    return x if same(shape, x.shape) else Node(ops.RESHAPE, (x,), shape, x.dtype)


def without_views(node: Node) -> Node:
    while node.op in ops.VIEWS:
        node = node.inputs[0]
    return node


def without_reshapes(node: Node) -> Node:
    while node.op is ops.RESHAPE:
        node = node.inputs[0]
    return node


def constant_behind(node: Node) -> Any:
    """The value of a constant that was at most moved, and rounded to 16 bits. Otherwise None."""
    node = without_views(node)
    if node.op is ops.CAST and node.attr and node.inputs[0].op is ops.CONST:
        with np.errstate(over="ignore"):
            return float(np.float32(node.inputs[0].attr).astype(node.dtype))
    return node.attr if node.op is ops.CONST else None


def permute(x: Node, order: Sequence[int]) -> Node:
    assert sorted(order) == list(range(x.ndim))
    if list(order) == sorted(order):
        return x
    return Node(ops.PERMUTE, (x,), tuple(x.shape[axis] for axis in order), x.dtype, tuple(order))


def move_axis(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return permute(x, order)


def transpose_matrices(x: Node) -> Node:
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def is_transposed(x: Node) -> bool:
    """Whether it is a permute that moves the last axis."""
    return x.op is ops.PERMUTE and x.attr[-1] != x.ndim - 1


def broadcast_together(shapes: Sequence[Shape]) -> Shape | None:
    """NumPy's own refuses shapes too large to allocate, and blueprints are checked on those."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    axes = [[n for n in lengths if n != 1] or [1] for lengths in columns]
    fits = all(n == lengths[0] for lengths in axes for n in lengths)
    return tuple(lengths[0] for lengths in reversed(axes)) if fits else None


def broadcast(x: Node, shape: Shape) -> Node:
    """Adds leading axes as needed, then stretches those of length 1."""
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    assert all(old in (new, 1) for old, new in zip(x.shape, shape, strict=True))
    return x if shape == x.shape else Node(ops.BROADCAST, (x,), shape, x.dtype)


def slice_axis(x: Node, axis: int, start: int, length: int, step: int = 1) -> Node:
    if length <= 1:
        start, step = start * length, 1
    assert length == 0 or all(-1 < i < x.shape[axis] for i in (start, start + (length - 1) * step))
    if same(length, x.shape[axis]) and step == 1:
        return x
    return Node(ops.SLICE, (x,), resized(x.shape, axis, length), x.dtype, (axis, start, step))


def window(x: Node, spec: Window, positions: int, taps: int) -> Node:
    assert x.shape[spec.taps] == 1
    if taps == 1:
        return slice_axis(x, spec.axis, 0, positions, spec.stride)
    assert (positions - 1) * spec.stride + (taps - 1) * spec.dilation < x.shape[spec.axis]
    shape = resized(resized(x.shape, spec.axis, positions), spec.taps, taps)
    return Node(ops.WINDOW, (x,), shape, x.dtype, spec)


def window_places(spec: Window, shape: Shape) -> Node:
    """Where on their input's axis each element of such windows lies."""
    axis, taps, stride, dilation = spec

    def steps(along: int, step: int) -> Node:
        line = iota(shape[along]) * step
        return broadcast(reshape(line, resized((1,) * len(shape), along, line.size)), shape)

    return steps(axis, stride) + steps(taps, dilation)


def taps_merged(x: Node, spec: Window) -> Node:
    """A value in the shape of some windows, with all their taps in line on the windows' axis."""
    axis, taps, *_ = spec
    shape = resized(resized(x.shape, axis, x.shape[axis] * x.shape[taps]), taps, 1)
    return reshape(move_axis(x, taps, axis + (taps > axis)), shape)


def pad(x: Node, axis: int, before: int, after: int) -> Node:
    assert before >= 0 and after >= 0
    if before == after == 0:
        return x
    shape = resized(x.shape, axis, before + x.shape[axis] + after)
    return Node(ops.PAD, (x,), shape, x.dtype, (axis, before))


def concat(pieces: Sequence[Node], axis: int) -> Node:
    first = pieces[0]
    assert len({(resized(piece.shape, axis, 0), piece.dtype) for piece in pieces}) == 1
    if len(pieces) == 1:
        return first
    shape = resized(first.shape, axis, sum(piece.shape[axis] for piece in pieces))
    return Node(ops.CONCAT, tuple(pieces), shape, first.dtype, axis)


def zeros_along(model: Node, axis: int, length: int) -> Node:
    """Zeros that can be joined to `model` on `axis`."""
    return const(0, model.dtype, resized(model.shape, axis, length))


def placed_pieces(joined: Node) -> list[tuple[int, Node]]:
    """Each input of a concat, with the position at which it starts."""
    placed, start = [], 0
    for piece in joined.inputs:
        placed.append((start, piece))
        start += piece.shape[joined.attr]
    return placed


def reduce(x: Node, combine: Op, axes: Sequence[int]) -> Node:
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if not axes:
        return x
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return Node(ops.REDUCE, (x,), shape, x.dtype, (combine, axes))


def identity(combine: Op, dtype: DType) -> float:
    """The value that leaves a reduction unchanged."""
    if combine is ops.ADD:
        return 0
    if dtype.kind == "b":
        return combine is ops.MIN
    if dtypes.is_inexact(dtype):
        return math.inf if combine is ops.MIN else -math.inf
    return np.iinfo(dtype).max if combine is ops.MIN else np.iinfo(dtype).min


def matmul(a: Node, b: Node, precision: Precision | None = None) -> Node:
    assert a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    assert a.dtype == b.dtype and a.is_float
    return Node(ops.MATMUL, (a, b), (*a.shape[:-1], b.shape[-1]), a.dtype, precision)


def grouped_matmul(a: Node, b: Node, bounds: Node, *, splits_depth: bool = False) -> Node:
    """`bounds` must rise from 0 to the length of the axis that they split."""
    groups = bounds.size - 1
    assert a.ndim == 2 and b.shape[:-1] == (*[groups] * (not splits_depth), a.shape[1])
    assert a.dtype == b.dtype and a.is_float and bounds.dtype == dtypes.int64
    shape = (*[groups] * splits_depth, a.shape[0], b.shape[-1])
    return Node(ops.GROUPED_MATMUL, (a, b, bounds), shape, a.dtype, splits_depth)


def check_index(index: Node, bounds: Bounds) -> Node:
    assert index.dtype == dtypes.int64 and (bounds.size > 0 or index.size == 0)
    return Node(ops.CHECK_INDEX, (index,), index.shape, index.dtype, bounds)


def gather(table: Node, index: Node, axis: int) -> Node:
    """`index` must already be inside the axis: see `check_index`."""
    assert resized(table.shape, axis, 0) == resized(index.shape, axis, 0)
    return Node(ops.GATHER, (table, index), index.shape, table.dtype, axis)


def scatter_add(base: Node, index: Node, updates: Node, axis: int) -> Node:
    assert index.shape == updates.shape and base.dtype == updates.dtype
    assert resized(base.shape, axis, 0) == resized(index.shape, axis, 0)
    return Node(ops.SCATTER_ADD, (base, index, updates), base.shape, base.dtype, axis)


def scatter_max(base: Node, index: Node, updates: Node, axis: int) -> Node:
    assert base.dtype in (dtypes.int32, dtypes.int64)
    added = scatter_add(base, index, updates, axis)
    return Node(ops.SCATTER_MAX, added.inputs, base.shape, base.dtype, axis)


def argsort(x: Node, axis: int) -> Node:
    assert not x.is_complex
    return Node(ops.ARGSORT, (x,), x.shape, dtypes.int64, axis)


def fft(x: Node, transform: Transform) -> Node:
    axis, inverse, length, is_real = transform
    lengths = (length, length // 2 + 1 if is_real else length)[:: -1 if inverse else 1]
    assert x.shape[axis] == lengths[0] and x.is_complex == (inverse or not is_real)
    dtype = dtypes.real_of(x.dtype) if is_real and inverse else dtypes.complex_of(x.dtype)
    return Node(ops.FFT, (x,), resized(x.shape, axis, lengths[1]), dtype, transform)


def custom(
    values: Sequence[Node], arguments: Sequence[Node], rule: GradientRule
) -> tuple[Node, ...]:
    forms = [(value.shape, value.dtype) for value in values]
    stopped = [Node(ops.STOP_GRADIENT, (x,), x.shape, x.dtype) for x in values]
    return Bundle(ops.CUSTOM, (*stopped, *arguments), forms, rule).results


def record(x: Node, values: Sequence[Node], sink: Callable[..., None]) -> Node:
    return Node(ops.RECORD, (x, *values), x.shape, x.dtype, sink)


def cumsum(x: Node) -> Node:
    return x if x.shape[-1] <= 1 else Node(ops.CUMSUM, (x,), x.shape, x.dtype)


def flip(x: Node, axis: int) -> Node:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
