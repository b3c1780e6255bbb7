"""Takes short axes apart, so that a kernel holds their components side by side in registers.

Concats sink toward the outputs and slices rise toward the inputs. When they meet they cancel, and
what lies between is plain arithmetic on components: 8 of a multivector, 2 halves of a rotation,
7 taps of a filter. So it does not matter whether the user wrote slices, `unstack` or a small sum.
"""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import reduce
from itertools import pairwise

from opwright.compiler.graph.operands import copied
from opwright.ir import build, ops
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, apply
from opwright.ir.ops import Op
from opwright.ir.rewrite import Rules
from opwright.ir.sizes import divides, exact_quotient, magnitude

RULES = Rules()

SHORT_AXIS = 16
SHORT_REDUCTION = 8
_MIN_COMPONENT_SIZE = 16
_MOST_PARTS = 4
_SEARCH_LIMIT = 64
_MOVABLE = (
    *(op for op in ops.ALL if op.elementwise),
    *ops.VIEWS,
    ops.PAD,
    ops.REDUCE,
)


def is_unrolled(reduction: Node) -> bool:
    """Whether a reduction becomes elementwise arithmetic altogether."""
    return set(reduction.attr[1]) == set(_short_reduced_axes(reduction))


def _short_reduced_axes(reduction: Node) -> list[int]:
    (x,) = reduction.inputs
    axes = reduction.attr[1]
    spread = [axis for axis, length in enumerate(x.shape) if length != 1]
    runs: list[list[int]] = []
    for before, axis in pairwise([-1, *spread]):
        if axis in axes:
            if before not in axes:
                runs.append([])
            runs[-1].append(axis)
    short = []
    for run in runs:
        length = math.prod(x.shape[axis] for axis in run)
        # The first axis of a matrix is likely a batch, whose length should not shape the code.
        is_batch = run[0] == spread[0] and len(spread) - len(run) < 2
        is_short = magnitude(length) <= SHORT_REDUCTION and not is_batch
        if is_short and magnitude(x.size) >= _MIN_COMPONENT_SIZE * length:
            short += run
    return short


def _is_short(length: int) -> bool:
    """A symbolic axis never is, since its parts could not be counted."""
    return magnitude(length) <= SHORT_AXIS


def _is_components(node: Node) -> bool:
    if node.op is not ops.CONCAT or len(node.inputs) > SHORT_AXIS:
        return False
    return _is_short(node.shape[node.attr]) or len({x.shape for x in node.inputs}) == 1


def _is_window(whole: Node, axis: int, length: int) -> bool:
    """Whether a part looks like one of a stencil's many overlapping views of a small image.

    Taken apart, each view would become a statement for every pixel.
    """
    spread = [n for n, size in enumerate(whole.shape) if size != 1]
    if whole.ndim < 3 or axis not in spread[-2:] or length < 2 or 2 * length < whole.shape[axis]:
        return False
    other = whole.shape[spread[-2] if axis == spread[-1] and len(spread) > 1 else spread[-1]]
    return other > 2 and (axis != spread[-1] or _is_short(other))


def _axis_after(node: Node, axis: int) -> int | None:
    """Where `node` puts its input's `axis`, or None unless it leaves that axis as it is."""
    old = node.inputs[0].shape
    if node.op is ops.PERMUTE:
        return int(node.attr.index(axis))
    if node.op is ops.RESHAPE:
        outer = math.prod(old[:axis])
        for new, length in enumerate(node.shape):
            if length == old[axis] and math.prod(node.shape[:new]) == outer:
                return new
        return None
    if node.op is ops.SLICE and node.attr[0] == axis:
        return None
    return axis if node.shape[axis] == old[axis] else None


def _on_part(node: Node, axis: int, start: int, length: int) -> Node:
    """`node`, computed from only a part of its inputs' `axis`."""
    after = _axis_after(node, axis)
    assert after is not None
    inputs = tuple(build.slice_axis(source, axis, start, length) for source in node.inputs)
    shape = build.resized(node.shape, after, length)
    return Node(node.op, inputs, shape, node.dtype, node.attr, node.origin)


