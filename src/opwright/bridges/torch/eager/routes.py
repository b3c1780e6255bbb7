"""Where an operation on PyTorch tensors runs: in our CPU kernels, our GPU kernels, or ATen's."""

import functools
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from opwright.bridges.torch.eager import gpu, memory, portable
from opwright.errors import NoCompilerError, TraceError
from opwright.ir.dtypes import uint64
from opwright.runtime import devices
from opwright.runtime.context import current
from opwright.runtime.operation import Operation

Tensors = Sequence[torch.Tensor]


class _Triton:
    """Whether it can launch our kernels. Once it cannot, it is not asked again."""

    @functools.cached_property
    def works(self) -> bool:
        if importlib.util.find_spec("triton") is None:
            self.give_up("Triton is not installed.")
            return False
        return True

    def give_up(self, cause: str) -> None:
        self.works = False
        warnings.warn(f"Ops on a GPU run unfused, as PyTorch's own. {cause}", stacklevel=1)


_triton = _Triton()


def run(
    operation: Operation, tensors: Tensors, plain: bool | None = None
) -> tuple[torch.Tensor, ...]:
    """`plain` says whether all are ordinary tensors of the CPU, if the caller knows."""
    if current.portable:
        return portable.run(operation, tensors)
    if all(map(memory.is_plain, tensors)) if plain is None else plain:
        return memory.run(operation, tensors)
    if name := gpu_of(tensors):
        try:
            return on_device(name, operation, tensors)
        except NoCompilerError as error:
            _triton.give_up(error.message)
    return portable.run(operation, tensors)


def gpu_of(tensors: Tensors) -> str | None:
    """The device on which our kernels can take these tensors."""
    place = portable.device_of(tensors)
    is_ours = place.type == "cuda" and all(map(memory.is_in_memory, tensors)) and _triton.works
    return str(place) if is_ours else None


def on_device(name: str, operation: Operation, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    device: Any = devices.opened(name)
    if device.is_capturing() and any(
        x.is_cpu and x.dtype == torch.int64 and dtype == uint64
        for x, (_, dtype) in zip(tensors, operation.inputs, strict=True)
    ):
        raise TraceError("A CUDA graph would repeat these random draws. Pass key= a CUDA tensor.")
    inputs = [
        x if gpu.is_number(x) else x.to(device.memory, non_blocking=True)
        for x in map(memory.readable, tensors)
    ]
    return gpu.runner(name, operation, inputs)(inputs)
