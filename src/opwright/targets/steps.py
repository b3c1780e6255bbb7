"""A plan as steps on a grid, which know where their memory lies. Nothing here needs a device.

A loop's independent iterations run side by side, as more programs of each kernel in its body. The
host repeats the steps for the iterations that are left.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.loops.passes import lower_for_grid
from opwright.compiler.loops.schedule import ALIGNMENT, Binding
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Action, Launch, Pointer
from opwright.compiler.schedule.memory import aligned
from opwright.compiler.schedule.plan import (
    Plan,
    Repeat,
    Routine,
    SharedLaunch,
    TileLaunch,
    all_actions,
)
from opwright.compiler.schedule.statements import Buffer
from opwright.ir import dtypes
from opwright.ir.build import Bounds
from opwright.ir.dtypes import Scalar
from opwright.ir.graph import Graph
from opwright.ir.loops import Loop
from opwright.ir.strides import Strides, largest_divisor
from opwright.targets.target import Source, Target

CONSTANTS, LIVE, ARENA, FIRST_ARGUMENT = range(4)
"""The bases: what is uploaded once, what for each run, temporaries, then the caller's arrays."""

_SIDE_BY_SIDE_BYTES = 1 << 27
"""For the temporaries of all the iterations that run together."""
_MOST_SIDE_BY_SIDE = 1 << 14
_NARROW_OFFSETS_BELOW = (1 << 31) - (1 << 20)

CHECKS: dict[Bounds, int] = {}
"""Every index check of the process, numbered from 1. A GPU reports them long after their run."""


class Location(NamedTuple):
    """A base, and bytes from it."""

    base: int
    starts: NDArray[np.int64]
    """One for each of the iterations that run side by side."""
    moves: tuple[int, ...]
    """For each axis that the host counts along."""

    def shifted(self, distance: int) -> "Location":
        return self._replace(starts=self.starts + distance)

    def offset(self, counters: Sequence[int]) -> int:
        return int(self.starts[0]) + sum(map(math.prod, zip(counters, self.moves, strict=False)))

    @property
    def is_aligned(self) -> bool:
        return not (self.starts % ALIGNMENT).any() and not any(x % ALIGNMENT for x in self.moves)


class KernelStep(NamedTuple):
    action: Launch | TileLaunch | SharedLaunch
    source: Source
    locations: list[Location]
    """Of its memories, but for the status words."""
    values: list[Scalar]
    """Of its arguments."""
    programs: int


class LibraryStep(NamedTuple):
    """A plain matmul, a sort or an FFT. The last location is the result's."""

    action: Launch | Routine
    locations: list[Location]


class LoopStep(NamedTuple):
    action: Repeat
    counts: tuple[int, ...]
    steps: "list[Step]"


Step = KernelStep | LibraryStep | LoopStep


