"""A plan, ready to run on the CPU with one native call."""

import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.kernel import Pointer
from opwright.compiler.memory import aligned
from opwright.compiler.plan import Plan
from opwright.targets.cpu import abi, team
from opwright.targets.cpu.allocator import aligned_bytes
from opwright.targets.cpu.steps import Step, make_step
from opwright.targets.evaluator import out_of_bounds

_HUGE_PAGE = 1 << 21


class _Workspace(threading.local):
    """Each Python thread's status words, arena and scratch memory, shared by all programs."""

    def __init__(self) -> None:
        self.reserve(0)

    def reserve(self, size: int) -> None:
        # NumPy asks for huge pages for a block like this. On small ones, packed panels fall
        # unevenly on the cache's sets, and a matmul can lose a third of its speed.
        size = -(-size // _HUGE_PAGE) * _HUGE_PAGE + _HUGE_PAGE
        self.words = aligned_bytes(size, _HUGE_PAGE).view(np.int64)
        self.words[: abi.FAILED_CHECK + 1] = 0
        self.size, self.address = size, self.words.ctypes.data


_workspace = _Workspace()


class _Table(NamedTuple):
    steps: Sequence[Step]
    words: NDArray[np.int64]
    address: int
    scratch_bytes: int
    shared: bool


def _table(steps: Sequence[Step]) -> _Table:
    words = np.array([step.words for step in steps], np.int64)
    scratch_bytes = max((step.scratch_bytes for step in steps), default=0)
    return _Table(steps, words, words.ctypes.data, scratch_bytes, any(x.shared for x in steps))


class Program:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._arena_start = aligned(8 * (abi.FAILED_CHECK + 1 + len(plan.checks)))
        self._scratch_start = self._arena_start + plan.arena_bytes
        self._table = _table([make_step(x, self._locate, guarded=False) for x in plan.launches])
        bases = abi.FIRST_ARGUMENT_BASE + len(set(plan.arguments.values()))
        self._pack_job = struct.Struct(f"{6 + bases}Q").pack

    def run(self, addresses: Sequence[int], openmp: team.OpenMP | None = None) -> None:
        """`addresses` are those of the inputs and then of the outputs."""
        workspace, first = _workspace, 0
        while True:
            table = self._table
            members = team.size(openmp) if table.shared else 1
            if (size := self._scratch_start + members * table.scratch_bytes) > workspace.size:
                self._grow(size, keep_arena=first > 0)
            base, count = workspace.address, len(table.steps)
            scratch = (base + self._scratch_start, table.scratch_bytes)
            job = self._pack_job(
                table.address, first, count, *scratch, members, base, 0, *addresses
            )
            try:
                first = team.run(job, members, openmp)
                if first == count:
                    return
                self._recover(first)
            except BaseException:
                # An interrupt may arrive before the status is read. It must not outlive this run.
                workspace.words[: abi.FAILED_CHECK + 1] = 0
                raise

    def _grow(self, size: int, *, keep_arena: bool) -> None:
        old = _workspace.words
        _workspace.reserve(size)
        if keep_arena:
            _workspace.words[: old.size] = old

    def _recover(self, stopped: int) -> None:
        """Raises for a bad index. After a NaN, switches that step to its guarded kernel."""
        words = _workspace.words
        saw_nan, check = int(words[abi.SAW_NAN]), int(words[abi.FAILED_CHECK])
        words[: abi.FAILED_CHECK + 1] = 0
        if not saw_nan:
            raise out_of_bounds(self.plan.checks[check - 1], int(words[abi.FAILED_CHECK + check]))
        steps = list(self._table.steps)
        steps[stopped] = make_step(self.plan.launches[stopped], self._locate, guarded=True)
        self._table = _table(steps)

    def _locate(self, pointer: Pointer) -> tuple[int, int]:
        buffer = pointer.buffer
        offset = pointer.offset * buffer.dtype.itemsize
        if buffer in self.plan.arguments:
            return abi.FIRST_ARGUMENT_BASE + self.plan.arguments[buffer], offset
        if buffer.constant is not None:
            return abi.ABSOLUTE_BASE, buffer.constant.ctypes.data + offset
        return abi.WORKSPACE_BASE, self._arena_start + self.plan.temporaries[buffer] + offset
