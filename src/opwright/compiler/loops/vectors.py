"""The schedule for a core: how many lanes, and which stores bypass the caches."""

import math
from typing import NamedTuple

from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.variation import BY_LANE, STRIDED, Variation, classify
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel, Launch
from opwright.compiler.traits import Core
from opwright.ir import ops
from opwright.ir.node import Node

LINE_BYTES = 64
_FEWEST_LANES = 4
_VECTORS_PER_SUM = 64
_FEWEST_TILES = 4
"""In a row. In a shorter one, a wider tail would waste more than interleaving gains."""
_LONG_CHAIN = 10
_VERY_LONG_CHAIN = 48
"""In instructions: one transcendental function of another. Two vectors leave gaps in that."""
_SLOW = frozenset({ops.ADD, ops.SUB, ops.MUL, ops.FMA, ops.DIV, ops.SQRT})
_MOST_INTERLEAVED_NODES = 400
"""A larger body has enough to do meanwhile, and no registers to spare."""
_MOST_PARTIAL_LINES = 4
"""A core gathers only a few lines at once. One that it has to send half full is very slow."""


class RowClass(NamedTuple):
    """All that a schedule asks of the length of a row. So few classes need few kernels."""

    most_lanes: int
    """Half-empty vectors would take longer to reduce and to divide than narrower ones."""
    most_vectors: int
    """That may run side by side."""
    most_columns: float
    """A power of two, unless a sum along it has to go in blocks for any number of lanes."""


def row_class(launch: Launch, core: Core) -> RowClass:
    lengths, lanes = launch.column_lengths(launch.kernel), core.vector_bytes // 4
    if not launch.kernel.row_lengths and len(lengths) == 1:
        return RowClass(lanes, 4, math.inf)  # All the elements of an array, however many.
    most = max(1 << (math.prod(lengths) - 1).bit_length(), _FEWEST_LANES * _VECTORS_PER_SUM)
    is_bounded = launch.kernel.row_lengths and most <= 2 * lanes * _VECTORS_PER_SUM
    return RowClass(
        min(lanes, max(_FEWEST_LANES, 1 << (lengths[-1] - 1).bit_length())),
        max(n for n in (1, 2, 4) if n == 1 or lengths[-1] >= n * _FEWEST_TILES * lanes),
        most if is_bounded else math.inf,
    )


def vector_schedule(
    launch: Launch, kernel: Kernel, variation: Variation, core: Core, streamed: frozenset[int]
) -> Schedule:
    row = row_class(launch, core)
    lanes = _lanes(launch, kernel, variation, core.vector_bytes, row, streamed)
    return Schedule(
        rows=0,
        columns=lanes,
        hoists_rows=True,
        peels_tail=True,
        sum_block=_VECTORS_PER_SUM * (row.most_columns > _VECTORS_PER_SUM * lanes),
        widens_sums=True,
        # The scratch memory of a prologue or an epilogue is the matmul's.
        uses_scratch=all(node.op not in (k.PRODUCT, k.OPERAND) for node in kernel.nodes),
        prefetches=True,
        streamed=streamed,
    )


def _lanes(
    launch: Launch,
    kernel: Kernel,
    variation: Variation,
    vector_bytes: int,
    row: RowClass,
    streamed: frozenset[int],
) -> int:
    if any(x.op in k.UPDATES and x.inputs[1].is_const(0) for x in kernel.effects):
        return 1  # Two lanes might update one element.
    sizes = {x.dtype.itemsize for x in kernel.nodes if x.is_float and variation.flags[x] & BY_LANE}
    lanes = vector_bytes // (8 if sizes == {8} else 4)
    # Counted before the guards, so that both forms of a kernel add in one order.
    is_small = len(launch.kernel.nodes) <= _MOST_INTERLEAVED_NODES
    # Two vectors of those fill a line.
    streams_halves = any(launch.pointers[n].buffer.dtype.itemsize == 2 for n in streamed)
    if (
        row.most_vectors > 1
        and is_small
        and (_waits_for_results(kernel, variation) or streams_halves)
        and _has_plain_accesses(kernel)
    ):
        return lanes * (
            row.most_vectors if _longest_chain(launch.kernel) >= _VERY_LONG_CHAIN else 2
        )
    return min(lanes, row.most_lanes)


def _waits_for_results(kernel: Kernel, variation: Variation) -> bool:
    """As in a polynomial or a row's sum. Two vectors side by side then fill each other's gaps."""
    chains: dict[Node, int] = {}
    for node in kernel.nodes:
        is_slow = node.is_float and node.op in _SLOW and variation.flags[node] & BY_LANE
        chains[node] = max((chains[x] for x in node.inputs), default=0) + bool(is_slow)
    return any(x.op is k.REDUCE_ROW for x in chains) or max(chains.values()) >= _LONG_CHAIN


def _longest_chain(kernel: Kernel) -> int:
    """Of a kernel before its guards and expansions, so that all its forms add in one order."""
    flags, chains = classify(kernel).flags, dict[Node, int]()
    for node in kernel.nodes:
        before = max((chains[x] for x in node.inputs), default=0)
        chains[node] = before + node.op.cost * node.is_float if flags[node] & BY_LANE else 0
    return max(chains.values())


def _has_plain_accesses(kernel: Kernel) -> bool:
    """Transposes, gathers and running sums cost more for each lane as the lanes grow."""
    strides = (x.inputs[1] for x in kernel.nodes if x.op in STRIDED)
    is_dense = all(x.is_const(0) or x.is_const(1) for x in strides)
    return is_dense and all(x.op not in (ops.CUMSUM, k.OPERAND) for x in kernel.nodes)


def streamed_slots(launch: Launch, core: Core) -> frozenset[int]:
    """Their vectors are aligned if their buffers are.

    An ordinary store first reads the line that it overwrites. If a kernel moves more than the
    caches hold, its result will be gone from them before anything uses it, and that read is wasted.
    """
    kernel = launch.kernel
    if launch.bytes < core.streams_from or kernel.overwrites or launch.product:
        return frozenset()
    stores = [node for node in kernel.effects if node.op is k.STORE and node.inputs[1].is_const(1)]
    fills_lines = all(x.dtype.itemsize * core.vector_bytes >= 4 * LINE_BYTES for x in stores)
    if not fills_lines and len(stores) > _MOST_PARTIAL_LINES:
        return frozenset()
    stores = [x for x in stores if x.dtype.itemsize >= (2 if core.vector_bytes > 16 else 4)]
    return frozenset(x.attr for x in stores if _starts_lines(x, launch))


def _starts_lines(store: Node, launch: Launch) -> bool:
    """Whether every row starts on a cache line."""
    strides = [launch.pointers[store.attr].offset]
    for term in _terms(store.inputs[0]):
        scaled = term.op is ops.MUL and term.inputs[1].op is k.PARAM
        strides.append(int(launch.params[term.inputs[1].attr][0].real) if scaled else 1)
    return math.gcd(*strides) * store.dtype.itemsize % LINE_BYTES == 0


def _terms(total: Node) -> list[Node]:
    if total.op is ops.ADD:
        return [term for part in total.inputs for term in _terms(part)]
    return [] if total.is_const(0) else [total]
