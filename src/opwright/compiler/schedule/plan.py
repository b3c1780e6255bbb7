"""The compiler's passes, in order."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from opwright.compiler.graph import (
    complex_parts,
    components,
    half_precision,
    records,
    reductions,
    simplify,
    thin_products,
)
from opwright.compiler.graph.pruning import prune_loops
from opwright.compiler.graph.records import Record
from opwright.compiler.graph.tiles import tile_wide_products
from opwright.compiler.schedule.fusion import Group, fuse, obstacle
from opwright.compiler.schedule.kernel import Action
from opwright.compiler.schedule.kernel_writer import schedule
from opwright.compiler.schedule.lowering import Lowered, copy, lower
from opwright.compiler.schedule.memory import place_temporaries
from opwright.compiler.schedule.statements import READ, Buffer, Call, Kind, Statement, View
from opwright.compiler.traits import Traits
from opwright.ir import dtypes, ops
from opwright.ir.build import Bounds
from opwright.ir.graph import Graph
from opwright.ir.loops import Loop, all_nodes
from opwright.ir.node import Node
from opwright.ir.rewrite import Rules
from opwright.ir.strides import Layout, Strides, is_contiguous

Pass = Callable[[Graph], Graph]

# These change what goes in and out of a loop, and so deal with its body too.
PROGRAM_PASSES: tuple[Pass, ...] = (prune_loops, complex_parts.as_real, half_precision.widen)


def graph_passes(strides: Sequence[Strides], traits: Traits) -> tuple[Pass, ...]:
    """These run for the program, and again for the body of each loop."""
    return (
        partial(tile_wide_products, tile_elements=traits.tile_elements),
        partial(thin_products.as_sums, strides=strides),
        components.split_reductions,
        partial(
            components.take_apart, rules=Rules(simplify.RULES, components.RULES, traits.first_rules)
        ),
        Rules(
            simplify.RULES, reductions.rules(traits), half_precision.GRAPH_RULES, traits.last_rules
        ).apply_to,
    )


@dataclass
class Plan:
    actions: list[Action]
    arguments: dict[Buffer, int]
    """Buffers that the caller supplies, by position: the inputs, the outputs, then the records."""
    temporaries: dict[Buffer, int]
    """Offsets in the arena."""
    arena_bytes: int
    checks: list[Bounds]
    """The index checks of the whole program, which `FAULT` numbers from 1."""
    first_update: int
    """The actions before this one change no state, so a run may be abandoned among them."""
    records: list[Record] = field(default_factory=list)


@dataclass
class Routine(Action):
    """A call to the target's library."""

    call: Call

    @property
    def buffers(self) -> list[Buffer]:
        return [*(operand.buffer for operand in self.call.operands), *self.call.targets]


@dataclass
class Repeat(Action):
    """A loop. Its body's inputs are the operands, and its outputs are the stacked results."""

    call: Call
    body: Plan
    frame: Buffer
    """The body's arena."""

    @property
    def buffers(self) -> list[Buffer]:
        return [*(operand.buffer for operand in self.call.operands), *self.call.targets, self.frame]


def make_plan(graph: Graph, strides: Sequence[Strides], traits: Traits) -> Plan:
    """Plans `graph` for inputs with these strides. Outputs are contiguous."""
    graph, strides, recorded = prepared(graph, strides)
    plan = _plan(graph, strides, traits, [])
    plan.records = recorded
    return plan


def prepared(graph: Graph, strides: Sequence[Strides]) -> tuple[Graph, list[Strides], list[Record]]:
    """The same program over the same memory, with only real arithmetic in 32 or 64 bits."""
    strides = list(map(complex_parts.real_strides, graph.inputs, strides))
    graph, recorded = records.as_outputs(graph)
    for program_pass in PROGRAM_PASSES:
        graph = program_pass(graph)
    return graph, strides, recorded


