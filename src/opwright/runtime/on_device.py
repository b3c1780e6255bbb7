"""An operation on a GPU or in Triton's interpreter. Importing this loads Triton and PyTorch."""

from collections.abc import Container, Sequence
from functools import cached_property

import numpy as np
import torch

from opwright.ir.graph import Graph
from opwright.ir.strides import Strides, contiguous
from opwright.runtime.context import current
from opwright.runtime.debug import EvaluatedProgram
from opwright.targets.triton.device import Device
from opwright.targets.triton.memory import DeviceArray
from opwright.targets.triton.program import Program
from opwright.targets.triton.replay import Replayer


class DeviceProgram:
    def __init__(self, graph: Graph, strides: Sequence[Strides], device: Device) -> None:
        self._graph, self._program = graph, Program(graph, strides, device)
        self.checks = self._program.checks

    def run(self, arrays: Sequence[DeviceArray], status: torch.Tensor | None = None) -> None:
        if current.debugging or current.portable:
            self._evaluate(arrays)
        else:
            self._program.run(arrays, status)

    def replay(self, arrays: Sequence[DeviceArray], fresh: Container[int]) -> None:
        if current.debugging or current.portable:
            self._evaluate(arrays)
        else:
            self._replayer.run(arrays, fresh)

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self._program, self._graph)

    def _evaluate(self, arrays: Sequence[DeviceArray]) -> None:
        """Op by op in NumPy, on copies."""
        graph, count = self._graph, len(self._graph.inputs)
        copies = [np.array(x.to_numpy(), order="C") for x in arrays[:count]]
        copies += [np.empty(x.shape, x.dtype) for x in arrays[count:]]
        program = EvaluatedProgram(graph, [contiguous(x.shape) for x in graph.inputs])
        program.run([x.ctypes.data for x in copies])
        for n in (*graph.updates, *range(count, len(arrays))):
            arrays[n].overwrite(DeviceArray.uploaded(arrays[n].device, copies[n]))
