"""Follows the axes of a wide value through the graph, whatever reshapes and permutes lie between.

A reshape may merge axes or split them, so what is followed is a *digit*: an axis, or one factor of
it. Each node has a digit at some `Place`, or does not vary with it.
"""

from collections import defaultdict
from typing import NamedTuple

from opwright.compiler.graph.wide.chains import Chain
from opwright.ir import ops
from opwright.ir.node import Node
from opwright.ir.sizes import divides, exact_quotient, magnitude
from opwright.ir.strides import contiguous


class Place(NamedTuple):
    axis: int
    """One past the node's own is an axis that it sums over."""
    inner: int
    """The steps along that axis for each step of the digit."""


class Digit(NamedTuple):
    extent: int
    places: dict[Node, Place]
    """In the anchor, and in each exit."""


class SplitError(Exception):
    """A reshape cuts through the digit, and leaves this much of it in its last axis."""

    def __init__(self, inner: int) -> None:
        self.inner = inner


def labels_of(node: Node) -> list[list[int | None]]:
    """As in an einsum: the axis of `node` that each axis of each input becomes, if it is kept."""
    same: list[int | None] = list(range(node.ndim))

    def but(axis: int, label: int | None = None) -> list[int | None]:
        return [*same[:axis], label, *same[axis + 1 :]]

    match node.op:
        case ops.PERMUTE:
            return [[node.attr.index(axis) for axis in same]]
        case ops.BROADCAST:
            return [[axis if n > 1 else None for axis, n in enumerate(node.inputs[0].shape)]]
        case ops.REDUCE:
            return [[axis + node.ndim * (axis in node.attr[1]) for axis in range(node.ndim)]]
        case ops.MATMUL:
            return [but(node.ndim - 1, node.ndim), but(node.ndim - 2, node.ndim)]
        case ops.GATHER:
            return [but(node.attr), same]
        case ops.SCATTER_ADD:
            return [but(node.attr), *[but(node.attr, node.ndim)] * 2]
        case ops.SLICE | ops.PAD | ops.FFT:
            return [but(node.attr[0])]
        case ops.CONCAT | ops.ARGSORT | ops.SCATTER_MAX:
            return [but(node.attr)] * len(node.inputs)
        case ops.WINDOW:
            return [[None if axis in node.attr[:2] else axis for axis in same]]
        case ops.CUMSUM:
            return [but(node.ndim - 1)]
    return [same] * len(node.inputs) if node.op.elementwise else []


def _reshaped(old: Node, new: Node, place: Place, extent: int) -> Place | None:
    step = contiguous(old.shape)[place.axis] * place.inner
    for axis, (length, stride) in enumerate(zip(new.shape, contiguous(new.shape), strict=True)):
        if magnitude(stride) <= magnitude(step) < magnitude(stride * length):
            room, inner = exact_quotient(stride * length, step), exact_quotient(step, stride)
            if room is None or inner is None:
                return None
            if not divides(extent, room) and divides(room, extent):
                raise SplitError(room)
            return Place(axis, inner) if divides(extent, room) else None
    return None


def before(node: Node, place: Place, extent: int) -> list[Place | None] | None:
    """The digit's place in each input. None if a block of `node` needs more than a block."""
    if node.op is ops.RESHAPE:
        found = _reshaped(node, node.inputs[0], place, extent)
        return [found] if found else None
    if node.op in (ops.CONST, ops.IOTA):
        return []
    places = [
        Place(labels.index(place.axis), place.inner) if place.axis in labels else None
        for labels in labels_of(node)
    ]
    return places if any(places) or node.op is ops.BROADCAST else None


def _after(node: Node, n: int, place: Place, extent: int) -> Place | None:
    if node.op is ops.RESHAPE:
        return _reshaped(node.inputs[0], node, place, extent)
    label = labels_of(node)[n][place.axis]
    return None if label is None else Place(label, place.inner)


def digits_of(chain: Chain) -> list[list[Digit]]:
    """For each axis of the anchor, innermost first. One that cannot be cut has no places."""
    users: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    pending = list(chain.exits)
    for node in pending:
        for n, source in enumerate(node.inputs):
            if source in chain.wide:
                pending += [] if source in users else [source]
                users[source].append((node, n))

    def split(place: Place, extent: int) -> list[Digit]:
        try:
            return [Digit(extent, _followed(chain, users, place, extent))]
        except SplitError as error:
            outer = Place(place.axis, place.inner * error.inner)
            return split(place, error.inner) + split(outer, extent // error.inner)

    lengths = enumerate(chain.anchor.shape)
    return [split(Place(axis, 1), length) if length > 1 else [] for axis, length in lengths]


def _followed(
    chain: Chain, users: dict[Node, list[tuple[Node, int]]], start: Place, extent: int
) -> dict[Node, Place]:
    places, exits, pending = {chain.anchor: start}, set(chain.exits), [chain.anchor]
    for node in pending:
        is_wide = node in chain.wide
        sources = before(node, places[node], extent)
        if is_wide and (sources is None or places[node].axis >= node.ndim):
            return {}
        found = list(zip(node.inputs, sources or (), strict=False))
        for user, n in users[node] if is_wide else ():
            if user not in places:
                found.append((user, _after(user, n, places[node], extent)))
                if not found[-1][1]:
                    return {}
        for other, place in found:
            is_reached = other in chain.wide or other in chain.free or node in other.inputs
            if place and is_reached and other not in places:
                places[other] = place
                pending.append(other)
    return places if exits <= places.keys() else {}
