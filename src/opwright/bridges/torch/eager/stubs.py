"""The short way through `autograd.py`, for tensors such as an operation has met before."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C._dynamo import guards

from opwright.bridges.torch.eager import gpu, memory, portable, routes
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.ir.strides import contiguous
from opwright.runtime.operation import Operation
from opwright.targets.llvm import allocator

Tensors = Sequence[torch.Tensor]
Runner = Callable[[Tensors], tuple[torch.Tensor, ...]]

_empty_strided = guards._empty_strided_cpu  # type: ignore[attr-defined]
"""What Inductor's code allocates with. It takes half the time of `torch.empty`."""
_ADDRESS = torch.Tensor.data_ptr


def matcher(tensors: Tensors) -> Callable[..., bool] | None:
    """Whether others have these classes, forms and flags, under the same modes and transforms.

    None if one comes twice, which PyTorch's test refuses.
    """
    if len(set(map(id, tensors))) < len(tensors):
        return None
    found: Any = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return found.check  # type: ignore[no-any-return]


def runner(operation: Operation, tensors: Tensors) -> Runner | None:
    """`routes.run`, for tensors that match these. None unless kernels take them as they are."""
    if not all(memory.is_in_memory(x) and memory.readable(x) is x for x in tensors):
        return None
    if all(map(memory.is_plain, tensors)):
        return _on_cpu(operation, tensors)
    if not (name := routes.gpu_of(tensors)):
        return None
    place = portable.device_of(tensors)
    if not all(x.device == place or gpu.is_number(x) for x in tensors):
        return None
    return gpu.runner(name, operation, tensors)


def _on_cpu(operation: Operation, tensors: Tensors) -> Runner:
    run = operation.program(tuple(x.stride() for x in tensors)).run
    makers, openmp = [_maker(*form) for form in operation.outputs], memory.OPENMP

    def with_one_result(given: Tensors) -> tuple[torch.Tensor, ...]:
        y = make()
        run([*map(_ADDRESS, given), y.data_ptr()], openmp)
        return (y,)

    def with_any(given: Tensors) -> tuple[torch.Tensor, ...]:
        outputs = tuple([make() for make in makers])
        run([*map(_ADDRESS, given), *map(_ADDRESS, outputs)], openmp)
        return outputs

    if len(makers) != 1:
        return with_any
    (make,) = makers
    return with_one_result


def _maker(shape: Shape, dtype: DType) -> Callable[[], torch.Tensor]:
    if not 0 < math.prod(shape) * dtype.itemsize < allocator.POOLED_FROM:
        return partial(memory.empty, shape, dtype)
    return partial(_empty_strided, shape, contiguous(shape), memory.TO_TORCH[dtype])
