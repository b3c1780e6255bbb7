"""A graph, ready to run on a device. The host only queues work, and never waits for it."""

import itertools
import math
from collections.abc import Callable, Sequence
from operator import mul
from typing import Any

import numpy as np

from opwright.compiler.graph.records import deliver
from opwright.compiler.loops.schedule import ALIGNMENT
from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.schedule.plan import Plan, Routine
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph
from opwright.ir.node import Shape
from opwright.ir.strides import Strides, contiguous
from opwright.targets.device import Allocation, Device, DeviceArray, Launcher
from opwright.targets.recording import Recording, now, observer
from opwright.targets.steps import KernelStep, Location, LoopStep, Planned, Step, Steps, flattened

_Starter = Callable[[list[Any], list[int], tuple[int, ...]], None]
"""Queues a step. It takes the owner and the address of each base, and the loops' counters."""
_STATUS = -1
"""The status words follow the other bases."""
_NONE = frozenset[int]()


class Loaded:
    """Steps whose kernels are compiled, and whose constants are on the device."""

    def __init__(self, steps: Steps, device: Device) -> None:
        self.steps, self._device, self.status = steps, device, device.status
        # Another stream may be the next to read them.
        self.constants = device.upload(steps.constants.packed(), wait=True)
        kernels = [step for step, _ in flattened(steps.steps) if isinstance(step, KernelStep)]
        self._launchers = dict(zip(map(id, kernels), device.compile(kernels), strict=True))
        self.starters = [self._starter(step) for step in steps.steps]

    def _starter(self, step: Step) -> _Starter:
        if isinstance(step, LoopStep):
            return _repeating([self._starter(x) for x in step.steps], step.counts)
        if isinstance(step, KernelStep):
            status = Location(_STATUS, np.zeros(1, np.int64), ())
            return _locating(self._launchers[id(step)], [status, *step.locations])
        device, action, forms = self._device, step.action, _forms(step.action)

        def call(owners: list[Any], addresses: list[int]) -> None:
            places = zip(owners, addresses, forms, strict=True)
            device.call_library(action, [DeviceArray(device, x, at, *y) for x, at, y in places])

        return _locating(call, step.locations)


def _locating(launch: Launcher, locations: Sequence[Location]) -> _Starter:
    places = [(x.base, x.offset(())) for x in locations]
    moving = [(n, x.moves) for n, x in enumerate(locations) if any(x.moves)]

    def start(owners: list[Any], bases: list[int], counters: tuple[int, ...]) -> None:
        addresses = [bases[base] + offset for base, offset in places]
        for n, moves in moving:
            addresses[n] += sum(map(mul, counters, moves))
        launch([owners[base] for base, _ in places], addresses)

    return start


def _repeating(body: list[_Starter], counts: tuple[int, ...]) -> _Starter:
    def start(owners: list[Any], bases: list[int], outer: tuple[int, ...]) -> None:
        for index in itertools.product(*map(range, counts)):
            for starter in body:
                starter(owners, bases, outer + index)

    return start


class Program:
    def __init__(
        self, graph: Graph, plan: Plan, strides: Sequence[Strides], device: Device
    ) -> None:
        self.planned, self.device = Planned(graph, plan, strides, device.target), device
        self.plan, self.checks = self.planned.plan, self.planned.plan.checks
        self._loaded: dict[tuple[str, frozenset[int]], Loaded] = {}

    def loaded(self, addresses: Sequence[int]) -> Loaded:
        misaligned = _NONE
        if math.gcd(*addresses) % ALIGNMENT:
            misaligned = frozenset([n for n, x in enumerate(addresses) if x % ALIGNMENT])
        if not (loaded := self._loaded.get(key := (self.device.matmul_precision(), misaligned))):
            loaded = self._loaded[key] = Loaded(Steps(self.planned, *key), self.device)
        return loaded

    def queue(
        self,
        owners: list[Any],
        addresses: list[int],
        status: Allocation | None = None,
        arena: Allocation | None = None,
    ) -> None:
        """Takes the memory of the inputs and then of the outputs. The device must be selected.

        `status` replaces the device's own. A replay, which keeps the program, brings an `arena`.
        """
        device, records, extra = self.device, self.plan.records, []
        if records:
            extra = [DeviceArray.empty(device, *form) for _, forms in records for form in forms]
            owners = owners + [x.owner for x in extra]
            addresses = addresses + [x.address for x in extra]
        loaded = self.loaded(addresses)
        steps, constants = loaded.steps, loaded.constants
        if not arena:
            if device.is_capturing():
                device.in_graphs.add(loaded)
            # Taken anew for each run, so that no two streams ever share it.
            arena = device.allocate(steps.arena_bytes) if steps.arena_bytes else constants
        live = device.upload(steps.live.packed()) if steps.live.size else constants
        if not status:
            status = loaded.status
            if self.checks:
                device.runs_checks = True
        owners = [constants.owner, live.owner, arena.owner, *owners, status.owner]
        bases = [constants.address, live.address, arena.address, *addresses, status.address]
        if observer.recording:
            self._timed(loaded, owners, bases, observer.recording)
        else:
            for start in loaded.starters:
                start(owners, bases, ())
        if records:
            deliver(records, [x.to_numpy() for x in extra])

    def _timed(
        self, loaded: Loaded, owners: list[Any], bases: list[int], recording: Recording
    ) -> None:
        """Waits for the device, to read its events."""
        steps, device = loaded.steps, self.device
        started, marks = now(), [device.mark()]
        for step, start in zip(steps.steps, loaded.starters, strict=True):
            places = (f"{origin.file}:{origin.line}" for origin in step.action.origins[:1])
            with device.named_range(
                " ".join(["opwright", *places]).replace("{", "").replace("}", "")
            ):
                start(owners, bases, ())
            marks.append(device.mark())
        seconds = np.array([device.seconds_between(marks[0], mark) for mark in marks])
        times = started + np.round(seconds * 1e9).astype(np.int64)
        recording.ran([step.action for step in steps.steps], times, steps.arena_bytes, device.name)


def _forms(action: Launch | Routine) -> list[tuple[Shape, DType, Strides]]:
    """Of a library's operands and its result."""
    if isinstance(action, Routine):
        return [
            (x.shape, x.dtype, contiguous(x.shape))
            for x in (*action.call.node.inputs, action.call.node)
        ]
    assert action.product
    left, right, batch, rows, depth, columns, *_ = action.product
    dtype, shape = left.buffer.dtype, (*batch, rows, columns)
    return [
        ((*batch, rows, depth), dtype, left.layout.strides),
        ((*batch, depth, columns), dtype, right.layout.strides),
        (shape, dtype, contiguous(shape)),
    ]
