"""A plan: the launches, library calls and loops that run a graph, and where their buffers lie."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from opwright.compiler.graph.records import Record
from opwright.compiler.schedule.kernel import Action, Launch, Pointer, start_of
from opwright.compiler.schedule.statements import Buffer, Call
from opwright.ir import ops
from opwright.ir.build import Bounds
from opwright.ir.graph import ordered
from opwright.ir.loops import Loop, TileLoop


@dataclass
class Plan:
    actions: list[Action]
    arguments: dict[Buffer, int]
    """Buffers that the caller supplies, by position: the inputs, the outputs, then the records."""
    checks: list[Bounds]
    """The index checks of the whole program, which `FAULT` numbers from 1."""
    first_update: int
    """The actions before this one change no state, so a run may be abandoned among them."""
    temporaries: dict[Buffer, int] = field(default_factory=dict)
    """Offsets in the arena."""
    arena_bytes: int = 0
    records: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why wide values are stored, and which loops skip tiles."""


@dataclass
class Routine(Action):
    """A call to the target's library."""

    call: Call

    @property
    def buffers(self) -> list[Buffer]:
        return [*(operand.buffer for operand in self.call.operands), *self.call.targets]

    @property
    def pointers(self) -> tuple[Pointer, Pointer]:
        """Its operand and its result, which are contiguous."""
        return start_of(self.call.operands[0]), Pointer(self.call.targets[0], 0)


@dataclass
class TileLaunch(Action):
    """A loop over tiles as one kernel, with an array for each operand and each result."""

    call: Call

    @property
    def buffers(self) -> list[Buffer]:
        return [pointer.buffer for pointer in self.named_pointers().values()]

    @property
    def products(self) -> int:
        return sum(x.op is ops.MATMUL for x in ordered(self.call.node.attr.body.outputs))

    def named_pointers(self) -> dict[str, Pointer]:
        pairs = zip(self.call.places, self.call.operands, strict=True)
        return {f"s{n}": start_of(view) for n, view in pairs}


@dataclass
class SharedLaunch(Action):
    """Kernels that need nothing of one another, as one."""

    members: list[Launch | TileLaunch]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for member in self.members for buffer in member.buffers]

    @property
    def prefixed(self) -> dict[str, Launch | TileLaunch]:
        """By what the names of their arrays and arguments begin with."""
        return {f"k{n}_": member for n, member in enumerate(self.members)}

    def named_pointers(self) -> dict[str, Pointer]:
        members = self.prefixed.items()
        return {
            start + x: y for start, kernel in members for x, y in kernel.named_pointers().items()
        }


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

    @property
    def skips(self) -> bool:
        return isinstance(spec := self.call.node.attr, TileLoop) and spec.skips

    def arguments(self) -> Iterator[tuple[Pointer, list[int]]]:
        """Each argument of the body, and the bytes that it moves along each axis of the loop."""
        node, operands, targets, _ = self.call
        spec: Loop = node.attr
        axes = len(spec.counts)
        for n, (buffer, (offset, strides)) in enumerate(operands):
            lengths = spec.leading(n) or (1,) * axes
            moves = [strides[axis] if length > 1 else 0 for axis, length in enumerate(lengths)]
            yield Pointer(buffer, offset), [x * buffer.dtype.itemsize for x in moves]
        for n, buffer in enumerate(targets[spec.carried :], spec.carried):
            moves = list(spec.stacked_strides(n)[:axes])
            yield Pointer(buffer, 0), [x * buffer.dtype.itemsize for x in moves]


def all_actions(plan: Plan) -> Iterator[Action]:
    for action in plan.actions:
        yield from action.members if isinstance(action, SharedLaunch) else [action]
        if isinstance(action, Repeat):
            yield from all_actions(action.body)
