"""Finds the wide values, and the chains of work on them that can share their loops.

A value is *wide* if it would be stored, and outgrows what it is made from. It starts at a product,
and stays wide until an *exit* shrinks it: a reduction, a matmul, a gather or a scatter. A *region*
is a connected set of wide values. The exits of a region that need no other work between them form
a *chain*. A backward pass is usually a second chain, which computes the wide values again.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from opwright.compiler.graph import simplify
from opwright.compiler.graph.partition import Partition
from opwright.compiler.graph.wide import masks
from opwright.compiler.traits import Costs
from opwright.ir import ops
from opwright.ir.assumptions import assume_near
from opwright.ir.graph import ordered
from opwright.ir.node import Node, Shape
from opwright.ir.rewrite import rewrite
from opwright.ir.sizes import estimate, is_symbolic

_OPAQUE = ops.GIVEN | {ops.LOOP, ops.CUSTOM, ops.RESULT, ops.RECORD} | ops.PRODUCTS - {ops.MATMUL}
_STORED = frozenset({ops.REDUCE, ops.CUMSUM, ops.ARGSORT, *ops.SCATTERS})
_GROWTH = 2
_HIDDEN_LAYER = 4
"""A value of up to this many times its neighbours is kept for the backward pass at any size."""
_TRIPS_IF_KEPT = 10
"""How often each element of a stored one passes through memory, but for its reductions."""
_FLOPS_PER_INSTRUCTION = 2


@dataclass(eq=False)
class Region:
    wide: list[Node]
    anchor: Node
    """The largest of those that would be stored."""
    chains: list["Chain"] = field(default_factory=list)
    obstacle: str = ""
    """Why it is stored."""


@dataclass(eq=False)
class Chain:
    anchor: Node
    wide: set[Node]
    free: set[Node]
    """Masks and the like: large, but made of small values by ops that store nothing."""
    exits: list[Node] = field(default_factory=list)
    between: list[Node] = field(default_factory=list)
    """Narrow values made from its exits, such as a row's mean, that it may use in turn."""

    @cached_property
    def is_masked(self) -> bool:
        return masks.is_masked(self.exits, self.wide, self.free, self.anchor)


def work(op: ops.Op, size: int, first: Shape) -> float:
    """Of a result of this size, whose first operand has that shape."""
    if op is ops.MATMUL:
        return 2 * size * first[-1]
    return _FLOPS_PER_INSTRUCTION * op.cost * (math.prod(first) if op is ops.REDUCE else size)


def may_be_wide(nodes: Sequence[Node], costs: Costs) -> bool:
    candidates = (y for x in nodes if x.op in (ops.MATMUL, ops.REDUCE) for y in (x, *x.inputs))
    large = [x for x in candidates if _is_large(x, costs)]
    if any(is_symbolic(x.size) for x in large):
        assume_near()
    return bool(large)


def _is_large(node: Node, costs: Costs) -> bool:
    """Tiles suit only some sizes, so a symbolic value waits until it has to have them."""
    return node.size > (costs.budget if is_symbolic(node.size) else costs.tile)


def find_regions(nodes: Sequence[Node], results: Sequence[Node], costs: Costs) -> list[Region]:
    kept = {*results, *(x for node in nodes if node.op in _OPAQUE for x in node.inputs)}
    anchors, wide, free = _classified(nodes, kept)
    regions = [
        Region(members, anchor)
        for members in _connected(wide, anchors)
        if _is_large(anchor := max(filter(anchors.__contains__, members), key=_rank), costs)
    ]
    owners = {x: region for region in regions for x in region.wide}
    for node in nodes:
        for region in {owners[x] for x in (node, *node.inputs) if x in owners}:
            if _size(node) >= _size(region.anchor) and node in kept:
                region.obstacle = (
                    "it is a result, or goes to a loop, a convolution or a grouped matmul"
                )
            elif _size(node) >= _size(region.anchor) and owners.get(node) is not region:
                region.obstacle = region.obstacle or "it is used at its full size"
    _find_chains(nodes, [x for x in regions if not x.obstacle], free)
    for region in regions:
        region.obstacle = region.obstacle or _obstacle(region, costs)
    return regions


def _rank(anchor: Node) -> tuple[int, bool]:
    return _size(anchor), anchor.op is ops.MATMUL


def _size(node: Node) -> int:
    return int(estimate(node.size))


