"""A plan as steps that know where their memory lies. Nothing here needs a device.

A loop's independent iterations run side by side, as more programs of each kernel in its body. The
host repeats the steps for the iterations that are left.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.schedule.kernel import Action, Launch, Pointer
from opwright.compiler.schedule.memory import aligned
from opwright.compiler.schedule.plan import Plan, Repeat, Routine
from opwright.compiler.schedule.statements import Buffer
from opwright.ir import dtypes
from opwright.ir.build import Bounds
from opwright.ir.loops import Loop
from opwright.ir.strides import contiguous
from opwright.targets.triton import kernels
from opwright.targets.triton.kernels import Invocation, Setting
from opwright.targets.triton.text import ALIGNMENT

CONSTANTS, LIVE, ARENA, FIRST_ARGUMENT = range(4)
"""The bases: what is uploaded once, what for each run, temporaries, then the caller's arrays."""

_SIDE_BY_SIDE_BYTES = 1 << 27
"""For the temporaries of all the iterations that run together."""
_MOST_SIDE_BY_SIDE = 1 << 14
_NARROW_OFFSETS_BELOW = (1 << 31) - (1 << 20)

CHECKS: dict[Bounds, int] = {}
"""Every index check of the process, numbered from 1. A GPU reports them long after their run."""


class Place(NamedTuple):
    """A base, and bytes from it."""

    base: int
    starts: NDArray[np.int64]
    """One for each of the iterations that run side by side."""
    moves: tuple[int, ...]
    """For each axis that the host counts along."""

    def shifted(self, distance: int) -> "Place":
        return self._replace(starts=self.starts + distance)

    def offset(self, counters: Sequence[int]) -> int:
        return int(self.starts[0]) + sum(map(math.prod, zip(counters, self.moves, strict=False)))

    @property
    def is_aligned(self) -> bool:
        return not (self.starts % ALIGNMENT).any() and not any(x % ALIGNMENT for x in self.moves)


class KernelStep(NamedTuple):
    action: Launch
    invocation: Invocation
    places: list[Place]
    programs: int


class LibraryStep(NamedTuple):
    """A plain matmul, a sort or an FFT. The last place is the result's."""

    action: Launch | Routine
    places: list[Place]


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
    arguments: Mapping[int, Place]
    arena: Place
    free: int
    """The first byte of the program's arena that no enclosing loop uses."""


