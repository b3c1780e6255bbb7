"""From a graph to a plan: rewrite it, write its statements, fuse those, and place the buffers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from opwright.compiler.dump import run_passes
from opwright.compiler.graph.passes import graph_passes, prepared, tiling_passes
from opwright.compiler.schedule.fusion import Group, fuse, obstacle
from opwright.compiler.schedule.kernel import Action
from opwright.compiler.schedule.kernel_writer import flops_of, write_kernel
from opwright.compiler.schedule.lowering import lower
from opwright.compiler.schedule.memory import with_arena
from opwright.compiler.schedule.plan import Plan, Repeat, Routine, TileLaunch
from opwright.compiler.schedule.sharing import as_one, shared_launches
from opwright.compiler.schedule.statements import Buffer, Call
from opwright.compiler.schedule.updates import copies_onto_itself, route_updates
from opwright.compiler.traits import Traits
from opwright.ir import dtypes, ops
from opwright.ir.build import Bounds
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import Loop, TileLoop, is_one_kernel
from opwright.ir.node import Bundle, placeholder
from opwright.ir.sizes import estimate
from opwright.ir.strides import Strides


def make_plan(graph: Graph, strides: Sequence[Strides], traits: Traits) -> Plan:
    """Plans `graph` for inputs with these strides. Outputs are contiguous."""
    return with_arena(plan_without_arena(graph, strides, traits))


def plan_without_arena(graph: Graph, strides: Sequence[Strides], traits: Traits) -> Plan:
    """Its sizes may be symbolic."""
    graph, strides, recorded = prepared(graph, strides, traits.costs)
    plan = _plan(graph, strides, traits, [])
    plan.records = recorded
    return plan


def _plan(
    graph: Graph,
    strides: Sequence[Strides],
    traits: Traits,
    checks: list[Bounds],
    *,
    loop: Loop | None = None,
) -> Plan:
    notes: list[str] = []
    passes = {} if isinstance(loop, TileLoop) else tiling_passes(traits, notes)
    if isinstance(loop, TileLoop):
        traits = traits._replace(widest_finished_sum=0, uses_winograd=False)
    graph = run_passes((passes | graph_passes(strides, traits)).items(), graph)
    stacked = range(loop.carried, len(loop.body.outputs)) if loop else ()
    slices = [loop.stacked_strides(n)[len(loop.counts) :] for n in stacked if loop]
    lowered = lower(graph, [*strides, *slices], scatters_tiles=not traits.costs.is_native)
    groups = fuse(lowered.statements, traits)

    outputs = lowered.results[: len(graph.outputs)]
    arguments = {buffer: n for n, buffer in enumerate([*lowered.inputs, *outputs])}
    in_place, copies = route_updates(graph, strides, lowered, groups, loop is not None)
    arguments |= in_place
    groups += [Group(statement, 0, traits) for statement in copies]
    groups = [x for x in groups if not copies_onto_itself(x, arguments)]

    needed = {*lowered.results, *lowered.inputs}
    for group in groups:
        made_here = {statement.target for statement in group.statements.values()}
        read = {buffer for x in group.statements.values() for buffer, _ in x.reads}
        needed |= read if group.scatters or group.call else read - made_here
    actions: list[Action] = []
    for group in groups:
        overwrites = any(x.target in in_place for x in group.statements.values())
        if group.call:
            actions.append(_call(group.call, traits, checks))
        else:
            actions.append(write_kernel(group, needed, checks, overwrites=overwrites))
    launches = [[n] for n in range(len(actions))]
    if traits.shares_launches:
        launches = shared_launches(actions, groups, arguments, len(lowered.inputs))
    positions = {groups[x]: n for n, members in enumerate(launches) for x in members}
    for action, group in zip(actions, groups, strict=True):
        action.obstacles = {
            positions[x]: obstacle(x, group) or "" for x in group.writers if x in positions
        }
    actions = [as_one([actions[n] for n in members]) for members in launches]

    state = {*in_place, *lowered.inputs}
    updates = (x for x in groups if any(state & {*y.targets} for y in x.statements.values()))
    first_update = min(map(positions.__getitem__, updates), default=len(actions))
    notes += [note for x in actions if isinstance(x, Repeat) for note in x.body.notes]
    return Plan(actions, arguments, checks, first_update, notes=notes)


def _call(call: Call, traits: Traits, checks: list[Bounds]) -> Action:
    origins = [call.node.origin] if call.node.origin else []
    # The plan must not keep the whole graph.
    inputs = [x if x.op is ops.CONST else placeholder(x.shape, x.dtype) for x in call.node.inputs]
    call = call._replace(node=call.node.with_inputs(inputs))
    if call.node.op is not ops.LOOP:
        moved = call.node.size * (call.node.dtype.itemsize + call.node.inputs[0].dtype.itemsize)
        return Routine(call, bytes=moved, origins=origins)
    spec: Loop = call.node.attr
    if is_one_kernel(spec):
        nodes = ordered(spec.body.outputs)
        values = [*call.node.inputs, *cast(Bundle, call.node).results]
        sizes: dict[Buffer, int] = defaultdict(int)
        for n, view in zip(call.places, call.operands, strict=True):
            sizes[view.buffer] += values[n].size
        moved = sum(min(n, x.size, key=estimate) * x.dtype.itemsize for x, n in sizes.items())
        origins = sorted({x.origin for x in nodes if x.origin})
        return TileLaunch(
            call, bytes=moved, flops=spec.iterations * flops_of(nodes), origins=origins
        )
    following, stacked = spec.body.outputs[: spec.carried], spec.body.outputs[spec.carried :]
    strides = [
        operand.layout.strides[len(spec.leading(n)) :] for n, operand in enumerate(call.operands)
    ]
    graph = Graph(spec.body.inputs, stacked, dict(enumerate(following)))
    body = _plan(graph, strides, traits, checks, loop=spec)
    moved = spec.iterations * sum(action.bytes for action in body.actions)
    flops = spec.iterations * sum(action.flops for action in body.actions)
    return Repeat(call, body, Buffer(0, dtypes.uint8), bytes=moved, flops=flops, origins=origins)
