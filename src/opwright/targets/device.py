"""A device of a target, which allocates, compiles and launches, and the arrays on it."""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.cache import Cache
from opwright.compiler.loops import status
from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.schedule.plan import Routine
from opwright.ir import dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.node import Node, Shape
from opwright.ir.strides import Layout, Strides, contiguous, through_view
from opwright.targets.recording import observer
from opwright.targets.reference.evaluator import evaluate_node, out_of_bounds
from opwright.targets.steps import CHECKS, KernelStep, Pool
from opwright.targets.target import Target

_MOST_NUMBERS = 256


class Allocation(NamedTuple):
    owner: Any
    """The driver's object, which keeps the memory."""
    address: int


Launcher = Callable[[list[Any], list[int]], None]
"""Queues a kernel. It takes the owner and the address of each of its memories."""


class Device(ABC):
    has_graphs = False

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self.runs_checks = False
        self.in_graphs: set[object] = set()
        """What a graph of the user's has the addresses of. We cannot tell when that graph ends."""
        self._numbers = Cache[tuple[int, bytes], Allocation](_MOST_NUMBERS)
        self._status: Allocation | None = None
        self._lock = threading.RLock()

    @abstractmethod
    def allocate(self, size: int) -> Allocation: ...

    @abstractmethod
    def write(self, memory: Allocation, data: NDArray[np.uint8], *, wait: bool) -> None:
        """`data` may be reused as soon as this returns. With `wait`, any queue may read it."""

    @abstractmethod
    def read(self, memory: Allocation, size: int) -> NDArray[np.uint8]:
        """This waits for the device."""

    @abstractmethod
    def compile(self, steps: Sequence[KernelStep]) -> list[Launcher]: ...

    def number(self, bits: bytes) -> Allocation:
        """Memory that holds a scalar, and must not be written to. The device must be selected."""
        if self.is_capturing():  # The graph must own what it reads.
            return self.filled(bits)
        # Each stream has its own, so that writing, reading and reuse are all in order.
        if (memory := self._numbers.get(key := (self.stream(), bits))) is None:
            with self._lock:
                memory = self._numbers.add(key, self.filled(bits))
        return memory

    # A device may know better ways to do all that follows.

    def upload(self, array: NDArray[Any], *, wait: bool = False) -> Allocation:
        """Of a contiguous array."""
        self.write(
            memory := self.allocate(array.nbytes), array.reshape(-1).view(np.uint8), wait=wait
        )
        return memory

    def filled(self, bits: bytes) -> Allocation:
        return self.upload(np.frombuffer(bits, np.uint8))

    def download(self, array: DeviceArray) -> NDArray[Any]:
        return array.on_host()[1].copy()

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        self.overwrite(target, source.device.download(source))

    def overwrite(self, target: DeviceArray, values: NDArray[Any]) -> None:
        data, elements = target.on_host()
        elements[...] = values
        self.write(target.stretch.memory, data, wait=False)

    def call_library(self, action: Launch | Routine, arrays: Sequence[DeviceArray]) -> None:
        """The last array is the result."""
        assert isinstance(action, Routine)
        self.overwrite(arrays[1], evaluate_node(action.call.node, self.download(arrays[0])))

    def matmul_precision(self) -> str:
        return "ieee"

    def is_selected(self) -> bool:
        return True

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def stream(self) -> int:
        """The current one."""
        return 0

    def is_capturing(self) -> bool:
        """Whether the current stream's launches go into a graph."""
        return False

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats these launches, on the same addresses. It does not run them."""
        return launches

    def mark(self) -> Any:
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(second - first)

    def named_range(self, name: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def to_dlpack(self, array: DeviceArray, **options: Any) -> Any:
        raise BufferError(f"A tensor on {self.name} has no DLPack. Move it with .to('cpu').")

    def dlpack_device(self, array: DeviceArray) -> tuple[int, int]:
        return self.to_dlpack(array)  # type: ignore[no-any-return]

    # Index checks

    @property
    def status(self) -> Allocation:
        """While it has a failed check, no kernel on this device writes any state."""
        with self._lock:
            if self._status is None:
                self._status = self.upload(np.zeros(status.WORDS, np.int64), wait=True)
            return self._status

    def raise_failures(self) -> None:
        """Raises for an index that was out of range since the host last read from the device."""
        # It is asked for good, since a check on another stream may fail after this read.
        if self.runs_checks:
            words = self.read(self.status, 8 * status.WORDS).view(np.int64)
            if number := int(words[status.FAILED_CHECK]):
                self.write(self.status, np.zeros(words.nbytes, np.uint8), wait=True)
                raise out_of_bounds(
                    list(CHECKS)[number - 1], int(words[status.word_of_check(number)])
                )


@dataclass(slots=True, eq=False)  # Freezing it would add a microsecond to each op.
class DeviceArray:
    """It is no NumPy array, so that nothing on the host reads it by mistake."""

    device: Device
    owner: Any
    address: int
    shape: Shape
    dtype: DType
    strides: Strides

    @staticmethod
    def empty(device: Device, shape: Shape, dtype: DType) -> DeviceArray:
        owner, address = device.allocate(size := math.prod(shape) * dtype.itemsize)
        if observer.recording:
            observer.recording.allocated(owner, size)
        return DeviceArray(device, owner, address, shape, dtype, contiguous(shape))

    @staticmethod
    def uploaded(device: Device, array: NDArray[Any]) -> DeviceArray:
        memory = device.upload(np.asarray(array, order="C"))
        return DeviceArray(device, *memory, array.shape, array.dtype, contiguous(array.shape))

    @property
    def memory(self) -> Allocation:
        return Allocation(self.owner, self.address)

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

    def through(self, step: Node) -> DeviceArray:
        if step.op not in ops.VIEWS:
            return self
        layout = through_view(step, Layout(0, self.strides))
        assert layout is not None
        address = self.address + layout.offset * self.dtype.itemsize
        return replace(self, address=address, shape=step.shape, strides=layout.strides)

    @property
    def stretch(self) -> DeviceArray:
        """All the bytes from its first element in memory to its last."""
        low, high = (self.address,) * 2 if 0 in self.shape else self.span
        return DeviceArray(self.device, self.owner, low, (high - low,), dtypes.uint8, (1,))

    def on_host(self) -> tuple[NDArray[np.uint8], NDArray[Any]]:
        """A copy of that stretch, and its elements there."""
        stretch, strides = self.stretch, [x * self.dtype.itemsize for x in self.strides]
        data = self.device.read(stretch.memory, *stretch.shape)
        if not data.size:
            return data, np.empty(self.shape, self.dtype)
        return data, np.ndarray(
            self.shape, self.dtype, data, self.address - stretch.address, strides
        )

    def twin(self) -> DeviceArray:
        """New memory with the same strides."""
        owner, address = self.device.allocate(*self.stretch.shape)
        return replace(self, owner=owner, address=address + self.address - self.stretch.address)

    def copied_to(self, device: Device) -> DeviceArray:
        device.copy(self, copy := DeviceArray.empty(device, self.shape, self.dtype))
        return copy

    def to_numpy(self) -> NDArray[Any]:
        """A copy. This waits for the device, and so is where a bad index is found."""
        values = self.device.download(self)
        self.device.raise_failures()
        return values


def memories(arrays: Sequence[DeviceArray]) -> tuple[list[Any], list[int]]:
    """Their owners, and their addresses."""
    return [x.owner for x in arrays], [x.address for x in arrays]


def uploaded_together(device: Device, arrays: Sequence[NDArray[Any]]) -> list[DeviceArray]:
    """One transfer for all of a call's numbers, since each has a fixed cost."""
    if not arrays:
        return []
    pool = Pool()
    starts = [pool.add(np.asarray(x, order="C")) for x in arrays]
    owner, address = device.upload(pool.packed())
    return [
        DeviceArray(device, owner, address + start, x.shape, x.dtype, contiguous(x.shape))
        for start, x in zip(starts, arrays, strict=True)
    ]