def _classified(
    nodes: Sequence[Node], kept: set[Node]
) -> tuple[set[Node], dict[Node, None], set[Node]]:
    """The wide values that would be stored, all wide values, and the free ones."""
    operands = {x for node in nodes if node.op is ops.MATMUL for x in node.inputs}
    basis: dict[Node, int] = {}  # The size of the largest narrow value that each is made from.
    anchors: set[Node] = set()
    wide: dict[Node, None] = {}
    free: set[Node] = set()
    for node in reversed(nodes):
        if node in operands and node.op in ops.VIEWS:
            operands.update(node.inputs)
    for node in nodes:
        sources = [x for x in node.inputs if x in wide and x not in kept]
        if node.op is ops.MATMUL:
            basis[node] = sum(map(_size, node.inputs)) // _GROWTH
        else:
            basis[node] = max((basis[x] for x in sources or node.inputs), default=0)
        if node.op in _OPAQUE or _size(node) <= _GROWTH * basis[node]:
            basis[node] = _size(node)
            continue
        is_operand = node in operands and node.op not in ops.VIEWS and node.op is not ops.CONST
        if node.op is ops.MATMUL or (not sources and (node.op in _STORED or is_operand)):
            anchors.add(node)
        if node in kept and node not in anchors and node.op is not ops.CHECK_INDEX:
            basis[node] = _size(node)
        elif sources or node in anchors:
            wide[node] = None
            basis[node] = _size(node) if node in kept else basis[node]
        else:
            free.add(node)
    return anchors, wide, free


def _connected(wide: dict[Node, None], anchors: set[Node]) -> list[list[Node]]:
    regions = Partition[Node]()
    for node in wide:
        for source in node.inputs if node not in anchors else ():
            if source in wide:
                regions.join(node, source)
    groups = defaultdict(list)
    for node in wide:
        groups[regions.leader(node)].append(node)
    return list(groups.values())


def _find_chains(nodes: Sequence[Node], regions: Sequence[Region], free: set[Node]) -> None:
    """Counts the chains that must run before each value, over all regions, so none form a cycle."""
    wide = {x: region for region in regions for x in region.wide}
    owners = dict(wide)
    inside: dict[Node, int] = {}  # Within a loop of its owner.
    outside: dict[Node, int] = {}
    chains: dict[tuple[Region, int], Chain] = {}
    for node in nodes:
        left = {wide[x] for x in node.inputs if x in wide} - {wide.get(node)}
        if len(left) > 1 or (left and node in wide):
            for region in left:
                region.obstacle = "it meets another wide value"
        outside[node] = max((outside[x] for x in node.inputs), default=0)
        owner = wide.get(node) or next(iter(left), None)
        if not owner and node.op is not ops.MATMUL and node.op not in _OPAQUE:
            latest = (owners.get(x) for x in node.inputs if outside[x] == outside[node])
            owner = next(filter(None, latest), None)
        if not owner:
            continue
        level = max(inside[x] if owners.get(x) is owner else outside[x] for x in node.inputs)
        if node in wide:
            inside[node] = level
        elif left or level < outside[node]:
            owners[node], inside[node], outside[node] = owner, level, level + 1
            if (owner, level) not in chains:
                chains[owner, level] = Chain(owner.anchor, set(owner.wide), free)
            chain = chains[owner, level]
            (chain.exits if left else chain.between).append(node)
    for (region, _), chain in sorted(chains.items(), key=lambda item: item[0][1]):
        region.chains.append(chain)


def _obstacle(region: Region, costs: Costs) -> str:
    grown = _GROWTH * max(map(_size, region.anchor.inputs))
    if sum(map(_size, region.chains[0].exits)) >= _size(region.anchor):
        return "what is made from it is as large"
    if region.anchor.op is ops.MATMUL and _size(region.anchor) <= min(costs.budget, grown):
        return "it is little larger than its operands"
    if len(region.chains) > 1 and not _is_worth_recomputing(region, costs):
        return "computing it again would take longer"
    return ""


def _is_worth_recomputing(region: Region, costs: Costs) -> bool:
    anchor, first = region.anchor, region.chains[0]
    neighbours = list(first.exits)
    neighbours += [min(anchor.inputs, key=_size)] if anchor.op is ops.MATMUL else []
    is_too_large = _size(anchor) > max(costs.budget, _HIDDEN_LAYER * max(map(_size, neighbours)))
    if first.is_masked or is_too_large:
        return True
    again = work(anchor.op, _size(anchor), tuple(map(estimate, anchor.inputs[0].shape)))
    reductions = sum(x.op is ops.REDUCE for x in first.exits)
    return again < (_TRIPS_IF_KEPT + 2 * reductions) * costs.move * _size(anchor)


def recomputed(outputs: Sequence[Node], candidates: Collection[Node]) -> set[Node]:
    """Those that a backward pass should compute again in tiles, on any target."""
    costs, listed = Costs(), list(candidates)
    if not may_be_wide(listed, costs):
        return set()
    plain = rewrite([*listed, *outputs], simplify.RULES)
    results = plain[len(listed) :]
    regions = find_regions(ordered(results), results, costs)
    chosen = (x for x in regions if not x.obstacle and _is_worth_recomputing(x, costs))
    wide = {node for region in chosen for node in region.wide}
    return {x for x, y in zip(listed, plain, strict=False) if y in wide}