@dataclass
class Pool:
    """Arrays that are uploaded together."""

    arrays: list[tuple[int, NDArray[Any]]] = field(default_factory=list)
    size: int = 0

    def add(self, array: NDArray[Any]) -> int:
        self.arrays.append((self.size, array))
        self.size += aligned(array.nbytes)
        return self.arrays[-1][0]

    def packed(self) -> NDArray[np.uint8]:
        data = np.zeros(self.size, np.uint8)
        for start, array in self.arrays:
            data[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        return data


class _Frame(NamedTuple):
    """Where a plan's buffers are."""

    plan: Plan
    arguments: Mapping[int, Location]
    arena: Location
    free: int
    """The first byte of the program's arena that no enclosing loop uses."""


class Planned:
    """A graph's plan for a target."""

    def __init__(
        self, graph: Graph, plan: Plan, strides: Sequence[Strides], target: Target
    ) -> None:
        self.target, self.plan = target, plan
        self.state = {FIRST_ARGUMENT + n for n in graph.updates}
        # Each part of a complex number counts.
        reaches = (
            sum(n * abs(step) for n, step in zip(x.shape, steps, strict=True)) * (1 + x.is_complex)
            for x, steps in zip(graph.inputs, strides, strict=True)
        )
        is_narrow = max([*reaches, *_sizes(self.plan)], default=0) < _NARROW_OFFSETS_BELOW
        self.offsets = dtypes.int32 if is_narrow else dtypes.int64


class Steps:
    """`misaligned` has the caller's arrays whose addresses are not multiples of `ALIGNMENT`."""

    def __init__(
        self, planned: Planned, precision: str = "ieee", misaligned: frozenset[int] = frozenset()
    ) -> None:
        self._planned, plan = planned, planned.plan
        self.constants, self.live, self.arena_bytes = Pool(), Pool(), plan.arena_bytes
        self._misaligned = {FIRST_ARGUMENT + n for n in misaligned}
        self._precision, self._pooled = precision, dict[Buffer, tuple[int, int]]()
        start = np.zeros(1, np.int64)
        arguments = {n: Location(FIRST_ARGUMENT + n, start, ()) for n in plan.arguments.values()}
        self.steps = self._steps(
            _Frame(plan, arguments, Location(ARENA, start, ()), plan.arena_bytes)
        )

    def _steps(self, frame: _Frame) -> list[Step]:
        return [self._step(action, frame) for action in frame.plan.actions]

    def _step(self, action: Action, frame: _Frame) -> Step:
        if isinstance(action, Repeat):
            return self._loop(action, frame)
        if isinstance(action, Routine):
            return LibraryStep(action, [self._locate(x, frame) for x in action.pointers])
        assert isinstance(action, Launch | TileLaunch | SharedLaunch)
        located = {name: self._locate(x, frame) for name, x in action.named_pointers().items()}
        bases = [x.base for x in located.values()]
        slots = (name for name in located if name not in ("left", "right", "bounds"))
        state = [name for name in slots if located[name].base in self._planned.state]
        side_by_side = len(frame.arena.starts)
        is_plain = side_by_side == 1 and not state
        if (
            isinstance(action, Launch)
            and is_plain
            and self._planned.target.leaves_to_library(action)
        ):
            return LibraryStep(action, [located["left"], located["right"], located["s0"]])
        is_aligned = {
            x: y.is_aligned and y.base not in self._misaligned for x, y in located.items()
        }
        binding = Binding(
            self._planned.offsets,
            self._precision,
            state=frozenset(state),
            aligned=frozenset(x for x in located if is_aligned[x]),
            allocations={x: bases.index(y.base) for x, y in located.items()},
            is_spread=side_by_side > 1 and bool(located),
        )
        return self._kernel(action, binding, list(located.values()))

    def _kernel(
        self,
        launch: Launch | TileLaunch | SharedLaunch,
        binding: Binding,
        locations: list[Location],
    ) -> KernelStep:
        target, checks = self._planned.target, self._planned.plan.checks
        function, interface = lower_for_grid(launch, target.traits, binding)
        programs, values = interface.programs, interface.values
        members = launch.prefixed if isinstance(launch, SharedLaunch) else {"": launch}
        for prefix, member in members.items():
            effects = member.kernel.effects if isinstance(member, Launch) else ()
            for name in {f"{prefix}p{x.inputs[1].attr}" for x in effects if x.op is k.FAULT}:
                bounds = checks[int(values[name].real) - 1]
                values[name] = CHECKS.setdefault(bounds, len(CHECKS) + 1)
        values["programs_each"] = programs
        source = target.source(function)
        iterations = len(locations[0].starts) if binding.is_spread else 1
        values["programs"] = programs = programs * iterations
        if binding.is_spread:
            units = [max(x.alignment, x.dtype.itemsize) for x in source.memories[1:-1]]
            table = np.stack([x.starts - x.starts[0] for x in locations], 1) // units
            locations.append(Location(CONSTANTS, np.array([self.constants.add(table)]), ()))
        return KernelStep(
            launch, source, locations, [values[x.name] for x in source.arguments], programs
        )

    def _locate(self, pointer: Pointer, frame: _Frame) -> Location:
        buffer, plan = pointer.buffer, frame.plan
        offset = pointer.offset * buffer.dtype.itemsize
        if buffer in plan.arguments:
            return frame.arguments[plan.arguments[buffer]].shifted(offset)
        if (array := buffer.constant) is None:
            return frame.arena.shifted(plan.temporaries[buffer] + offset)
        if buffer not in self._pooled:
            base, pool = (LIVE, self.live) if array.flags.writeable else (CONSTANTS, self.constants)
            self._pooled[buffer] = base, pool.add(array)
        base, start = self._pooled[buffer]
        still = (0,) * len(frame.arena.moves)
        return Location(base, np.full_like(frame.arena.starts, start + offset), still)

    def _loop(self, repeat: Repeat, outer: _Frame) -> LoopStep:
        spec: Loop = repeat.call.node.attr
        together = _side_by_side(repeat, len(outer.arena.starts))
        counts = tuple(length // part for length, part in zip(spec.counts, together, strict=True))
        digits = np.indices(together).reshape(len(together), math.prod(together)).T

        def inside(location: Location, strides: Sequence[int]) -> Location:
            moves = np.array(strides, np.int64) * together
            starts = (location.starts[:, None] + digits @ np.array(strides, np.int64)).ravel()
            if spec.reverse:
                starts, moves = starts + (np.array(counts) - 1) @ moves, -moves
            return Location(location.base, starts, (*location.moves, *moves.tolist()))

        still = [0] * len(counts)
        arguments = {
            n: inside(self._locate(pointer, outer), strides)
            for n, (pointer, strides) in enumerate(repeat.arguments())
        }
        arena, free = inside(self._locate(Pointer(repeat.frame, 0), outer), still), outer.free
        if len(digits) > 1:
            size = aligned(repeat.frame.bytes)
            arena = Location(
                ARENA, free + size * np.arange(len(arena.starts)), (0,) * len(arena.moves)
            )
            free += size * len(arena.starts)
            self.arena_bytes = max(self.arena_bytes, free)
        return LoopStep(repeat, counts, self._steps(_Frame(repeat.body, arguments, arena, free)))


def _side_by_side(repeat: Repeat, already: int) -> tuple[int, ...]:
    """For each axis of a loop, how many of its iterations run together."""
    spec: Loop = repeat.call.node.attr
    room = min(_SIDE_BY_SIDE_BYTES // max(repeat.frame.bytes, 1), _MOST_SIDE_BY_SIDE) // already
    if spec.carried or any(isinstance(x, Routine) for x in all_actions(repeat.body)):
        room = 1
    parts = []
    for length in reversed(spec.counts):
        parts.append(largest_divisor(length, room))
        room //= parts[-1]
    return tuple(parts[::-1])


def _sizes(plan: Plan) -> Iterator[int]:
    """Whatever a kernel may have to count up to."""
    for action in all_actions(plan):
        yield from (buffer.size for buffer in action.buffers)
        if isinstance(action, Launch):
            yield action.rows * action.width


def flattened(
    steps: Sequence[Step], repeats: int = 1
) -> Iterator[tuple[KernelStep | LibraryStep, int]]:
    """Each launch, and how often a run makes it."""
    for step in steps:
        if isinstance(step, LoopStep):
            yield from flattened(step.steps, repeats * math.prod(step.counts))
        else:
            yield step, repeats
