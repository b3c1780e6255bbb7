"""Along which axes of its kernel each value changes, and how many reductions it waits for."""

from typing import NamedTuple

from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import ops
from opwright.ir.node import Node

BY_ROW, BY_SEGMENT, BY_LANE = 1, 2, 4
BY_COLUMN = BY_SEGMENT | BY_LANE
STRIDED = frozenset({k.LOAD, k.STORE, *k.UPDATES, k.REDUCE_COLUMN})
_LEAVES = {k.ROW: BY_ROW, k.COLUMN: BY_SEGMENT, k.LANE: BY_LANE, k.PRODUCT: BY_ROW | BY_LANE}
_FOR_EACH_ELEMENT = frozenset({*k.UPDATES, k.REDUCE_COLUMN, k.OPERAND, ops.CUMSUM})


class Variation(NamedTuple):
    flags: dict[Node, int]
    rounds: dict[Node, int]
    """The number of sweeps over the row that come before each node."""


def classify(kernel: Kernel) -> Variation:
    varies: dict[Node, int] = {}
    rounds: dict[Node, int] = {}
    for node in kernel.nodes:
        flags, latest = _LEAVES.get(node.op, 0), 0
        for source in node.inputs:
            flags |= varies[source]
            latest = max(latest, rounds[source])
        if node.op in STRIDED and not node.inputs[1].is_const(0):
            flags |= BY_LANE
        if node.op in _FOR_EACH_ELEMENT:
            flags |= BY_ROW | BY_LANE
        if node.op is k.REDUCE_ROW:
            flags, latest = BY_ROW, latest + 1
        varies[node], rounds[node] = flags, latest
    return Variation(varies, rounds)
