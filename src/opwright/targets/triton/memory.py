"""An array on a device. It is no NumPy array, so that nothing on the host reads it by mistake."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opwright.ir import dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.node import Node, Shape
from opwright.ir.strides import Layout, Strides, contiguous, through_view
from opwright.targets.recording import observer
from opwright.targets.triton.device import Device
from opwright.targets.triton.steps import Pool

TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.SUPPORTED}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@dataclass(frozen=True, slots=True, eq=False)
class DeviceArray:
    device: Device
    owner: torch.Tensor
    """Its storage holds the elements."""
    address: int
    shape: Shape
    dtype: DType
    strides: Strides

    @staticmethod
    def empty(device: Device, shape: Shape, dtype: DType) -> "DeviceArray":
        owner = device.empty(size := math.prod(shape) * dtype.itemsize)
        if observer.recording:
            observer.recording.allocated(owner, size)
        return DeviceArray(device, owner, owner.data_ptr(), shape, dtype, contiguous(shape))

    @staticmethod
    def uploaded(device: Device, array: NDArray[Any]) -> "DeviceArray":
        owner = device.upload(np.asarray(array, order="C"))
        return DeviceArray(
            device, owner, owner.data_ptr(), array.shape, array.dtype, contiguous(array.shape)
        )

    @property
    def span(self) -> tuple[int, int]:
        reaches = [
            (n - 1) * step * self.dtype.itemsize
            for n, step in zip(self.shape, self.strides, strict=True)
        ]
        low, high = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
        return self.address + low, self.address + high + self.dtype.itemsize

    @property
    def is_writeable(self) -> bool:
        return (
            all(step or n <= 1 for n, step in zip(self.shape, self.strides, strict=True))
            or 0 in self.shape
        )

    def through(self, step: Node) -> "DeviceArray":
        if step.op not in ops.VIEWS:
            return self
        layout = through_view(step, Layout(0, self.strides))
        assert layout is not None
        address = self.address + layout.offset * self.dtype.itemsize
        return replace(self, address=address, shape=step.shape, strides=layout.strides)

    def as_torch(self, kind: torch.dtype | None = None) -> torch.Tensor:
        """The same memory, with the axes of negative stride reversed."""
        kind, storage = kind or TO_TORCH[self.dtype], self.owner.untyped_storage()
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=kind, device=self.device.memory)
        start = (self.span[0] - storage.data_ptr()) // self.dtype.itemsize
        view = torch.empty(0, dtype=kind, device=self.device.memory)
        return view.set_(storage, start, self.shape, tuple(map(abs, self.strides)))

    def stretch(self) -> torch.Tensor:
        """All the bytes from its first element in memory to its last."""
        low, high = (0, 0) if 0 in self.shape else self.span
        return DeviceArray(
            self.device, self.owner, low, (high - low,), dtypes.uint8, (1,)
        ).as_torch()

    def twin(self) -> "DeviceArray":
        """New memory with the same strides."""
        owner = self.device.empty(len(self.stretch()))
        return replace(self, owner=owner, address=owner.data_ptr() + self.address - self.span[0])

    def copied_to(self, device: Device) -> "DeviceArray":
        source, copy = (
            self.as_torch(_BITS[self.dtype.itemsize]),
            DeviceArray.empty(device, self.shape, self.dtype),
        )
        copy.as_torch(source.dtype).copy_(
            source.flip(self._backwards) if self._backwards else source
        )
        return copy

    def overwrite(self, source: "DeviceArray") -> None:
        """`source` has no negative stride."""
        values = source.as_torch(_BITS[self.dtype.itemsize])
        self.as_torch(values.dtype).copy_(
            values.flip(self._backwards) if self._backwards else values
        )

    @property
    def _backwards(self) -> tuple[int, ...]:
        return tuple(axis for axis, step in enumerate(self.strides) if step < 0)

    def to_numpy(self) -> NDArray[Any]:
        """A copy. This waits for the device, and so is where a bad index is found."""
        bits = self.as_torch(_BITS[self.dtype.itemsize]).to("cpu", copy=True).numpy()
        self.device.raise_failures()
        return (np.flip(bits, self._backwards) if self._backwards else bits).view(self.dtype)


def uploaded_together(device: Device, arrays: Sequence[NDArray[Any]]) -> list[DeviceArray]:
    """One transfer for all of a call's numbers, since each has a fixed cost."""
    if not arrays:
        return []
    pool = Pool()
    starts = [pool.add(np.asarray(x, order="C")) for x in arrays]
    owner = device.upload(pool.packed())
    return [
        DeviceArray(device, owner, owner.data_ptr() + start, x.shape, x.dtype, contiguous(x.shape))
        for start, x in zip(starts, arrays, strict=True)
    ]
