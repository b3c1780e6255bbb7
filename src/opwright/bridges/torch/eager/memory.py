"""Runs an operation on PyTorch tensors, outside autograd: in place and on PyTorch's own threads."""

import ctypes
import math
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opwright.ir import dtypes
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.runtime import array_libraries
from opwright.runtime.operation import Operation
from opwright.targets.llvm import allocator
from opwright.targets.llvm.team import OpenMP

TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.SUPPORTED}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
_CPU = torch.device("cpu")
_USUAL = (torch.Tensor, torch.nn.Parameter)


def _find_openmp() -> OpenMP | None:
    """A look-up in PyTorch's extension also searches the libraries that it was linked to."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None  # This build keeps no spinning OpenMP workers for ours to fight.
    parallel, thread_number = (
        ctypes.cast(entry, ctypes.c_void_p).value or 0
        for entry in (library.GOMP_parallel, library.omp_get_thread_num)
    )
    return OpenMP(parallel, thread_number, torch.get_num_threads)


OPENMP = _find_openmp()


def empty(shape: Shape, dtype: DType) -> torch.Tensor:
    if math.prod(shape) * dtype.itemsize < allocator.POOLED_FROM:
        return torch.empty(size=shape, dtype=TO_TORCH[dtype], device=_CPU)
    return shared(allocator.empty(shape, dtype)[0])


def shared(array: NDArray[Any]) -> torch.Tensor:
    """PyTorch does not know NumPy's bfloat16, so that crosses as its bits."""
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """Some tensors carry a pending negation or conjugation, or are zeros with no memory."""
    pending = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    return tensor.clone() if pending else tensor


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Under `is_grads_batched`, a tensor of the usual class stands for several."""
    return type(tensor) in _USUAL and not torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and is_in_memory(tensor)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = readable(tensor).detach().cpu()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtypes.bfloat16)
    return tensor.numpy()


def constant(array: NDArray[Any]) -> torch.Tensor:
    array = array_libraries.addressable(array)
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    tensor = shared(array if shareable else np.array(array, order="C"))
    tensor._follows_any_device = True  # type: ignore[attr-defined]
    return tensor


def new_key(tensors: Sequence[torch.Tensor] = ()) -> torch.Tensor:
    """From PyTorch's generator, which `manual_seed` and activation checkpointing control.

    It is an int64, which PyTorch supports far better than the uint64 that kernels read it as.
    """
    place = next((x.device for x in tensors if x.is_cuda and is_in_memory(x)), _CPU)
    # A CUDA graph would hold a key of the CPU's as a constant, and repeat its draws.
    is_captured = place is not _CPU and torch.cuda.is_current_stream_capturing()
    return torch.randint(2**63 - 1, (), device=place if is_captured else _CPU)


def run(operation: Operation, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    inputs = tuple(map(readable, tensors))
    outputs = tuple(starmap(empty, operation.outputs))
    program = operation.program(tuple(map(torch.Tensor.stride, inputs)))
    program.run(list(map(torch.Tensor.data_ptr, inputs + outputs)), OPENMP)
    return outputs
