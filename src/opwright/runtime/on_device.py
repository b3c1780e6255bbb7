"""An operation on a device other than the CPU."""

from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from opwright.compiler.schedule.plan import Plan
from opwright.ir.graph import Graph
from opwright.ir.strides import Strides, contiguous
from opwright.runtime.context import current
from opwright.runtime.debug import EvaluatedProgram
from opwright.targets.device import Allocation, Device, DeviceArray, memories
from opwright.targets.program import Program
from opwright.targets.replay import Replayer


class DeviceProgram:
    def __init__(
        self, graph: Graph, plan: Plan, strides: Sequence[Strides], device: Device
    ) -> None:
        self._graph, self._program = graph, Program(graph, plan, strides, device)
        self.checks, self._strides = self._program.checks, strides

    def run(self, arrays: Sequence[DeviceArray]) -> None:
        """`arrays` are the inputs and then the outputs."""
        with self._program.device.selected():
            self.queue(*memories(arrays))

    def queue(
        self, owners: list[Any], addresses: list[int], status: Allocation | None = None
    ) -> None:
        """`run`, for a caller who has selected the device. `status` replaces the device's own."""
        if current.debugging or current.portable:
            self._evaluate(self._arrays(owners, addresses))
        else:
            self._program.queue(owners, addresses, status)

    def replay(self, arrays: Sequence[DeviceArray], fresh: Container[int]) -> None:
        if current.debugging or current.portable:
            self._evaluate(arrays)
        else:
            self._replayer.run(arrays, fresh)

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self._program, self._graph)

    def _arrays(self, owners: list[Any], addresses: list[int]) -> list[DeviceArray]:
        graph, device = self._graph, self._program.device
        strides = [*self._strides, *(contiguous(y.shape) for y in graph.outputs)]
        found = zip(owners, addresses, (*graph.inputs, *graph.outputs), strides, strict=True)
        return [DeviceArray(device, x, at, y.shape, y.dtype, steps) for x, at, y, steps in found]

    def _evaluate(self, arrays: Sequence[DeviceArray]) -> None:
        """Op by op in NumPy, on copies."""
        graph, count = self._graph, len(self._graph.inputs)
        copies = [np.array(x.to_numpy(), order="C") for x in arrays[:count]]
        copies += [np.empty(x.shape, x.dtype) for x in arrays[count:]]
        program = EvaluatedProgram(graph, [contiguous(x.shape) for x in graph.inputs])
        program.run([x.ctypes.data for x in copies])
        for n in (*graph.updates, *range(count, len(arrays))):
            arrays[n].device.overwrite(arrays[n], copies[n])
