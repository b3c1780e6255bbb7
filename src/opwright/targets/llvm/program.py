"""A plan, ready to run on the CPU with one native call."""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from opwright.compiler.graph.records import collected
from opwright.compiler.loops import status
from opwright.compiler.loops.vectors import LINE_BYTES
from opwright.compiler.schedule.memory import aligned
from opwright.compiler.schedule.plan import Plan
from opwright.ir.strides import check_size
from opwright.targets.llvm import abi, interrupts, routines, team
from opwright.targets.llvm.allocator import aligned_bytes
from opwright.targets.llvm.tables import Table, make_step, retry_from, table_of, with_stamps
from opwright.targets.recording import observer
from opwright.targets.reference.evaluator import out_of_bounds

_HUGE_PAGE = 1 << 21
_pack_job = struct.Struct(f"{8 + abi.FIRST_ARGUMENT_BASE}Q").pack
_NO_CALL: tuple[object, bytes, Table | None] = None, b"", None
"""A call for one thread differs from the last in its workspace's memory only by its arrays."""


class _Workspace:
    """The status words, arena and scratch memory of one run. Later runs reuse it."""

    def __init__(self) -> None:
        self.team, self.is_complete = team.Team(), ctypes.c_int64()
        self.reserve(0)

    def reserve(self, size: int) -> None:
        # NumPy asks for huge pages for a block like this. On small ones, packed panels fall
        # unevenly on the cache's sets, and a matmul can lose a third of its speed.
        size = -(-size // _HUGE_PAGE) * _HUGE_PAGE + _HUGE_PAGE
        self.words = aligned_bytes(size, _HUGE_PAGE).view(np.int64)
        self.words[: status.REFUSED_VALUES] = 0
        self.size, self.address, self.identity = size, self.words.ctypes.data, object()

    def grow(self, size: int, *, keep_arena: bool) -> None:
        old = self.words
        self.reserve(size)
        if keep_arena:
            self.words[: old.size] = old


_idle: list[_Workspace] = []
"""Runs overlap on several threads, or when a signal's handler calls an op."""


class Program:
    def __init__(self, plan: Plan) -> None:
        check_size(plan.arena_bytes)
        self.plan = plan
        self._arena_start = aligned(
            8 * min(status.REFUSED_VALUES + 1 + len(plan.checks), status.WORDS)
        )
        self._scratch_start = self._arena_start + plan.arena_bytes
        self._make_table(streams=True)
        self._pack_bases = struct.Struct(f"{len(set(plan.arguments.values()))}Q").pack
        self._driver, self._steps = team.driver(), len(plan.actions)

    def _make_table(self, *, streams: bool) -> None:
        plan, cores = self.plan, team.cores()
        steps = [
            make_step(plan, x, retry_from(plan, n) is None, cores, streams)
            for n, x in enumerate(plan.actions)
        ]
        self._table, self._last = table_of(steps), _NO_CALL
        bases = {base - abi.FIRST_ARGUMENT_BASE for step in steps for base in step.aligned_bases}
        self._aligned_arguments = [n for n in bases if n >= 0]

    def run(self, addresses: Sequence[int], openmp: team.OpenMP | None = None) -> None:
        """`addresses` are those of the inputs and then of the outputs."""
        if self.plan.records:
            with collected(self.plan.records) as extra:
                self._run([*addresses, *extra], openmp)
        else:
            self._run(addresses, openmp)

    def _run(self, addresses: Sequence[int], openmp: team.OpenMP | None) -> None:
        try:
            space = _idle.pop()
        except IndexError:
            space = _Workspace()
        space.is_complete.value = False
        try:
            memory, start, _ = self._last
            if memory is space.identity and not observer.recording:
                stopped = self._driver(start + self._pack_bases(*addresses))
            else:
                stopped = self._launch(space, 0, addresses, openmp)
            while stopped < self._steps:
                stopped = self._launch(space, self._recover(space, stopped), addresses, openmp)
        except BaseException as error:
            if not space.is_complete:
                raise  # The workspace is dropped, as its status words may be set.
            interrupts.postpone(error)
        _idle.append(space)

    def _launch(
        self, space: _Workspace, first: int, addresses: Sequence[int], openmp: team.OpenMP | None
    ) -> int:
        for n in self._aligned_arguments:
            if addresses[n] % LINE_BYTES:  # Memory from another library's allocator.
                self._make_table(streams=False)
                break
        launch = self._launch_timed if observer.recording else self._launch_table
        return launch(space, self._table, first, addresses, openmp)

    def _launch_table(
        self,
        space: _Workspace,
        table: Table,
        first: int,
        addresses: Sequence[int],
        openmp: team.OpenMP | None,
        steps_per_action: int = 1,
    ) -> int:
        """Runs the steps from `first` on, and returns the one at which the driver stopped."""
        members = team.size(openmp) if table.shared else 1
        if (size := self._scratch_start + members * table.scratch_bytes) > space.size:
            space.grow(size, keep_arena=first > 0)
        base, committed = space.address, steps_per_action * self.plan.first_update
        job = _pack_job(
            *(table.address, first, len(table.words)),
            *(base + self._scratch_start, table.scratch_bytes, members),
            first if first > committed else committed,
            ctypes.addressof(space.is_complete),
            *(base, 0, base + self._arena_start),
        )
        if table is self._table and not (first or table.shared or self._aligned_arguments):
            self._last = space.identity, space.team.head + job, table
        return team.run(job + self._pack_bases(*addresses), members, space.team, openmp)

    def _launch_timed(
        self,
        space: _Workspace,
        table: Table,
        first: int,
        addresses: Sequence[int],
        openmp: team.OpenMP | None,
    ) -> int:
        timed, stamps = with_stamps(table)
        stopped = self._launch_table(space, timed, 2 * first, addresses, openmp, 2) // 2
        used = self._scratch_start + team.size(openmp) * table.scratch_bytes
        assert observer.recording
        observer.recording.ran(self.plan.actions[first:stopped], stamps[first : stopped + 1], used)
        return stopped

    def _recover(self, space: _Workspace, stopped: int) -> int:
        """Raises for a bad index. After a NaN, guards that step, and says where to go on."""
        words = space.words
        saw_nan, check = int(words[status.SAW_NAN]), int(words[status.FAILED_CHECK])
        words[: status.REFUSED_VALUES] = 0
        if check == abi.FAILED_ROUTINE:
            raise routines.failures.pop() if routines.failures else KeyboardInterrupt
        if not saw_nan:
            raise out_of_bounds(
                self.plan.checks[check - 1], int(words[status.word_of_check(check)])
            )
        steps = list(self._table.steps)
        steps[stopped] = make_step(self.plan, self.plan.actions[stopped], True, team.cores())
        self._table, self._last = table_of(steps), _NO_CALL
        return retry_from(self.plan, stopped) or 0
