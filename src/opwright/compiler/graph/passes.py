"""The passes over a graph, in order."""

from collections.abc import Callable, Sequence
from functools import partial

from opwright.compiler.dump import dumped, run_passes
from opwright.compiler.graph import (
    complex_parts,
    components,
    half_precision,
    half_products,
    lookups,
    records,
    reductions,
    simplify,
    thin_products,
)
from opwright.compiler.graph.choices import choose
from opwright.compiler.graph.convolutions.lowering import lower_convolutions
from opwright.compiler.graph.endings import absorb_endings
from opwright.compiler.graph.layouts import (
    copy_transposed_sequences,
    copy_transposed_tables,
    sum_channels_in_memory_order,
)
from opwright.compiler.graph.operands import compute_while_packing
from opwright.compiler.graph.pruning import prune_loops
from opwright.compiler.graph.records import Record
from opwright.compiler.graph.recurrences.chunks import chunk_recurrences
from opwright.compiler.graph.recurrences.products import hoist_products
from opwright.compiler.graph.recurrences.sums import spread_running_sums
from opwright.compiler.graph.recurrences.tiling import tile_recurrences
from opwright.compiler.graph.wide.factors import around_stored_weights
from opwright.compiler.graph.wide.tiling import tile_wide_values
from opwright.compiler.traits import Costs, Traits
from opwright.ir.graph import Graph
from opwright.ir.rewrite import Rules
from opwright.ir.strides import Strides

Passes = dict[str, Callable[[Graph], Graph]]


def program_passes(costs: Costs) -> Passes:
    """These change what goes in and out of a loop, and so deal with its body too."""
    return {
        "choose formulas": partial(choose, on_grid=not costs.is_native),
        "prune loops": prune_loops,
        "split complex values": complex_parts.as_real,
        "widen half floats": partial(half_precision.widen, costs=costs),
    }


def tiling_passes(traits: Traits, notes: list[str]) -> Passes:
    """These run for the program, and again for the body of each loop that the user wrote."""
    return {
        "tile wide values": partial(tile_wide_values, costs=traits.costs, notes=notes),
        "move factors off operands": around_stored_weights,
        "hoist products": partial(hoist_products, costs=traits.costs),
        "spread running sums": partial(spread_running_sums, costs=traits.costs),
        "chunk linear recurrences": partial(chunk_recurrences, costs=traits.costs),
        "tile recurrences": partial(tile_recurrences, costs=traits.costs),
        "absorb endings": absorb_endings,
    }


def graph_passes(strides: Sequence[Strides], traits: Traits) -> Passes:
    """These run for the program, and again for the body of each loop."""
    first = Rules(simplify.RULES, lookups.RULES, components.RULES, traits.first_rules)
    halves = half_products.rules(traits.costs)
    last = Rules(simplify.RULES, reductions.rules(traits), halves, traits.last_rules)
    return {
        "thin products as sums": partial(
            thin_products.as_sums, strides=strides, costs=traits.costs
        ),
        "round operands": half_products.round_operands,
        "split reductions": components.split_reductions,
        "keep operands whole": components.keep_operands_whole,
        "take short axes apart": partial(components.take_apart, rules=first),
        "sum channels in memory order": partial(sum_channels_in_memory_order, strides=strides),
        "copy transposed tables": partial(copy_transposed_tables, strides=strides),
        "copy transposed sequences": partial(
            copy_transposed_sequences, strides=strides, costs=traits.costs
        ),
        "lower convolutions": partial(lower_convolutions, strides=strides, traits=traits),
        "reduce rows and columns": last.apply_to,
        "compute operands while packing": partial(compute_while_packing, costs=traits.costs),
    }


def prepared(
    graph: Graph,
    strides: Sequence[Strides],
    costs: Costs = Costs(),  # noqa: B008
) -> tuple[Graph, list[Strides], list[Record]]:
    """The same program over the same memory, with only real arithmetic in 32 or 64 bits."""
    strides = list(map(complex_parts.real_strides, graph.inputs, strides))
    graph, recorded = records.as_outputs(dumped("trace", graph))
    return run_passes(program_passes(costs).items(), graph), strides, recorded
