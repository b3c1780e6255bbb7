"""A graph, ready to run on a device. The host only queues work, and never waits for it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opwright.compiler.graph.records import deliver
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph
from opwright.ir.node import Shape
from opwright.ir.strides import Strides
from opwright.targets.recording import Recording, now, observer
from opwright.targets.triton import library
from opwright.targets.triton.device import Device
from opwright.targets.triton.memory import DeviceArray
from opwright.targets.triton.planning import Planned
from opwright.targets.triton.steps import KernelStep, LibraryStep, Step, Steps, flattened
from opwright.targets.triton.text import ALIGNMENT


class _Base(NamedTuple):
    owner: torch.Tensor
    address: int


class _Loaded:
    """Steps whose kernels are compiled, and whose constants are on the device."""

    def __init__(self, steps: Steps, device: Device) -> None:
        self.steps = steps
        # Another stream may be the next to read them.
        self.constants = device.upload(steps.constants.packed(), wait=True)
        kernels = (step for step, _ in flattened(steps.steps) if isinstance(step, KernelStep))
        self.launchers = {id(step): device.launcher(step.invocation.source) for step in kernels}


def matmul_precision() -> str:
    """TF32 is used where PyTorch has been asked to use it."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


class Program:
    def __init__(self, graph: Graph, strides: Sequence[Strides], device: Device) -> None:
        self.planned, self.device = Planned(graph, strides), device
        self.plan, self.checks = self.planned.plan, self.planned.plan.checks
        self._loaded: dict[tuple[str, frozenset[int]], _Loaded] = {}

    def loaded(self, arrays: Sequence[DeviceArray]) -> _Loaded:
        misaligned = frozenset([n for n, x in enumerate(arrays) if x.address % ALIGNMENT])
        if (key := (matmul_precision(), misaligned)) not in self._loaded:
            self._loaded[key] = _Loaded(self.planned.steps(*key), self.device)
        return self._loaded[key]

    def run(self, arrays: Sequence[DeviceArray], status: torch.Tensor | None = None) -> None:
        """`arrays` are the inputs and then the outputs. `status` replaces the device's own."""
        device, records = self.device, self.plan.records
        extra = [DeviceArray.empty(device, *form) for _, forms in records for form in forms]
        with device.selected():
            loaded = self.loaded(arrays)
            # Taken anew for each run, so that no two streams ever share it.
            arena, live = device.empty(loaded.steps.arena_bytes), loaded.constants
            if loaded.steps.live.size:
                live = device.upload(loaded.steps.live.packed())
            bases = [_Base(x, x.data_ptr()) for x in (loaded.constants, live, arena)]
            bases += [_Base(x.owner, x.address) for x in (*arrays, *extra)]
            run = _Run(
                loaded, device, bases, (device.status if status is None else status).data_ptr()
            )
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
    bases: list[_Base]
    status: int

    def steps(self, steps: Sequence[Step], counters: tuple[int, ...]) -> None:
        for step in steps:
            if isinstance(step, KernelStep):
                pointers = [self.bases[x.base].address + x.offset(counters) for x in step.places]
                arguments = [self.status, *pointers, *step.invocation.words]
                self.loaded.launchers[id(step)](step.programs, arguments)
            elif isinstance(step, LibraryStep):
                views = [
                    functools.partial(self._view, x.base, x.offset(counters)) for x in step.places
                ]
                with torch.no_grad(), torch.autocast(self.device.memory.type, enabled=False):
                    library.run(step.action, views)
            else:
                for index in itertools.product(*map(range, step.counts)):
                    self.steps(step.steps, (*counters, *index))

    def _view(self, base: int, offset: int, shape: Shape, dtype: DType, strides: Strides) -> Any:
        owner, address = self.bases[base]
        return DeviceArray(self.device, owner, address + offset, shape, dtype, strides).as_torch()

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
