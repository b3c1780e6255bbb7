"""The pass: finds the chains, chooses their tiles, and puts loops in the place of their exits."""

from contextlib import suppress

from opwright.compiler.graph import simplify
from opwright.compiler.graph.wide import online
from opwright.compiler.graph.wide.chains import Chain, Region, find_regions, may_be_wide
from opwright.compiler.graph.wide.cost import (
    Tiling,
    best_tiling,
    independent,
    kernel_tiling,
    with_fitting_steps,
)
from opwright.compiler.graph.wide.factors import with_stored_operands
from opwright.compiler.graph.wide.nest import swept
from opwright.compiler.graph.wide.positions import narrow_positions
from opwright.compiler.graph.wide.registers import UnfitError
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
    graph = narrow_positions(_RULES.apply_to(graph))
    regions = _regions(graph, costs)
    if costs.kernel_side and (wide := {y for x in regions if not x.obstacle for y in x.wide}):
        graph = _RULES.apply_to(with_stored_operands(graph, wide))
        regions = _regions(graph, costs)
    chains = [x for region in regions if not region.obstacle for x in region.chains]
    if shifted := online.with_finite_shifts(chains):
        graph = graph.with_results(rewrite(graph.results, simplify.RULES, shifted))
        regions = _regions(graph, costs)

    exchanged: dict[Node, Node] = {}
    for region in regions:
        anchor = region.anchor
        name = f"The value of shape {anchor.shape}" + f" from {anchor.origin}" * bool(anchor.origin)
        tiled = [] if region.obstacle else [_tiled(x, costs) for x in region.chains]
        if tiled and all(values for _, values in tiled):
            exchanged |= {x: y for _, values in tiled for x, y in values.items()}
            if any(tiling.skips for tiling, _ in tiled):
                notes.append(f"{name} has a mask, and the tiles that it hides are skipped.")
        elif anchor.size > costs.budget and anchor.op in (ops.MATMUL, ops.REDUCE):
            why = region.obstacle or "each of its axes is needed whole"
            notes.append(f"{name} is stored, because {why}.")
    return graph.with_results(rewrite(graph.results, Rules(), exchanged)) if exchanged else graph


def _tiled(chain: Chain, costs: Costs) -> tuple[Tiling, dict[Node, Node]]:
    """With the new value of each exit, unless the chain is best left as it is."""
    found: dict[Node, Node] = {}
    if tiling := kernel_tiling(chain, costs):
        with suppress(UnfitError):
            for part in (x for sweep in tiling.sweeps for x in sweep.by_programs()):
                grid = [n for n, is_summed in enumerate(part.exits[0].summed) if not is_summed]
                found |= swept(
                    with_fitting_steps(tiling, part, grid, costs), part, grid, in_kernels=True
                )
            return tiling, found
    tiling, found = best_tiling(chain, costs), {}
    for sweep in tiling.sweeps if tiling.digits else ():
        found |= swept(tiling, sweep, independent(tiling, sweep, costs))
    return tiling, found


def _regions(graph: Graph, costs: Costs) -> list[Region]:
    return find_regions(ordered(graph.results), graph.results, costs)
