"""Sends every program to the GPU target, so that tests written for the CPU check that too."""

import ctypes
import math
import os

import numpy as np
import torch

from opwright.ir.strides import contiguous
from opwright.runtime import devices
from opwright.runtime.context import current
from opwright.runtime.operation import Operation
from opwright.targets.triton.memory import DeviceArray

DEVICE = os.environ.get("OPWRIGHT_TEST_DEVICE", "triton-cpu")
"""`make gpu-check` names a real GPU."""
_on_cpu = Operation.program


class Redirected:
    """Runs on the caller's own bytes, strides and alignment: on a GPU, on a copy of them."""

    def __init__(self, operation, strides):
        self.device, self.operation, self.strides = (
            devices.gpu(devices.named(DEVICE)),
            operation,
            strides,
        )

    def run(self, addresses, openmp=None):
        graph, device = self.operation.graph, self.device
        forms = [
            (x.shape, x.dtype, steps) for x, steps in zip(graph.inputs, self.strides, strict=True)
        ]
        forms += [(*form, contiguous(form[0])) for form in self.operation.outputs]
        theirs, arrays = [], []
        for address, form in zip(addresses, forms, strict=True):
            low, high = (
                DeviceArray(device, None, address, *form).span if math.prod(form[0]) else (0, 0)
            )
            low -= low % 16
            theirs.append(
                torch.from_numpy(
                    np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low))
                )
                if high
                else torch.empty(0)
            )
            owner = theirs[-1].to(device.memory)
            arrays.append(
                DeviceArray(device, owner, owner.data_ptr() + (address - low) * bool(high), *form)
            )
        self.operation.program_on(device, self.strides).run(arrays)
        for n in (*graph.updates, *range(len(graph.inputs), len(arrays))):
            if arrays[n].owner is not theirs[n]:
                theirs[n].copy_(arrays[n].owner)
        device.raise_failures()


def redirect(monkeypatch):
    def program(operation, strides):
        is_evaluated = current.debugging or current.portable
        return _on_cpu(operation, strides) if is_evaluated else Redirected(operation, strides)

    monkeypatch.setattr(Operation, "program", program)
