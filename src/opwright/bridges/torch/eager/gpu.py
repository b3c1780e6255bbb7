"""Runs an operation in the memory of a GPU's tensors, on the current stream and with no wait."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.bridges.torch.eager import memory
from opwright.compiler.loops import status
from opwright.runtime import devices
from opwright.runtime.operation import Operation
from opwright.targets.device import Allocation

Tensors = Sequence[torch.Tensor]

_ADDRESS = torch.Tensor.data_ptr


def is_number(x: torch.Tensor) -> bool:
    return x.is_cpu and not x.ndim


def runner(
    name: str, operation: Operation, tensors: Tensors
) -> Callable[[Tensors], tuple[torch.Tensor, ...]]:
    """For tensors with these strides. Each is on the device, or is a number on the CPU."""
    device: Any = devices.opened(name)
    program = operation.program_on(device, tuple([x.stride() for x in tensors]))
    numbers = [(n, ctypes.c_char * x.itemsize) for n, x in enumerate(tensors) if is_number(x)]
    layouts = [(shape, steps, memory.TO_TORCH[dtype]) for shape, dtype, steps in operation.layouts]
    empty, is_selected = device.empty_strided, device.is_selected

    def checked(owners: list[Any], addresses: list[int]) -> None:
        """We never see the host read these results, so a bad index ends as in PyTorch's kernels."""
        words = torch.zeros(status.WORDS, dtype=torch.int64, device=device.memory)
        program.queue(owners, addresses, Allocation(words, words.data_ptr()))
        has_passed = words[status.FAILED_CHECK] == 0
        torch._assert_async(has_passed, "An index given to an Opwright op is out of range.")

    def run(given: Tensors) -> tuple[torch.Tensor, ...]:
        if not is_selected():
            with device.selected():
                return run(given)
        outputs = tuple([empty(*layout) for layout in layouts])
        owners = [*given, *outputs]
        addresses = list(map(_ADDRESS, owners))
        for n, bits in numbers:
            owners[n], addresses[n] = device.number(bits.from_address(addresses[n]).raw)
        queue(owners, addresses)
        return outputs

    queue = checked if program.checks else program.queue
    return run