def _plan(
    graph: Graph,
    strides: Sequence[Strides],
    traits: Traits,
    checks: list[Bounds],
    *,
    is_body: bool = False,
) -> Plan:
    for graph_pass in graph_passes(strides, traits):
        graph = graph_pass(graph)
    lowered = lower(graph, strides)
    groups = fuse(lowered.statements, traits)

    outputs = lowered.results[: len(graph.outputs)]
    arguments = {buffer: n for n, buffer in enumerate([*lowered.inputs, *outputs])}
    in_place, copies = _route_updates(graph, strides, lowered, groups, is_body)
    arguments |= in_place
    groups += [Group(statement, 0, traits) for statement in copies]
    groups = [x for x in groups if not _copies_onto_itself(x, arguments)]

    needed = {*lowered.results, *lowered.inputs}
    for group in groups:
        made_here = {statement.target for statement in group.statements.values()}
        read = {buffer for x in group.statements.values() for buffer, _ in x.reads}
        needed |= read if group.scatters or group.call else read - made_here
    positions = {group: n for n, group in enumerate(groups)}
    actions = []
    for group in groups:
        overwrites = any(x.target in in_place for x in group.statements.values())
        if group.call:
            action = _call(group.call, traits, checks)
        else:
            action = schedule(group, needed, checks, overwrites=overwrites)
        action.obstacles = {
            positions[x]: obstacle(x, group) or "" for x in group.writers if x in positions
        }
        actions.append(action)

    constants = {x for action in actions for x in action.buffers if x.constant is not None}
    temporaries, arena_bytes = place_temporaries(actions, {*arguments, *constants})
    state = {*in_place, *lowered.inputs}
    written = [{y for x in group.statements.values() for y in x.targets} for group in groups]
    first_update = next((n for n, x in enumerate(written) if x & state), len(actions))
    return Plan(actions, arguments, temporaries, arena_bytes, checks, first_update)


def _call(call: Call, traits: Traits, checks: list[Bounds]) -> Action:
    origins = [call.node.origin] if call.node.origin else []
    if call.node.op is not ops.LOOP:
        moved = call.node.size * (call.node.dtype.itemsize + call.node.inputs[0].dtype.itemsize)
        return Routine(call, bytes=moved, origins=origins)
    spec: Loop = call.node.attr
    following, stacked = spec.body.outputs[: spec.carried], spec.body.outputs[spec.carried :]
    strides = [
        operand.layout.strides[len(spec.counts) * spec.is_sliced(n) :]
        for n, operand in enumerate(call.operands)
    ]
    graph = Graph(spec.body.inputs, stacked, dict(enumerate(following)))
    body = _plan(graph, strides, traits, checks, is_body=True)
    moved = spec.iterations * sum(action.bytes for action in body.actions)
    flops = spec.iterations * sum(action.flops for action in body.actions)
    frame = Buffer(body.arena_bytes, dtypes.uint8)
    return Repeat(call, body, frame, bytes=moved, flops=flops, origins=origins)


def _can_fail(node: Node) -> bool:
    """A routine may run in Python, where an interrupt or a lack of memory can end it."""
    nodes = all_nodes(node.attr.body) if node.op is ops.LOOP else [node]
    return any(x.op in (ops.CHECK_INDEX, ops.ARGSORT, ops.FFT) for x in nodes)


def _route_updates(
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
    if group.width or len(written) > 1 or written[0].kind is not Kind.MAP:
        return False
    read = {index for x in statements for buffer, index in x.reads if buffer is old}
    return written[0].size == new.size and read == {written[0].index}


def _copies_onto_itself(group: Group, arguments: dict[Buffer, int]) -> bool:
    """As the copy that a scatter starts from does, once the scatter works in place."""
    statement, *others = group.statements.values()
    if others or statement.kind is not Kind.MAP or statement.value.op is not READ:
        return False
    source, index = statement.reads[0]
    return index == statement.index and arguments.get(source, -1) == arguments.get(statement.target)
