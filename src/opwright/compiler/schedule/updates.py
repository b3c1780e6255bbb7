"""Where new state is written: over the old, or to a buffer that is copied at the end."""

from collections import defaultdict
from collections.abc import Sequence

from opwright.compiler.schedule.fusion import Group
from opwright.compiler.schedule.lowering import Lowered, copy
from opwright.compiler.schedule.statements import READ, Buffer, Kind, Statement, View
from opwright.ir import ops
from opwright.ir.graph import Graph
from opwright.ir.loops import all_nodes
from opwright.ir.node import Node
from opwright.ir.strides import Layout, Strides, is_contiguous


def _can_fail(node: Node) -> bool:
    """A routine may run in Python, where an interrupt or a lack of memory can end it."""
    nodes = all_nodes(node.attr.body) if node.op is ops.LOOP else [node]
    return any(x.op in (ops.CHECK_INDEX, ops.ARGSORT, ops.FFT) for x in nodes)


def route_updates(
    graph: Graph, strides: Sequence[Strides], lowered: Lowered, groups: list[Group], is_body: bool
) -> tuple[dict[Buffer, int], list[Statement]]:
    """New state goes straight over the old where that is safe, and is otherwise copied last.

    Either way it is written after all that can fail, so a failed run changes nothing. Nor does a
    loop work in it, as Ctrl-C must be able to stop one. What a loop carries need not wait, since
    nobody sees it after a failure.
    """
    writers: dict[Buffer, set[int]] = defaultdict(set)
    last_read: dict[Buffer, int] = {}
    last_check = -1
    for n, group in enumerate(groups):
        for statement in group.statements.values():
            for target in statement.targets:
                writers[target].add(n)
            last_read.update((buffer, n) for buffer, _ in statement.reads)
            if not is_body and any(map(_can_fail, statement.covered)):
                last_check = n

    in_place, copies = {}, []
    for position, new in zip(graph.updates, lowered.results[len(graph.outputs) :], strict=True):
        old, shape = lowered.inputs[position], graph.inputs[position].shape
        if not new.size:
            continue
        n = min(writers[new])
        unread = last_read.get(old, -1) < n
        unread |= last_read.get(old) == n and _reads_only_what_it_replaces(groups[n], old, new)
        may_fail = n <= last_check or (not is_body and any(groups[x].call for x in writers[new]))
        if unread and not may_fail and is_contiguous(shape, strides[position]):
            in_place[new] = position
        else:
            copies.append(copy(new, View(old, Layout(0, strides[position])), shape))
    return in_place, copies


def _reads_only_what_it_replaces(group: Group, old: Buffer, new: Buffer) -> bool:
    statements = group.statements.values()
    written = [x for x in statements if new in x.targets]
    # A second sweep, which follows a sum of the row, might load what the first has replaced.
    late, sweeps_again = set[Buffer](), False
    for x in group.in_order():
        waits = any(buffer in late for buffer, _ in x.reads)
        sweeps_again |= waits and x.size == group.size
        late.update([x.target] * (waits or x.kind in (Kind.ROW_REDUCTION, Kind.CUMSUM)))
    if (
        sweeps_again
        or written[0].size < group.size
        or len(written) > 1
        or written[0].kind is not Kind.MAP
    ):
        return False
    read = {index for x in statements for buffer, index in x.reads if buffer is old}
    return written[0].size == new.size and read == {written[0].index}


def copies_onto_itself(group: Group, arguments: dict[Buffer, int]) -> bool:
    """As the copy that a scatter starts from does, once the scatter works in place."""
    statement, *others = group.statements.values()
    if others or statement.kind is not Kind.MAP or statement.value.op is not READ:
        return False
    source, index = statement.reads[0]
    return index == statement.index and arguments.get(source, -1) == arguments.get(statement.target)
