"""Gives independent kernels one launch, in which each has a range of the programs.

A launch costs a GPU a few microseconds, and a small kernel leaves most of it idle.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.fusion import Group
from opwright.compiler.schedule.kernel import Action, Launch
from opwright.compiler.schedule.plan import SharedLaunch, TileLaunch
from opwright.compiler.schedule.statements import Buffer
from opwright.ir.sizes import estimate

_LAUNCHES_BACK = 6
"""A kernel moves no further, since its results then take up memory for longer."""
_LIGHT_NODES = 160
"""All members get the registers of the heaviest, so a heavy kernel takes in only a little."""
_HEAVY_TO_LIGHT = 4
_MOST_NODES, _MOST_ARGUMENTS = 1500, 256
_LONGEST_HELD_ROW = 4096
_STATUS = "status"


@dataclass
class _Slot:
    kind: str | None
    members: list[int]
    reads: set[Hashable]
    writes: set[Hashable]
    nodes: int
    arguments: int
    light_bytes: int = 0
    heavy_bytes: int = 0

    def conflicts(self, other: "_Slot") -> bool:
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)

    def has_room_for(self, other: "_Slot") -> bool:
        fits = self.nodes + other.nodes <= _MOST_NODES
        fits &= self.arguments + other.arguments <= _MOST_ARGUMENTS
        if heavy := self.heavy_bytes or other.heavy_bytes:
            fits &= not (self.heavy_bytes and other.heavy_bytes)
            fits &= (self.light_bytes + other.light_bytes) * _HEAVY_TO_LIGHT <= heavy
        return bool(self.kind) and self.kind == other.kind and fits


def shared_launches(
    actions: Sequence[Action], groups: Sequence[Group], arguments: Mapping[Buffer, int], inputs: int
) -> list[list[int]]:
    """The positions of the actions in each launch. The first `inputs` arguments may be state."""
    slots: list[_Slot] = []
    for n, (action, group) in enumerate(zip(actions, groups, strict=True)):
        new, host = _slot(n, action, group, arguments, inputs), None
        for slot in reversed(slots[-_LAUNCHES_BACK:]):
            if slot.conflicts(new):
                break
            host = slot if slot.has_room_for(new) else host
        if not host:
            slots.append(new)
            continue
        host.members.append(n)
        host.reads, host.writes = host.reads | new.reads, host.writes | new.writes
        host.nodes, host.arguments = host.nodes + new.nodes, host.arguments + new.arguments
        host.light_bytes += new.light_bytes
        host.heavy_bytes += new.heavy_bytes
    return [slot.members for slot in slots]


def as_one(members: list[Action]) -> Action:
    kernels = [x for x in members if isinstance(x, Launch | TileLaunch)]
    if len(kernels) < 2:
        return members[0]
    return SharedLaunch(
        kernels,
        bytes=sum(x.bytes for x in members),
        flops=sum(x.flops for x in members),
        origins=sorted({origin for x in members for origin in x.origins}),
        obstacles={n: why for x in members for n, why in x.obstacles.items()},
    )


def _slot(
    position: int, action: Action, group: Group, arguments: Mapping[Buffer, int], inputs: int
) -> _Slot:
    targets = {y for x in group.statements.values() for y in x.targets}
    reads: set[Hashable] = {arguments.get(x, x) for x in action.buffers}
    writes: set[Hashable] = {arguments.get(x, x) for x in targets}
    kind, nodes, count, may_fail = None, 0, len(action.buffers), not isinstance(action, TileLaunch)
    if isinstance(action, Launch):
        effects = [y for x in (action.kernel, *action.prologues) if x for y in x.effects]
        nodes, count = len(action.kernel.nodes), count + len(action.params) + 4
        kind, may_fail = None if action.product else "rows", k.FAULT in (x.op for x in effects)
    elif isinstance(action, TileLaunch) and action.products:
        kind, nodes, count = "tiles", _MOST_NODES // 2, 0
    # State is written only after all that can fail.
    writes.update([_STATUS] * may_fail)
    reads.update([_STATUS] * any(arguments.get(x, inputs) < inputs for x in targets))
    size = max(estimate(action.bytes), 1) * (kind == "rows")
    sizes = (size, 0) if is_light(action) else (0, size)
    return _Slot(kind, [position], reads, writes, nodes, count, *sizes)


def is_light(launch: Action) -> bool:
    """A long row that is swept twice is best held, by more threads than the others have."""
    if not isinstance(launch, Launch):
        return False
    nodes = launch.kernel.nodes
    is_long = estimate(launch.width) > _LONGEST_HELD_ROW and any(
        x.op is k.REDUCE_ROW for x in nodes
    )
    is_held = is_long and any(x.op is k.STORE and not x.inputs[1].is_const(0) for x in nodes)
    return not (launch.product or is_held) and len(nodes) <= _LIGHT_NODES
