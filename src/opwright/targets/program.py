"""A graph, ready to run on a device. The host only queues work, and never waits for it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opwright.compiler.graph.records import deliver
from opwright.compiler.loops.schedule import ALIGNMENT
from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.schedule.plan import Plan, Routine
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph
from opwright.ir.node import Shape
from opwright.ir.strides import Strides, contiguous
from opwright.targets.device import Allocation, Device, DeviceArray
from opwright.targets.recording import Recording, now, observer
from opwright.targets.steps import KernelStep, LibraryStep, Planned, Step, Steps, flattened


class _Loaded:
    """Steps whose kernels are compiled, and whose constants are on the device."""

    def __init__(self, steps: Steps, device: Device) -> None:
        self.steps = steps
        # Another stream may be the next to read them.
        self.constants = device.upload(steps.constants.packed(), wait=True)
        kernels = [step for step, _ in flattened(steps.steps) if isinstance(step, KernelStep)]
        self.launchers = dict(zip(map(id, kernels), device.compile(kernels), strict=True))


class Program:
    def __init__(
        self, graph: Graph, plan: Plan, strides: Sequence[Strides], device: Device
    ) -> None:
        self.planned, self.device = Planned(graph, plan, strides, device.target), device
        self.plan, self.checks = self.planned.plan, self.planned.plan.checks
        self._loaded: dict[tuple[str, frozenset[int]], _Loaded] = {}

    def loaded(self, arrays: Sequence[DeviceArray]) -> _Loaded:
        misaligned = frozenset([n for n, x in enumerate(arrays) if x.address % ALIGNMENT])
        if (key := (self.device.matmul_precision(), misaligned)) not in self._loaded:
            self._loaded[key] = _Loaded(Steps(self.planned, *key), self.device)
        return self._loaded[key]

    def run(self, arrays: Sequence[DeviceArray], status: Allocation | None = None) -> None:
        """`arrays` are the inputs and then the outputs. `status` replaces the device's own."""
        device, records = self.device, self.plan.records
        extra = [DeviceArray.empty(device, *form) for _, forms in records for form in forms]
        with device.selected():
            loaded = self.loaded(arrays)
            # Taken anew for each run, so that no two streams ever share it.
            arena, live = device.allocate(loaded.steps.arena_bytes), loaded.constants
            if loaded.steps.live.size:
                live = device.upload(loaded.steps.live.packed())
            bases = [loaded.constants, live, arena, *(x.memory for x in (*arrays, *extra))]
            run = _Run(loaded, device, bases, status or device.status)
            if observer.recording:
                run.timed(observer.recording)
            else:
                run.steps(loaded.steps.steps, ())
        device.runs_checks |= bool(self.plan.checks) and status is None
        if records:
            deliver(records, [x.to_numpy() for x in extra])


class _Run(NamedTuple):
    loaded: _Loaded
    device: Device
    bases: list[Allocation]
    status: Allocation

    def steps(self, steps: Sequence[Step], counters: tuple[int, ...]) -> None:
        for step in steps:
            if isinstance(step, KernelStep):
                bases, owners, addresses = self.bases, [self.status.owner], [self.status.address]
                for location in step.locations:
                    owners.append(bases[location.base].owner)
                    addresses.append(bases[location.base].address + location.offset(counters))
                self.loaded.launchers[id(step)](owners, addresses)
            elif isinstance(step, LibraryStep):
                arrays = [
                    DeviceArray(
                        self.device,
                        self.bases[x.base].owner,
                        self.bases[x.base].address + x.offset(counters),
                        *form,
                    )
                    for x, form in zip(step.locations, _forms(step.action), strict=True)
                ]
                self.device.call_library(step.action, arrays)
            else:
                for index in itertools.product(*map(range, step.counts)):
                    self.steps(step.steps, (*counters, *index))

    def timed(self, recording: Recording) -> None:
        """Waits for the device, to read its events."""
        steps, device = self.loaded.steps, self.device
        started, marks = now(), [device.mark()]
        for step in steps.steps:
            places = (f"{origin.file}:{origin.line}" for origin in step.action.origins[:1])
            with device.named_range(
                " ".join(["opwright", *places]).replace("{", "").replace("}", "")
            ):
                self.steps([step], ())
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