class Steps:
    """`misaligned` has the caller's arrays whose addresses are not multiples of `ALIGNMENT`."""

    def __init__(
        self,
        plan: Plan,
        reach: int,
        state: Sequence[int],
        precision: str,
        misaligned: frozenset[int],
    ) -> None:
        self.constants, self.live, self.arena_bytes = Pool(), Pool(), plan.arena_bytes
        self._index = (
            dtypes.int32 if max(reach, *_sizes(plan)) < _NARROW_OFFSETS_BELOW else dtypes.int64
        )
        self._state = {FIRST_ARGUMENT + n for n in state}
        self._misaligned = {FIRST_ARGUMENT + n for n in misaligned}
        self._precision, self._pooled = precision, dict[Buffer, tuple[int, int]]()
        self._checks = {
            n: CHECKS.setdefault(x, len(CHECKS) + 1) for n, x in enumerate(plan.checks, 1)
        }
        start = np.zeros(1, np.int64)
        arguments = {n: Place(FIRST_ARGUMENT + n, start, ()) for n in plan.arguments.values()}
        self.steps = self._steps(_Frame(plan, arguments, Place(ARENA, start, ()), plan.arena_bytes))

    def _steps(self, frame: _Frame) -> list[Step]:
        return [self._step(action, frame) for action in frame.plan.actions]

    def _step(self, action: Action, frame: _Frame) -> Step:
        if isinstance(action, Repeat):
            return self._loop(action, frame)
        if isinstance(action, Routine):
            (operand,), (target,) = action.call.operands, action.call.targets
            pointers = (Pointer(operand.buffer, operand.layout.offset), Pointer(target, 0))
            return LibraryStep(action, [self._place(x, frame) for x in pointers])
        assert isinstance(action, Launch)
        places = {name: self._place(x, frame) for name, x in kernels.pointers_of(action).items()}
        state = {n for n in range(len(action.pointers)) if places[f"s{n}"].base in self._state}
        side_by_side = len(frame.arena.starts)
        if _suits_library(action) and side_by_side == 1 and not state:
            return LibraryStep(action, [places["left"], places["right"], places["s0"]])
        setting = Setting(self._index, self._precision, state, self._checks, side_by_side > 1)
        flags = {
            name: x.is_aligned and x.base not in self._misaligned for name, x in places.items()
        }
        invocation, listed = kernels.invocation(action, setting, flags), list(places.values())
        if setting.is_spread:
            sizes = [x.buffer.dtype.itemsize for x in kernels.pointers_of(action).values()]
            table = np.stack([x.starts - x.starts[0] for x in listed], 1) // sizes
            listed.append(Place(CONSTANTS, np.array([self.constants.add(table)]), ()))
        return KernelStep(action, invocation, listed, invocation.programs * side_by_side)

    def _place(self, pointer: Pointer, frame: _Frame) -> Place:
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
        return Place(base, np.full_like(frame.arena.starts, start + offset), still)

    def _loop(self, repeat: Repeat, outer: _Frame) -> LoopStep:
        spec: Loop = repeat.call.node.attr
        together = _side_by_side(repeat, len(outer.arena.starts))
        counts = tuple(length // part for length, part in zip(spec.counts, together, strict=True))
        digits = np.indices(together).reshape(len(together), math.prod(together)).T

        def inside(place: Place, strides: Sequence[int]) -> Place:
            moves = np.array(strides, np.int64) * together
            starts = (place.starts[:, None] + digits @ np.array(strides, np.int64)).ravel()
            if spec.reverse:
                starts, moves = starts + (np.array(counts) - 1) @ moves, -moves
            return Place(place.base, starts, (*place.moves, *moves.tolist()))

        still = [0] * len(counts)
        arguments = {
            n: inside(self._place(pointer, outer), strides or still)
            for n, (pointer, strides) in enumerate(_operands(repeat))
        }
        arena, free = inside(self._place(Pointer(repeat.frame, 0), outer), still), outer.free
        if len(digits) > 1:
            size = aligned(repeat.frame.bytes)
            arena = Place(
                ARENA, free + size * np.arange(len(arena.starts)), (0,) * len(arena.moves)
            )
            free += size * len(arena.starts)
            self.arena_bytes = max(self.arena_bytes, free)
        return LoopStep(repeat, counts, self._steps(_Frame(repeat.body, arguments, arena, free)))


def _operands(repeat: Repeat) -> Iterator[tuple[Pointer, list[int]]]:
    """Each argument of the body, and the bytes that it moves along the loop's axes, if it does."""
    node, operands, targets = repeat.call
    spec: Loop = node.attr
    for n, (buffer, layout) in enumerate(operands):
        strides = layout.strides[: len(spec.counts) * spec.is_sliced(n)]
        yield Pointer(buffer, layout.offset), [x * buffer.dtype.itemsize for x in strides]
    for buffer, y in list(zip(targets, spec.body.outputs, strict=True))[spec.carried :]:
        strides = contiguous(spec.counts + y.shape)[: len(spec.counts)]
        yield Pointer(buffer, 0), [x * buffer.dtype.itemsize for x in strides]


def _side_by_side(repeat: Repeat, already: int) -> tuple[int, ...]:
    """For each axis of a loop, how many of its iterations run together."""
    spec: Loop = repeat.call.node.attr
    room = min(_SIDE_BY_SIDE_BYTES // max(repeat.frame.bytes, 1), _MOST_SIDE_BY_SIDE) // already
    if spec.carried or any(isinstance(x, Routine) for x in _all_actions(repeat.body)):
        room = 1
    parts = []
    for length in reversed(spec.counts):
        parts.append(next((n for n in range(min(room, length), 0, -1) if length % n == 0), 1))
        room //= parts[-1]
    return tuple(parts[::-1])


def _all_actions(plan: Plan) -> Iterator[Action]:
    for action in plan.actions:
        yield action
        if isinstance(action, Repeat):
            yield from _all_actions(action.body)


def _sizes(plan: Plan) -> Iterator[int]:
    """Whatever a kernel may have to count up to."""
    yield 0
    for action in _all_actions(plan):
        yield from (buffer.size for buffer in action.buffers)
        if isinstance(action, Launch):
            yield action.rows * action.width


def _suits_library(launch: Launch) -> bool:
    """PyTorch has no negative strides, and on CPUs no float32 result of 16-bit operands."""
    if not (product := launch.product) or not launch.stores_product_only:
        return False
    strides = (*product.left.layout.strides, *product.right.layout.strides)
    return min(strides) >= 0 and product.left.buffer.dtype not in dtypes.HALF_FLOATS


def flattened(
    steps: Sequence[Step], repeats: int = 1
) -> Iterator[tuple[KernelStep | LibraryStep, int]]:
    """Each launch, and how often a run makes it."""
    for step in steps:
        if isinstance(step, LoopStep):
            yield from flattened(step.steps, repeats * math.prod(step.counts))
        else:
            yield step, repeats
