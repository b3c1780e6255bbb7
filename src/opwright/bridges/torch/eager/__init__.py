"""PyTorch tensors. An operation reaches its kernels by one of three routes.

`autograd.py` has two autograd functions: a quick one, and one for `torch.func`. `compiling.py` has
the library op that PyTorch's own tracers record. `memory.py` or `gpu.py` runs the kernels.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from opwright.bridges.torch.eager import autograd, memory, modes
from opwright.errors import DTypeError, look_past
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.runtime import array_libraries
from opwright.runtime.operation import Operation


def _has_memory(x: torch.Tensor) -> bool:
    return memory.is_in_memory(x) and not torch._C._functorch.is_functorch_wrapped_tensor(x)


class _TorchLibrary(array_libraries.ArrayLibrary):
    name = "PyTorch"
    reports_reads = True

    def describe(self, array: torch.Tensor) -> tuple[Shape, DType]:
        if array.layout is not torch.strided or array.is_nested:
            raise DTypeError(f"Primitives take dense PyTorch tensors, not one of {array.layout}.")
        if (dtype := memory.FROM_TORCH.get(array.dtype)) is None:
            raise DTypeError(f"The dtype {array.dtype} is not supported. Convert it with .float().")
        return tuple(map(int, array.shape)), dtype

    def requires_grad(self, array: torch.Tensor) -> bool:
        return array.requires_grad

    def content(self, array: torch.Tensor) -> bytes:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return memory.to_numpy(array).tobytes()

    def facts(self, array: torch.Tensor) -> Hashable:
        return array.shape, array.dtype, array.requires_grad, array.stride(), array.device

    def modes(self) -> Hashable:
        return modes.present()

    def reporting_to(self, watch: Any) -> Any:
        return modes.Reporting(watch)

    def untraced(self) -> Any:
        return modes.untraced()

    def overwriting(self, written: Sequence[Any], others: Sequence[Any]) -> list[Any] | None:
        blocks, rest = (
            [
                x.untyped_storage()._cdata
                for x in xs
                if isinstance(x, torch.Tensor) and _has_memory(x)
            ]
            for xs in (written, others)
        )
        if len(set(blocks).difference(rest)) < len(blocks):
            return None
        # The backward pass may need them as they are now.
        return [x.clone() if torch.is_grad_enabled() else x for x in written]

    def overwrite(self, array: torch.Tensor, value: Any, is_tracked: bool) -> None:
        if not isinstance(value, torch.Tensor):
            value = self.from_numpy(array_libraries.library_for(value).to_numpy(value))
        with torch.set_grad_enabled(is_tracked and torch.is_grad_enabled()):
            array.copy_(value)

    def writes_to(self, array: torch.Tensor) -> int:
        return 0 if array.is_inference() else array._version

    def is_recording(self) -> bool:
        return torch.is_grad_enabled()

    def recording(self) -> Any:
        return torch.inference_mode(False)

    def is_readable(self, array: torch.Tensor) -> bool:
        return array.is_cpu and _has_memory(array)

    def to_numpy(self, array: torch.Tensor) -> NDArray[Any]:
        self.describe(array)
        return memory.to_numpy(array)

    def from_numpy(self, array: NDArray[Any]) -> torch.Tensor:
        return memory.constant(array)

    def gradient(self, function: Callable[[list[Any]], Any], point: list[Any]) -> list[Any]:
        nested = any(x.requires_grad for x in point)
        point = [x if x.requires_grad else x.detach().requires_grad_() for x in point]
        with torch.enable_grad():
            total = function(point)
        if not getattr(total, "requires_grad", False):
            return [torch.zeros_like(x) for x in point]
        return list(torch.autograd.grad(total, point, create_graph=nested, materialize_grads=True))

    def take_keys(self, count: int, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        return memory.new_key(arrays)

    def stub(
        self, operation: Operation, arrays: Sequence[torch.Tensor]
    ) -> array_libraries.Stub | None:
        return autograd.stub(operation, arrays) or super().stub(operation, arrays)

    def call(self, operation: Operation, arrays: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return autograd.call(operation, arrays)


look_past(torch)
TORCH = _TorchLibrary()
array_libraries.register(torch.Tensor, TORCH)
