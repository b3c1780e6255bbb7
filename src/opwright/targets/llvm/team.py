"""The threads that run a program: ours, or the OpenMP team of the library that called us.

Two teams would fight: PyTorch's idle workers spin on the very cores that ours need.
"""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import ArgumentError
from opwright.targets.llvm import cache as code_cache
from opwright.targets.llvm.allocator import aligned_bytes
from opwright.targets.llvm.cores import allowed, confine, usable
from opwright.targets.llvm.machine import host
from opwright.targets.llvm.tiling import LONGEST_TASK

MOST_THREADS = 1024
_TEAM_BYTES = 64 * (4 + MOST_THREADS)
_PATIENCE = 5000
"""How long a worker spins for the next job before it sleeps: a few hundred microseconds."""
_SECONDS_FOR_A_TURN = 1
"""After that, a caller does without the workers."""


_pack_head = struct.Struct("3Q").pack


class OpenMP(NamedTuple):
    """The entry points of a runtime that is already loaded."""

    gomp_parallel: int
    thread_number: int
    threads: Callable[[], int]


class _Runtime(NamedTuple):
    run: Callable[[bytes], int]
    help: Any
    call_back: int
    stamp: int
    library: code_cache.MachineCode


_X86 = {
    "pause": "call void @llvm.x86.sse2.pause()",
    "read_mode": """%at = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %at)
        %bits = load i32, ptr %at
        %mode = zext i32 %bits to i64""",
    "write_mode": """%at = alloca i64
        store i64 %mode, ptr %at
        call void @llvm.x86.sse.ldmxcsr(ptr %at)""",
}
_ARM = {
    "pause": "",
    "read_mode": "%mode = call i64 @llvm.aarch64.get.fpcr()",
    "write_mode": "call void @llvm.aarch64.set.fpcr(i64 %mode)",
}
# Neither needs the GIL.
_CLOCK = {
    "clock_declaration": "i32 @PyTime_PerfCounterRaw(ptr)",
    "read_clock": "call i32 @PyTime_PerfCounterRaw(ptr %args)",
}
_CLOCK_BEFORE_3_13 = {
    "clock_declaration": "i64 @_PyTime_GetPerfCounter()",
    "read_clock": """%time = call i64 @_PyTime_GetPerfCounter()
        store i64 %time, ptr %args""",
}


def runtime_source(is_x86: bool) -> str:
    """llvmlite is built for x86-64 and for 64-bit ARM."""
    text = Path(__file__).with_name("driver.ll").read_text(encoding="utf-8")
    return Template(text).substitute(
        _X86 if is_x86 else _ARM,
        **_CLOCK if sys.version_info >= (3, 13) else _CLOCK_BEFORE_3_13,
        give_way="SwitchToThread" if os.name == "nt" else "sched_yield",
        work_between_signals=LONGEST_TASK,
    )


_METH_O = 8
_NAME = ctypes.create_string_buffer(b"run")
_definitions: list[Any] = []
"""Python keeps only the address of a `PyMethodDef`."""


def _built_in(address: int) -> Callable[[bytes], int]:
    _definitions.append((ctypes.c_int64 * 4)(ctypes.addressof(_NAME), address, _METH_O, 0))
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    function: Callable[[bytes], int] = kind(("PyCFunction_NewEx", ctypes.pythonapi))(
        _definitions[-1], None, None
    )
    return function


@cache
def _runtime() -> _Runtime:
    names = ("run", "help", "call_back", "stamp")
    symbols = code_cache.machine_code("runtime", lambda: runtime_source(host().is_x86), names)
    pointer, word = ctypes.c_void_p, ctypes.c_int64
    return _Runtime(
        _built_in(symbols["run"]),
        ctypes.CFUNCTYPE(None, pointer, word, word)(symbols["help"]),
        symbols["call_back"],
        symbols["stamp"],
        symbols,
    )


def driver() -> Callable[[bytes], int]:
    """It takes a team's `head` and a job, and gives the number of the step at which it stopped."""
    return _runtime().run


def call_back_kernel() -> int:
    return _runtime().call_back