def _combine(reduction: Node, axis: int, cuts: Sequence[int]) -> Node:
    """Combines the parts of `axis` elementwise where they match, then reduces what is left."""
    (x,) = reduction.inputs
    combine, axes = reduction.attr
    parts = [build.slice_axis(x, axis, start, end - start) for start, end in pairwise(cuts)]
    if len({part.shape for part in parts}) > 1:
        parts = [build.reduce(part, combine, axes) for part in parts]
    return build.reduce(reduce(lambda a, b: apply(combine, a, b), parts), combine, axes)


def split_reductions(graph: Graph) -> Graph:
    """Where a normalised row is then cut in equal parts, reduces it in those parts too.

    The reduction's loop is then as long as the parts' loop, so one kernel can hold both.
    """
    cut_in: dict[Node, tuple[int, int]] = {}
    for node in ordered(graph.results):
        if node.op is ops.SLICE and node.size:
            (whole,), (axis, start, step) = node.inputs, node.attr
            parts = exact_quotient(whole.shape[axis], length := node.shape[axis])
            if step == 1 and parts and magnitude(parts) <= _MOST_PARTS and divides(length, start):
                for source in _nearby_sources(whole, (ops.RESHAPE, ops.REDUCE, ops.BROADCAST)):
                    if source.op is ops.REDUCE and source.inputs[0].shape == whole.shape:
                        cut_in.setdefault(source, (axis, node.shape[axis]))

    def split(node: Node, copy: Node) -> Node:
        axis, length = cut_in.get(node, (-1, 0))
        if length and axis in node.attr[1] and not is_unrolled(node):
            return _combine(
                copy, axis, [n * length for n in range(node.inputs[0].shape[axis] // length + 1)]
            )
        return copy

    return graph.rebuilt(split) if cut_in else graph


def keep_operands_whole(graph: Graph) -> Graph:
    """The slices of a short sum stop at a value that a matmul needs stored anyway.

    A sum over a small batch would otherwise compute a model's whole residual stream again.
    """
    nodes = ordered(graph.results)
    operands = {build.without_reshapes(x) for y in nodes if y.op is ops.MATMUL for x in y.inputs}
    behind = {x.inputs[0] for x in nodes if x.op is ops.REDUCE and _short_reduced_axes(x)}
    for node in reversed(nodes):
        if node in behind and node.op.elementwise and node not in operands:
            behind.update(node.inputs)
    whole = {x for x in behind & operands if x.op in (ops.ADD, ops.FMA, ops.FMA0)}
    return (
        graph.rebuilt(lambda node, copy: copied(copy) if node in whole else copy)
        if whole
        else graph
    )


@RULES.on(ops.SLICE)
def slice_of_concat(node: Node) -> Node | None:
    (joined,) = node.inputs
    axis, start, step = node.attr
    if joined.op is not ops.CONCAT or joined.attr != axis:
        return None
    kept = []
    for at, piece in build.placed_pieces(joined)[:: 1 if step > 0 else -1]:
        first, last = at, at + piece.shape[axis] - 1
        if step < 0:
            first, last = last, first
        low = max(0, -((start - first) // step))
        high = min(node.shape[axis] - 1, (last - start) // step)
        if low <= high:
            kept.append(
                build.slice_axis(piece, axis, start + low * step - at, high - low + 1, step)
            )
    return build.concat(kept, axis)


def take_apart(graph: Graph, rules: Rules) -> Graph:
    """Applies the rules, and lets slices rise through a sum if nothing else uses their elements.

    A part may be summed in another order than the whole. Were both kept, one value would round in
    two ways, and `top_k` would find that its threshold is not among its input.
    """
    while True:
        graph = rules.apply_to(graph)
        if not (rising := _sole_parts_of_sums(graph)):
            return graph
        graph = graph.rebuilt(lambda node, copy: (node in rising and _risen(copy)) or copy)


def _depends_on_order(node: Node) -> bool:
    return node.op is ops.REDUCE and node.is_inexact and node.attr[0] in (ops.ADD, ops.MUL)


def _sole_parts_of_sums(graph: Graph) -> set[Node]:
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in ordered(graph.results):
        for source in filter(_depends_on_order, node.inputs):
            users[source].append(node)
    found: set[Node] = set()
    for whole, parts in users.items():
        if whole not in graph.results and all(x.op is ops.SLICE and _risen(x) for x in parts):
            axis = parts[0].attr[0]
            places = [x.attr[1] + n for x in parts for n in range(x.shape[axis])]
            if all(x.attr[0] == axis for x in parts) and len(set(places)) == len(places):
                found.update(parts)
    return found


@RULES.on(ops.SLICE)
def slice_rises(node: Node) -> Node | None:
    return None if _depends_on_order(node.inputs[0]) else _risen(node)


def _risen(node: Node) -> Node | None:
    (x,) = node.inputs
    axis, start, step = node.attr
    if x.op is ops.BROADCAST and x.inputs[0].shape[axis] == 1:
        return build.broadcast(x.inputs[0], node.shape)
    if step != 1 or not _is_short(x.shape[axis]) or x.op not in _MOVABLE:
        return None
    if _is_window(x, axis, node.shape[axis]):
        return None
    if x.op is ops.SLICE and _is_short_or_outer(x, axis):
        return None
    for before in range(x.inputs[0].ndim):
        if _axis_after(x, before) == axis:
            return _on_part(x, before, start, node.shape[axis])
    return None


def _is_short_or_outer(inner: Node, axis: int) -> bool:
    """Of two slices that could both rise, the outer axis goes first, or they would swap forever."""
    return bool(_is_short(inner.inputs[0].shape[inner.attr[0]]) and inner.attr[0] < axis)


@RULES.on(*_MOVABLE)
def concat_sinks(node: Node) -> Node | None:
    joins = [source for source in node.inputs if _is_components(source)]
    if not joins:
        return None
    axis = joins[0].attr
    length = joins[0].shape[axis]
    starts = {at for join in joins if join.attr == axis for at, _ in build.placed_pieces(join)}
    cuts = [*sorted(starts), length]
    if _is_short(length) and len({end - start for start, end in pairwise(cuts)}) > 1:
        cuts = list(range(length + 1))  # Only parts of one size can share a loop.
    if node.op is ops.REDUCE and axis in node.attr[1]:
        return _combine(node, axis, cuts)
    after = _axis_after(node, axis)
    # Long pieces are better joined once and then viewed, as for a matmul and its transpose.
    if after is None or (not _is_short(length) and node.op in ops.VIEWS - {ops.SLICE}):
        return None
    return build.concat([_on_part(node, axis, a, b - a) for a, b in pairwise(cuts)], after)


@RULES.on(ops.PAD)
def short_pad(node: Node) -> Node | None:
    (x,) = node.inputs
    axis, before = node.attr
    if not _is_short(node.shape[axis]) or _is_window(node, axis, x.shape[axis]):
        return None
    after = node.shape[axis] - x.shape[axis] - before
    pieces = [build.zeros_along(x, axis, before), x, build.zeros_along(x, axis, after)]
    return build.concat(pieces, axis)


@RULES.on(ops.REDUCE)
def short_reduction(node: Node) -> Node | None:
    for axis in _short_reduced_axes(node):
        return _combine(node, axis, range(node.inputs[0].shape[axis] + 1))
    return None


@RULES.on(ops.BROADCAST)
def broadcast_over_components(node: Node) -> Node | None:
    """A value made from components and spread over them again is computed once, not per copy."""
    (x,) = node.inputs
    if magnitude(x.size) < _MIN_COMPONENT_SIZE:
        return None  # As a mask's position is: its other axis has that length only by chance.
    for axis, length in enumerate(node.shape):
        if _is_short(length) and x.shape[axis] < length and _comes_from_components(x, length):
            copy = build.broadcast(x, build.resized(node.shape, axis, 1))
            return build.concat([copy] * length, axis)
    return None


def _comes_from_components(x: Node, count: int) -> bool:
    sources = _nearby_sources(x, (ops.RESHAPE, ops.REDUCE))
    return any(s.op is ops.SLICE and s.inputs[0].shape[s.attr[0]] == count for s in sources)


def _nearby_sources(x: Node, through: Container[Op]) -> list[Node]:
    """The closest nodes behind `x`, as seen through elementwise ops and those in `through`."""
    found = [x]
    for node in found:
        if len(found) < _SEARCH_LIMIT and (node.op.elementwise or node.op in through):
            found += (s for s in node.inputs if s.op is not ops.CONST and s not in found)
    return found
