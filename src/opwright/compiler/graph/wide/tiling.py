"""The pass: finds the chains, chooses their tiles, and puts loops in the place of their exits."""

from opwright.compiler.graph import simplify
from opwright.compiler.graph.wide import online
from opwright.compiler.graph.wide.chains import Region, find_regions, may_be_wide
from opwright.compiler.graph.wide.cost import best_tiling, independent
from opwright.compiler.graph.wide.nest import swept
from opwright.compiler.traits import Costs
from opwright.ir import build, ops
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, where
from opwright.ir.rewrite import Rules, rewrite

_RULES = Rules(simplify.RULES)


@_RULES.on(ops.SCATTER_ADD)
def one_in_each_row(node: Node) -> Node | None:
    """As in the gradient of a label's logit. A comparison fuses, and lets the row be cut."""
    base, index, updates = node.inputs
    if node.attr != node.ndim - 1 or index.shape[-1] != 1 or not base.is_const(0):
        return None
    at, chosen, values = (
        build.broadcast(x, node.shape) for x in (build.iota(node.shape[-1]), index, updates)
    )
    return where(at.equals(chosen), values, 0)


def tile_wide_values(graph: Graph, costs: Costs, notes: list[str]) -> Graph:
    """`notes` gets what `explain` has to say of it."""
    if not may_be_wide(ordered(graph.results), costs):
        return graph
    graph = _RULES.apply_to(graph)
    regions = _regions(graph, costs)
    chains = [x for region in regions if not region.obstacle for x in region.chains]
    if shifted := online.with_finite_shifts(chains):
        graph = graph.with_results(rewrite(graph.results, simplify.RULES, shifted))
        regions = _regions(graph, costs)

    exchanged: dict[Node, Node] = {}
    for region in regions:
        anchor = region.anchor
        name = f"The value of shape {anchor.shape}" + f" from {anchor.origin}" * bool(anchor.origin)
        tilings = [] if region.obstacle else [best_tiling(x, costs) for x in region.chains]
        if not tilings or not all(x.digits for x in tilings):
            if anchor.size > costs.budget and anchor.op in (ops.MATMUL, ops.REDUCE):
                why = region.obstacle or "each of its axes is needed whole"
                notes.append(f"{name} is stored, because {why}.")
            continue
        for tiling in tilings:
            for sweep in tiling.sweeps:
                exchanged |= swept(tiling, sweep, independent(tiling, sweep, costs))
        if any(x.skips for x in tilings):
            notes.append(f"{name} has a mask, and the tiles that it hides are skipped.")
    return graph.with_results(rewrite(graph.results, Rules(), exchanged)) if exchanged else graph


def _regions(graph: Graph, costs: Costs) -> list[Region]:
    return find_regions(ordered(graph.results), graph.results, costs)
