"""Sends every program to another target, so that tests written for the CPU check that too."""

import ctypes
import functools
import os

import numpy as np
import torch

from opwright.compiler.loops.verifier import verify
from opwright.ir import ops
from opwright.ir.loops import all_nodes
from opwright.ir.strides import contiguous
from opwright.runtime import devices
from opwright.runtime.context import current
from opwright.runtime.operation import Operation
from opwright.targets.device import Allocation, Device, DeviceArray
from opwright.targets.reference.interpreter import Pointer, interpret
from opwright.targets.triton.target import Triton

DEVICE = os.environ.get("OPWRIGHT_TEST_DEVICE", "triton-cpu")
"""Triton's. `make gpu-check` names a real GPU."""
_on_cpu = Operation.program


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Unprinted(Triton):
    """It has Triton's schedules, and keeps each function as it is."""

    def source(self, function):
        verify(function)
        return super().source(function)._replace(text=function)

    def render(self, function):
        return ""

    def leaves_to_library(self, launch):
        return False


class Interpreter(Device):
    """The loop IR's."""

    def allocate(self, size):
        owner = np.full(size + -size % 16, 0xFF, np.uint8)
        return Allocation(owner, owner.ctypes.data)

    def write(self, memory, data, *, wait):
        bytes_at(memory.address, data.size)[:] = data

    def read(self, memory, size):
        return bytes_at(memory.address, size).copy()

    def compile(self, steps):
        def launch(step, owners, addresses):
            memories = {
                x.name: Pointer(owner.view(x.dtype), (at - owner.ctypes.data) // x.dtype.itemsize)
                for x, owner, at in zip(step.source.memories, owners, addresses, strict=True)
            }
            names = (x.name for x in step.source.arguments)
            interpret(step.source.text, memories, dict(zip(names, step.values, strict=True)))

        return [functools.partial(launch, step) for step in steps]


@functools.cache
def device_of(target):
    if target == "interpreter":
        return Interpreter(target, Unprinted())
    return devices.opened(devices.named(DEVICE if target == "triton" else target))


class Redirected:
    """Runs on the caller's own bytes, strides and alignment, or on a device's copy of them."""

    atomic_runs = 0
    """Of graphs with a scatter on OpenCL, whose threads add its terms in any order."""

    def __init__(self, device, operation, strides):
        self.device, self.operation, self.strides = device, operation, strides

    def _brought(self, stretch):
        data = bytes_at(stretch.address, *stretch.shape)
        if self.device.name == "triton-cpu" and data.size:
            lead = stretch.address % 16
            return torch.from_numpy(
                bytes_at(stretch.address - lead, data.size + lead)
            ), stretch.address
        owner, start = self.device.allocate(data.size + 16)
        self.device.write(
            memory := Allocation(owner, start + stretch.address % 16), data, wait=True
        )
        return memory

    def run(self, addresses, openmp=None):
        graph, device = self.operation.graph, self.device
        if device.name.startswith("opencl"):
            Redirected.atomic_runs += any(x.op is ops.SCATTER_ADD for x in all_nodes(graph))
        pairs = zip(graph.inputs, self.strides, strict=True)
        forms = [(x.shape, x.dtype, steps) for x, steps in pairs]
        forms += [(*form, contiguous(form[0])) for form in self.operation.outputs]
        theirs, arrays = [], []
        for address, form in zip(addresses, forms, strict=True):
            theirs.append(stretch := DeviceArray(device, None, address, *form).stretch)
            owner, start = self._brought(stretch)
            arrays.append(DeviceArray(device, owner, start + address - stretch.address, *form))
        self.operation.program_on(device, self.strides).run(arrays)
        for n in (*graph.updates, *range(len(graph.inputs), len(arrays))):
            if arrays[n].stretch.address != theirs[n].address:
                bytes_at(theirs[n].address, *theirs[n].shape)[:] = arrays[n].on_host()[0]
        device.raise_failures()


def redirect(monkeypatch, target):
    """`target` is "triton", "opencl" or "interpreter"."""

    def program(operation, strides):
        if current.debugging or current.portable:
            return _on_cpu(operation, strides)
        return Redirected(device_of(target), operation, strides)

    monkeypatch.setattr(Operation, "program", program)
