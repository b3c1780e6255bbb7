"""Triton's devices, on PyTorch's memory. `Cuda` is all that differs from the interpreter."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._C._dynamo import guards

from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.schedule.plan import Routine
from opwright.ir import dtypes
from opwright.ir.dtypes import DType, Scalar
from opwright.ir.strides import check_size
from opwright.targets.device import Allocation, Device, DeviceArray, Launcher
from opwright.targets.steps import KernelStep
from opwright.targets.target import Source
from opwright.targets.triton import graphs, launching, library, toolchain
from opwright.targets.triton.target import Triton

_TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.SUPPORTED}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class _OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """Code that is written for either library catches it."""


def _passed(value: Scalar, dtype: DType) -> Scalar:
    if dtype in (dtypes.float32, dtypes.float64):
        return float(dtype.type(value))
    return int.from_bytes(dtype.type(value).tobytes(), "little", signed=True)


def _flipped(x: torch.Tensor, array: DeviceArray) -> torch.Tensor:
    backwards = [axis for axis, step in enumerate(array.strides) if step < 0]
    return x.flip(backwards) if backwards else x


class TorchDevice(Device):
    """As it is, it runs Triton's interpreter on the CPU's memory."""

    has_graphs = has_tf32 = True

    def __init__(self, name: str, memory: torch.device) -> None:
        super().__init__(name, Triton())
        self.memory = memory
        self.empty_strided = getattr(guards, f"_empty_strided_{memory.type}")
        """What Inductor's code allocates with. The device must be selected."""

    def allocate(self, size: int) -> Allocation:
        """PyTorch's allocator reuses a block only on the stream that it was taken on."""
        check_size(size)
        try:
            if self.is_selected():
                owner = self.empty_strided((size,), (1,), torch.uint8)
            else:
                owner = torch.empty(size, dtype=torch.uint8, device=self.memory)
        except torch.OutOfMemoryError as error:
            raise _OutOfMemoryError(*error.args) from None
        return Allocation(owner, owner.data_ptr())

    def filled(self, bits: bytes) -> Allocation:
        """By a kernel, which a CUDA graph can hold where it cannot hold a copy."""
        words = np.frombuffer(bits.ljust(8, b"\0"), np.int64).tolist()
        parts = [torch.full((1,), x, dtype=torch.int64, device=self.memory) for x in words]
        owner = parts[0] if len(parts) == 1 else torch.cat(parts)
        return Allocation(owner, owner.data_ptr())

    def _bytes(self, memory: Allocation, size: int) -> torch.Tensor:
        return self.as_torch(DeviceArray(self, *memory, (size,), dtypes.uint8, (1,)))

    def write(self, memory: Allocation, data: NDArray[np.uint8], *, wait: bool) -> None:
        source = torch.from_numpy(data if data.flags.writeable else data.copy())
        self._bytes(memory, data.size).copy_(source, non_blocking=not wait)

    def read(self, memory: Allocation, size: int) -> NDArray[np.uint8]:
        return self._bytes(memory, size).to("cpu", copy=True).numpy()

    def compile(self, steps: Sequence[KernelStep]) -> list[Launcher]:
        def bound(step: KernelStep) -> Launcher:
            launch, programs = self.launcher(step.source), step.programs
            words = [
                _passed(x, y.dtype) for x, y in zip(step.values, step.source.arguments, strict=True)
            ]
            return lambda owners, addresses: launch(programs, addresses + words)

        return list(map(bound, steps))

    def launcher(self, source: Source) -> toolchain.Launcher:
        return toolchain.interpreted(source)

    def as_torch(self, array: DeviceArray, kind: torch.dtype | None = None) -> torch.Tensor:
        """The same memory, with the axes of negative stride reversed."""
        kind, storage = kind or _TO_TORCH[array.dtype], array.owner.untyped_storage()
        if 0 in array.shape:
            return torch.empty(array.shape, dtype=kind, device=self.memory)
        start = (array.span[0] - storage.data_ptr()) // array.dtype.itemsize
        view = torch.empty(0, dtype=kind, device=self.memory)
        return view.set_(storage, start, array.shape, tuple(map(abs, array.strides)))

    def _bits(self, array: DeviceArray) -> torch.Tensor:
        return self.as_torch(array, _BITS[array.dtype.itemsize])

    def download(self, array: DeviceArray) -> NDArray[Any]:
        bits = _flipped(self._bits(array).to("cpu", copy=True), array)
        return bits.contiguous().numpy().view(array.dtype)

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        if not isinstance(source.device, TorchDevice):
            super().copy(source, target)
            return
        self._bits(target).copy_(_flipped(_flipped(source.device._bits(source), source), target))

    def call_library(self, action: Launch | Routine, arrays: Sequence[DeviceArray]) -> None:
        with torch.no_grad(), torch.autocast(self.memory.type, enabled=False):
            library.run(action, *map(self.as_torch, arrays))

    def matmul_precision(self) -> str:
        """TF32 is used where the device has it, and PyTorch has been asked to use it."""
        # This is `torch.backends.cuda.matmul.fp32_precision`, in a fraction of the time.
        is_asked = torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
        return "tf32" if is_asked and self.has_tf32 else "ieee"

    def to_dlpack(self, array: DeviceArray, **options: Any) -> Any:
        """PyTorch aborts the process on a negative stride."""
        with self.selected():
            is_reversed = min(array.strides, default=0) < 0
            return self.as_torch(array.copied_to(self) if is_reversed else array).__dlpack__(
                **options
            )

    def dlpack_device(self, array: DeviceArray) -> tuple[int, int]:
        return self.as_torch(array).__dlpack_device__()


class Cuda(TorchDevice):
    def __init__(self, name: str, memory: torch.device) -> None:
        super().__init__(name, memory)
        self._index, self._capturer = memory.index, graphs.Capturer(memory)
        properties = torch.cuda.get_device_properties(memory)
        if torch.version.hip:
            self.has_tf32 = properties.gcnArchName.partition(":")[0] == "gfx942"
        else:
            self.has_tf32 = properties.major >= 8

    def is_selected(self) -> bool:
        return torch._C._cuda_getDevice() == self._index

    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.memory)

    def launcher(self, source: Source) -> toolchain.Launcher:
        return launching.on_gpu(source, self._index)

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        return self._capturer.capture(launches)

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        second.synchronize()
        return float(first.elapsed_time(second)) / 1e3

    def named_range(self, name: str) -> AbstractContextManager[Any]:
        return torch.cuda.nvtx.range(name)


def named(name: str) -> TorchDevice:
    """`name` is "triton-cpu", or "cuda:" and a number."""
    return (
        TorchDevice(name, torch.device("cpu"))
        if name == "triton-cpu"
        else Cuda(name, torch.device(name))
    )
