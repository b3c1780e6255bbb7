"""Places temporaries in one arena. Buffers whose lifetimes do not overlap share space."""

import bisect
from collections.abc import Container, Sequence

from opwright.compiler.schedule.plan import Plan, Repeat
from opwright.compiler.schedule.statements import Buffer

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def with_arena(plan: Plan) -> Plan:
    """Completes it, and the bodies of its loops."""
    for action in plan.actions:
        if isinstance(action, Repeat):
            action.frame.size = with_arena(action.body).arena_bytes
    used = [action.buffers for action in plan.actions]
    constants = (x for buffers in used for x in buffers if x.constant is not None)
    plan.temporaries, plan.arena_bytes = _placed(used, {*plan.arguments, *constants})
    return plan


def _placed(
    used: Sequence[list[Buffer]], elsewhere: Container[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """The offset of each temporary, and the size of the arena."""
    last_use = {buffer: n for n, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    occupied: list[tuple[int, int]] = []
    arena_bytes = 0
    for n, buffers in enumerate(used):
        temporaries = [x for x in dict.fromkeys(buffers) if x not in elsewhere]
        for buffer in temporaries:
            if buffer not in offsets:
                start = offsets[buffer] = _first_gap(occupied, aligned(buffer.bytes))
                end = start + aligned(buffer.bytes)
                bisect.insort(occupied, (start, end))
                arena_bytes = max(arena_bytes, end)
        for buffer in temporaries:
            if last_use[buffer] == n:
                occupied.remove((offsets[buffer], offsets[buffer] + aligned(buffer.bytes)))
    return offsets, arena_bytes


def _first_gap(occupied: list[tuple[int, int]], size: int) -> int:
    position = 0
    for start, end in occupied:
        if start - position >= size:
            break
        position = end
    return position
