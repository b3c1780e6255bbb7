"""The compiler's passes, in order."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opwright.compiler import components, reductions, simplify
from opwright.compiler.fusion import Group, fuse, obstacle
from opwright.compiler.kernel import Launch
from opwright.compiler.lowering import Lowered, copy, lower
from opwright.compiler.memory import place_temporaries
from opwright.compiler.schedule import schedule
from opwright.compiler.statements import Buffer, Kind, View
from opwright.ir import ops
from opwright.ir.build import Bounds
from opwright.ir.graph import Graph
from opwright.ir.rewrite import Rules
from opwright.ir.strides import Layout, Strides, is_contiguous

GRAPH_PASSES: tuple[Callable[[Graph], Graph], ...] = (
    components.split_reductions,
    Rules(simplify.RULES, components.RULES).apply_to,
    Rules(simplify.RULES, reductions.RULES).apply_to,
)


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    arguments: dict[Buffer, int]
    """Buffers that the caller supplies, by position: the inputs, then the outputs."""
    constants: list[Buffer]
    temporaries: dict[Buffer, int]
    """Offsets in the arena."""
    arena_bytes: int
    checks: list[Bounds]
    """The index checks, which `FAULT` numbers from 1."""


def make_plan(graph: Graph, strides: Sequence[Strides]) -> Plan:
    """Plans `graph` for inputs with these strides. Outputs are contiguous."""
    for graph_pass in GRAPH_PASSES:
        graph = graph_pass(graph)
    lowered = lower(graph, strides)
    groups = fuse(lowered.statements)

    outputs = lowered.results[: len(graph.outputs)]
    arguments = {buffer: n for n, buffer in enumerate([*lowered.inputs, *outputs])}
    in_place, copies = _route_updates(graph, strides, lowered, groups)
    arguments |= in_place
    groups += copies

    needed = {*lowered.results, *lowered.inputs}
    for group in groups:
        made_here = {statement.target for statement in group.statements.values()}
        read = {buffer for x in group.statements.values() for buffer, _ in x.reads}
        needed |= read if group.scatters else read - made_here
    checks: list[Bounds] = []
    positions = {group: n for n, group in enumerate(groups)}
    launches = []
    for group in groups:
        overwrites = any(x.target in in_place for x in group.statements.values())
        launch = schedule(group, needed, checks, overwrites=overwrites)
        launch.obstacles = {positions[x]: obstacle(x, group) or "" for x in group.writers}
        launches.append(launch)

    used = dict.fromkeys(buffer for launch in launches for buffer in launch.buffers)
    constants = [buffer for buffer in used if buffer.constant is not None]
    temporaries, arena_bytes = place_temporaries(launches, {*arguments, *constants})
    return Plan(launches, arguments, constants, temporaries, arena_bytes, checks)


def _route_updates(
    graph: Graph, strides: Sequence[Strides], lowered: Lowered, groups: list[Group]
) -> tuple[dict[Buffer, int], list[Group]]:
    """New state goes straight over the old where that is safe, and is otherwise copied last.

    Either way it is written after every index check, so a failed run changes nothing.
    """
    writers: dict[Buffer, set[int]] = defaultdict(set)
    last_read: dict[Buffer, int] = {}
    last_check = -1
    for n, group in enumerate(groups):
        for statement in group.statements.values():
            writers[statement.target].add(n)
            last_read.update((buffer, n) for buffer, _ in statement.reads)
            if any(node.op is ops.CHECK_INDEX for node in statement.covered):
                last_check = n

    in_place, copies = {}, []
    for position, new in zip(graph.updates, lowered.results[len(graph.outputs) :], strict=True):
        old, shape = lowered.inputs[position], graph.inputs[position].shape
        if not new.size:
            continue
        n = min(writers[new])
        unread = last_read.get(old, -1) < n
        unread |= last_read.get(old) == n and _reads_only_what_it_replaces(groups[n], old, new)
        if unread and n > last_check and is_contiguous(shape, strides[position]):
            in_place[new] = position
        else:
            copies.append(Group(copy(new, View(old, Layout(0, strides[position])), shape), 0))
    return in_place, copies


def _reads_only_what_it_replaces(group: Group, old: Buffer, new: Buffer) -> bool:
    statements = group.statements.values()
    written = [x for x in statements if x.target is new]
    if group.width or len(written) > 1 or written[0].kind is not Kind.MAP:
        return False
    read = {index for x in statements for buffer, index in x.reads if buffer is old}
    return written[0].size == new.size and read == {written[0].index}
