"""The backward sweep over a graph."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from operator import add

from opwright.autodiff.rules import NO_GRADIENT, RULES
from opwright.ir import build, ops
from opwright.ir.graph import ordered, set_origin
from opwright.ir.node import Node


def varying(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """`sources`, and those of the ordered `nodes` whose gradient can flow back to one."""
    found = set(sources)
    for node in nodes:
        if node.is_float and node.op not in NO_GRADIENT and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def vjp(
    outputs: Sequence[Node], cotangents: Sequence[Node], sources: Sequence[Node]
) -> list[Node | None]:
    """The cotangent of each source, or None for one that no output depends on."""
    nodes = ordered(outputs)
    active = varying(nodes, sources)
    first_equal = _equal_views(nodes, set(sources))
    terms: dict[Node, list[Node]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        terms[output].append(cotangent)
    totals: dict[Node, Node] = {}
    for node in reversed(nodes):
        if node not in terms or node not in active:
            continue
        total = totals[node] = _add_up(terms.pop(node))
        set_origin(total, node.origin)
        if node.op in NO_GRADIENT or active.isdisjoint(node.inputs):
            continue
        for source, term in zip(
            node.inputs, RULES[node.op](node, total, *node.inputs), strict=True
        ):
            if term is not None and source in active:
                set_origin(term, node.origin)
                terms[first_equal.get(source, source)].append(term)
    return [totals.get(source) for source in sources]


def _equal_views(nodes: Sequence[Node], sources: set[Node]) -> dict[Node, Node]:
    """Maps each view to the first equal one. A weight broadcast ten times is then summed once."""
    first: dict[Node, Node] = {}
    by_key: dict[Hashable, Node] = {}
    for node in nodes:
        if node.op in ops.VIEWS and node not in sources:
            key = node.key([first.get(x, x) for x in node.inputs])
            first[node] = by_key.setdefault(key, node)
    return first


def _add_up(terms: list[Node]) -> Node:
    """Sums cotangents. Those of disjoint slices are joined, which writes each element once."""
    summands = [term for term in terms if term.op is not ops.PAD]
    pads_by_axis: dict[int, list[Node]] = defaultdict(list)
    for term in terms:
        if term.op is ops.PAD:
            pads_by_axis[term.attr[0]].append(term)
    for axis, pads in pads_by_axis.items():
        joined = _join_disjoint(pads, axis)
        summands += pads if joined is None else [joined]
    return reduce(add, summands)


def _join_disjoint(pads: list[Node], axis: int) -> Node | None:
    by_place: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for padded in pads:
        by_place[padded.attr[1], padded.inputs[0].shape[axis]].append(padded.inputs[0])
    if len(by_place) == 1:
        return None
    pieces, end = [], 0
    for start, length in sorted(by_place):
        if start < end:
            return None
        pieces.append(build.zeros_along(pads[0], axis, start - end))
        pieces.append(reduce(add, by_place[start, length]))
        end = start + length
    pieces.append(build.zeros_along(pads[0], axis, pads[0].shape[axis] - end))
    return build.concat([piece for piece in pieces if piece.shape[axis]] or pads[:1], axis)
