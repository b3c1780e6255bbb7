"""Where an operation on PyTorch tensors runs: in our CPU kernels, our GPU kernels, or ATen's."""

import functools
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from opwright.bridges.torch.eager import memory, portable
from opwright.compiler.loops import status
from opwright.errors import TraceError
from opwright.ir.dtypes import uint64
from opwright.runtime import devices
from opwright.runtime.context import current
from opwright.runtime.operation import Operation
from opwright.targets.device import Allocation, DeviceArray

Tensors = Sequence[torch.Tensor]


def run(
    operation: Operation, tensors: Tensors, plain: bool | None = None
) -> tuple[torch.Tensor, ...]:
    """`plain` says whether all are ordinary tensors of the CPU, if the caller knows."""
    if current.portable:
        return portable.run(operation, tensors)
    if all(map(memory.is_plain, tensors)) if plain is None else plain:
        return memory.run(operation, tensors)
    place = portable.device_of(tensors)
    if place.type == "cuda" and all(map(memory.is_in_memory, tensors)) and _has_triton():
        return on_device(str(place), operation, tensors)
    return portable.run(operation, tensors)


@functools.cache
def _has_triton() -> bool:
    if not (found := importlib.util.find_spec("triton") is not None):
        warnings.warn("Without Triton, ops on a GPU run unfused, as PyTorch's own.", stacklevel=1)
    return found


def _brought(x: torch.Tensor, place: torch.device) -> torch.Tensor:
    """A number is written by a kernel, which a CUDA graph can hold where it cannot hold a copy."""
    if x.is_cpu and not x.ndim:
        return torch.full((), x.item(), dtype=x.dtype, device=place)
    return memory.readable(x).to(place, non_blocking=True)


def on_device(name: str, operation: Operation, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    """In the tensors' own memory and on the current stream, with no wait for the device."""

    device: Any = devices.opened(name)
    if device.stream() is None and any(
        x.is_cpu and x.dtype == torch.int64 and y.dtype == uint64
        for x, y in zip(tensors, operation.graph.inputs, strict=True)
    ):
        raise TraceError("A CUDA graph would repeat these random draws. Pass key= a CUDA tensor.")
    inputs = [_brought(x, device.memory) for x in tensors]
    outputs = [
        torch.empty(shape, dtype=memory.TO_TORCH[dtype], device=device.memory)
        for shape, dtype in operation.outputs
    ]
    forms = [*((x.shape, x.dtype) for x in operation.graph.inputs), *operation.outputs]
    pairs = zip((*inputs, *outputs), forms, strict=True)
    arrays = [DeviceArray(device, x, x.data_ptr(), *form, x.stride()) for x, form in pairs]
    program = operation.program_on(device, tuple([x.stride() for x in inputs]))
    if not program.checks:
        program.run(arrays)
        return tuple(outputs)
    # We never see the host read these results, so a bad index ends as in PyTorch's own kernels.
    words = torch.zeros(status.WORDS, dtype=torch.int64, device=device.memory)
    program.run(arrays, Allocation(words, words.data_ptr()))
    has_passed = words[status.FAILED_CHECK] == 0
    torch._assert_async(has_passed, "An index given to an Opwright op is out of range.")
    return tuple(outputs)
