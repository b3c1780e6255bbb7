"""PyTorch tensors: read in place, run on PyTorch's own threads, and a part of its autograd."""

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opwright.errors import DTypeError, Origin, TraceError, caller
from opwright.frontend import hosts
from opwright.frontend.context import current, setting
from opwright.frontend.operation import Differentiable, Operation
from opwright.ir import dtypes
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.targets.cpu import allocator
from opwright.targets.cpu.team import OpenMP

_TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.SUPPORTED}
_NOTHING = nullcontext()
_GRAPH_CAPTURE = torch._C._TorchDispatchModeKey.PROXY
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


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


_OPENMP = _find_openmp()


def _empty(shape: Shape, dtype: DType) -> torch.Tensor:
    if math.prod(shape) * dtype.itemsize < allocator.POOLED_FROM:
        return torch.empty(shape, dtype=_TO_TORCH[dtype], device="cpu")
    return _from_numpy(allocator.empty(shape, dtype))


def _from_numpy(array: NDArray[Any]) -> torch.Tensor:
    """PyTorch does not know NumPy's bfloat16, so that crosses as its bits."""
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """Some tensors carry a pending negation or conjugation, or are zeros with no memory."""
    pending = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    return tensor.clone() if pending else tensor


def _address(tensor: torch.Tensor) -> int:
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise DTypeError(
            "This PyTorch tensor has no memory to read. Primitives do not run under torch.func "
            "transforms or on fake tensors."
        )
    return address


def _run(operation: Operation, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    inputs = [_readable(tensor) for tensor in tensors]
    outputs = [_empty(shape, dtype) for shape, dtype in operation.outputs]
    program = operation.program(tuple([tensor.stride() for tensor in inputs]))
    program.run([_address(tensor) for tensor in (*inputs, *outputs)], _OPENMP)
    return tuple(outputs)


def _refuse_unbridged_modes() -> None:
    """These cannot see a kernel run, and would go on with a lost tangent or unwritten memory."""
    if torch.autograd.forward_ad._current_level >= 0:
        raise TraceError("Primitives do not support PyTorch's forward-mode autodiff.")
    if torch._C._get_tracing_state() or torch._C._get_dispatch_mode(_GRAPH_CAPTURE):
        raise TraceError("Primitives cannot be captured by torch.jit.trace or make_fx.")


class _Primitive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Differentiable, Origin | None], *tensors: torch.Tensor
    ) -> Any:
        split, ctx.line = call
        with setting("forward_line", ctx.line) if ctx.line else _NOTHING:
            outputs = _run(split.forward, tensors)
        values = (*tensors, *outputs)
        ctx.split = split
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[values[n] for n in split.saved])
        untracked = (x for x, tracked in zip(outputs, split.tracked, strict=True) if not tracked)
        ctx.mark_non_differentiable(*untracked)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> Any:
        gradients: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        operation, reaches = ctx.split.backward(tuple([x is not None for x in given]))
        cotangents = [x for x in given if x is not None]
        # The backward half is called like any other operation, so it is differentiable too.
        with setting("forward_line", ctx.line) if ctx.line else _NOTHING:
            results = _HOST.call(operation, [*ctx.saved_tensors, *cotangents])
        for position, result in zip(reaches, results, strict=True):
            gradients[1 + position] = result
        return tuple(gradients)


class _TorchHost(hosts.Host):
    name = "PyTorch"

    def describe(self, array: torch.Tensor) -> tuple[Shape, DType]:
        if not array.is_cpu or array.layout is not torch.strided or array.is_nested:
            raise DTypeError(
                f"Primitives take dense PyTorch tensors on the CPU, not a {array.layout} one on "
                f"{array.device}."
            )
        if array.dtype not in _FROM_TORCH:
            raise DTypeError(f"The dtype {array.dtype} is not supported. Convert it with .float().")
        return tuple(array.shape), _FROM_TORCH[array.dtype]

    def requires_grad(self, array: torch.Tensor) -> bool:
        return array.requires_grad

    def writes_to(self, array: torch.Tensor) -> int:
        return 0 if array.is_inference() else array._version

    def is_recording(self) -> bool:
        return torch.is_grad_enabled()

    def recording(self) -> Any:
        return torch.inference_mode(False)

    def to_numpy(self, array: torch.Tensor) -> NDArray[Any]:
        self.describe(array)
        tensor = _readable(array).detach()
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(dtypes.bfloat16)
        return tensor.numpy()

    def from_numpy(self, array: NDArray[Any]) -> torch.Tensor:
        array = hosts.addressable(array)
        shareable = array.flags.writeable and min(array.strides, default=0) >= 0
        return _from_numpy(array if shareable else np.array(array, order="C"))

    def gradient(self, function: Callable[[list[Any]], Any], point: list[Any]) -> list[Any]:
        nested = any(x.requires_grad for x in point)
        point = [x if x.requires_grad else x.detach().requires_grad_() for x in point]
        with torch.enable_grad():
            total = function(point)
        if not getattr(total, "requires_grad", False):
            return [torch.zeros_like(x) for x in point]
        return list(torch.autograd.grad(total, point, create_graph=nested, materialize_grads=True))

    def take_keys(self, count: int) -> torch.Tensor:
        """From PyTorch's generator, which `manual_seed` and activation checkpointing control."""
        return torch.randint(2**63 - 1, (), device="cpu").view(torch.uint64)

    def call(self, operation: Operation, arrays: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        _refuse_unbridged_modes()
        if torch.is_grad_enabled() and current.records_gradients:
            wanted = tuple([tensor.requires_grad for tensor in arrays])
            if any(wanted):
                call = operation.differentiable(wanted), caller() if current.debugging else None
                outputs = _Primitive.apply(call, *arrays)  # type: ignore[no-untyped-call]
                return outputs[: len(operation.outputs)]  # type: ignore[no-any-return]
        return _run(operation, arrays)


_HOST = _TorchHost()
hosts.register(torch.Tensor, _HOST)
