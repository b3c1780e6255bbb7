"""A plan as a table of steps. The step of a loop points to the table of its body."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.schedule.kernel import Action, Launch, Pointer
from opwright.compiler.schedule.memory import aligned
from opwright.compiler.schedule.plan import Plan, Repeat, Routine
from opwright.ir.loops import Loop
from opwright.targets.llvm import abi, team, tiling
from opwright.targets.llvm.routines import routine_step
from opwright.targets.llvm.steps import DriverStep, Locate, kernel_step

_LARGEST_PRIVATE_ARENA = 1 << 23
_FLOPS_PER_INSTRUCTION = 16
_SHARED_STEP_SPEEDUP = 4
"""About the most that threads gain by sharing the short steps of such an iteration."""


class Table(NamedTuple):
    steps: Sequence[DriverStep]
    words: NDArray[np.int64]
    address: int
    scratch_bytes: int
    shared: bool


def table_of(steps: Sequence[DriverStep]) -> Table:
    words = np.array([step.words for step in steps], np.int64)
    scratch_bytes = max((step.scratch_bytes for step in steps), default=0)
    return Table(steps, words, words.ctypes.data, scratch_bytes, any(x.shared for x in steps))


def with_stamps(table: Table) -> tuple[Table, NDArray[np.int64]]:
    """Its steps, with one before and after each that notes the time."""
    count = len(table.steps)
    stamps = np.zeros(count + 1, np.int64)
    words = np.empty((2 * count + 1, 2 + len(tiling.Tiling._fields)), np.int64)
    words[::2] = (team.stamp_kernel(), stamps.ctypes.data, *tiling.tile_whole_rows(1, 0, 1))
    words[::2, 1] += np.arange(count + 1) * stamps.strides[0]
    words[1::2] = table.words.reshape(count, words.shape[1])
    return table._replace(words=words, address=words.ctypes.data), stamps


def make_step(
    plan: Plan, action: Action, guarded: bool, cores: int, streams: bool = False
) -> DriverStep:
    locate = partial(_locate, plan)
    if isinstance(action, Launch):
        return kernel_step(action, locate, guarded, cores, streams)
    if isinstance(action, Routine):
        return routine_step(action, locate, cores)
    assert isinstance(action, Repeat)
    return _loop_step(action, locate, guarded, cores)


def retry_from(plan: Plan, position: int) -> int | None:
    """Where a run takes up again after that action has met a NaN. None if it cannot."""
    action = plan.actions[position]
    if isinstance(action, Launch) and action.kernel.overwrites:
        return None
    if not (isinstance(action, Repeat) and action.call.node.attr.carried):
        return position
    # A loop has overwritten the values that it started from.
    return 0 if position < plan.first_update else None


def _locate(plan: Plan, pointer: Pointer) -> tuple[int, int]:
    buffer = pointer.buffer
    offset = pointer.offset * buffer.dtype.itemsize
    if buffer in plan.arguments:
        return abi.FIRST_ARGUMENT_BASE + plan.arguments[buffer], offset
    if buffer.constant is not None:
        return abi.ABSOLUTE_BASE, buffer.constant.ctypes.data + offset
    return abi.ARENA_BASE, plan.temporaries[buffer] + offset


def _loop_step(repeat: Repeat, locate: Locate, guarded: bool, cores: int) -> DriverStep:
    """Threads take whole iterations if those are independent and small, or else share steps."""
    spec: Loop = repeat.call.node.attr
    runs = spec.iterations // spec.serial_iterations
    apart = runs >= max(min(cores, _SHARED_STEP_SPEEDUP), 1 + bool(spec.carried))
    apart &= repeat.frame.bytes <= _LARGEST_PRIVATE_ARENA
    work = repeat.flops / _FLOPS_PER_INSTRUCTION + repeat.bytes / 16
    tiles = tiling.tile_whole_rows(spec.iterations, work * apart, cores, spec.serial_iterations)
    actions = repeat.body.actions
    body = table_of(
        [make_step(repeat.body, x, guarded, 1 if tiles.shared else cores) for x in actions]
    )

    origins, moves = _body_bases(repeat, locate)
    axes = np.array(
        [[length, *move] for length, move in zip(spec.counts, moves, strict=True)][::-1], np.int64
    )
    arena_offset = body.scratch_bytes if tiles.shared else -1
    fields = (
        body.address,
        len(actions),
        len(origins),
        origins.ctypes.data,
        len(axes),
        axes.ctypes.data,
    )
    flag_base = (abi.FIRST_ARGUMENT_BASE + len(repeat.call.operands) - 1) * repeat.skips
    loop = np.array([*fields, arena_offset, flag_base], np.int64)
    scratch_bytes = body.scratch_bytes + aligned(repeat.frame.bytes) * tiles.shared
    shared = tiles.shared or body.shared
    return DriverStep(
        (0, loop.ctypes.data, *tiles), scratch_bytes, shared, (body, origins, axes, loop)
    )


def _body_bases(repeat: Repeat, locate: Locate) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each base of the body starts, and how many bytes it moves along each axis."""
    spec: Loop = repeat.call.node.attr
    arguments = list(repeat.arguments())
    fixed = [(abi.STATUS_BASE, 0), (abi.ABSOLUTE_BASE, 0), locate(Pointer(repeat.frame, 0))]
    origins = np.array([*fixed, *(locate(pointer) for pointer, _ in arguments)], np.int64)
    still = [[0] * len(spec.counts)] * len(fixed)
    moves = np.array([*still, *(strides for _, strides in arguments)], np.int64).T
    if spec.reverse:
        origins[:, 1] += (np.array(spec.counts, np.int64) - 1) @ moves
        moves = -moves
    return origins, moves