def stamp_kernel() -> int:
    return _runtime().stamp


class Team:
    """The memory through which the members of a team talk: `%Team` in `driver.ll`."""

    def __init__(self) -> None:
        self.memory = aligned_bytes(_TEAM_BYTES)
        self.memory.view(np.int64)[:] = 0
        self.address = self.memory.ctypes.data
        self.head = _pack_head(self.address, 0, 0)
        """What precedes a job that needs no OpenMP: see `%Call`."""


class _Pool(Team):
    """Our own workers. They wait natively between close jobs, and on a lock between far ones."""

    def __init__(self) -> None:
        super().__init__()
        self.turn, self.is_running = threading.RLock(), False
        self.alarms: list[threading.Lock] = []

    def run(self, job: bytes, members: int, private: Team) -> int:
        # A signal's handler runs in the middle of a job. It may run ops, or wait for others'.
        if self.turn.acquire(timeout=_SECONDS_FOR_A_TURN):
            try:
                if not self.is_running:
                    return self._lead(job, members)
            finally:
                self.turn.release()
        return _runtime().run(private.head + job)

    def _lead(self, job: bytes, members: int) -> int:
        try:
            self.is_running = True
            while len(self.alarms) < members - 1:
                self.alarms.append(threading.Lock())
                name, args = f"opwright-{len(self.alarms)}", (len(self.alarms), allowed())
                threading.Thread(target=self._serve, args=args, name=name, daemon=True).start()
            for alarm in self.alarms[: members - 1]:
                if alarm.locked():
                    alarm.release()
            return _runtime().run(self.head + job)
        finally:
            self.is_running = False

    def _serve(self, member: int, places: set[int]) -> None:
        confine(places)  # A thread starts out pinned wherever its parent is.
        while self.alarms[member - 1].acquire():
            _runtime().help(self.address, member, _PATIENCE)


_pool = _Pool()
_chosen_threads: int | None = None
_forked = False


def _after_fork() -> None:
    """The child has none of the parent's workers, and would hang inside its OpenMP runtime."""
    global _pool, _forked
    _pool, _forked = _Pool(), True


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_after_fork)


def set_num_threads(n: int) -> None:
    """Sets how many threads run each kernel. Results do not depend on it."""
    global _chosen_threads
    _chosen_threads = _checked(n, "The number of threads")


def _checked(count: object, name: str) -> int:
    if not isinstance(count, int) or not 1 <= count <= MOST_THREADS:
        raise ArgumentError(
            f"{name} must be a whole number from 1 to {MOST_THREADS}, not {count!r}."
        )
    return count


@cache
def cores() -> int:
    return min(usable(), MOST_THREADS)


@cache
def _threads_from_environment() -> int | None:
    if text := os.environ.get("OPWRIGHT_THREADS"):
        return _checked(int(text) if text.isdecimal() else text, "OPWRIGHT_THREADS")
    # The processes that `torchrun` starts on one machine share its cores.
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if neighbours <= 1:
        return None
    # It also sets OMP_NUM_THREADS to 1, unless the user has set it.
    return asked if (asked := _threads_asked_for()) and asked > 1 else max(1, cores() // neighbours)


@cache
def _threads_asked_for() -> int | None:
    """As in PyTorch: MKL's wins, a list counts by its first item, and other text is ignored."""
    for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        text = os.environ.get(name, "").partition(",")[0].strip()
        if text.isdecimal() and int(text):
            return min(int(text), cores())
    return None


def size(openmp: OpenMP | None = None) -> int:
    chosen = _chosen_threads or _threads_from_environment()
    if openmp:
        return chosen or min(openmp.threads(), MOST_THREADS)
    return chosen or _threads_asked_for() or cores()


def run(job: bytes, members: int, private: Team, openmp: OpenMP | None) -> int:
    """Runs a packed `%Job`, and returns the number of the step at which it stopped."""
    if members == 1:
        return _runtime().run(private.head + job)
    if openmp is None or _forked:
        return _pool.run(job, members, private)
    head = _pack_head(private.address, openmp.gomp_parallel, openmp.thread_number)
    return _runtime().run(head + job)
