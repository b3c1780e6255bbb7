"""An OpenCL device. It has one queue, which runs its commands in order."""

import atexit
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.tools import ImmediateAllocator, MemoryPool

from opwright.cache import Cache
from opwright.compiler.schedule.memory import aligned
from opwright.errors import ArgumentError, DeviceError
from opwright.ir.strides import check_size
from opwright.targets.device import Allocation, Device, Launcher
from opwright.targets.opencl.printer import EXTENSIONS
from opwright.targets.opencl.target import OpenCl
from opwright.targets.steps import KernelStep
from opwright.targets.target import Source

_MOST_KERNELS = 512
_FIRST_ADDRESS = 1 << 60
"""OpenCL shows no addresses, so buffers get made-up ones, which no memory of the host has."""


class _Buffer:
    def __init__(self, handle: Any, address: int) -> None:
        self.handle, self.address = handle, address


def named(name: str) -> Device:
    """`name` is "opencl:" and a number. GPUs come first."""
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        found = []
    if not found:
        raise ArgumentError(
            "There is no device 'opencl', since no OpenCL driver is installed. Install your GPU's, "
            "or one for the CPU: pip install 'pyopencl[pocl]'"
        )
    found.sort(key=lambda device: not device.type & cl.device_type.GPU)
    if (number := int(name.partition(":")[2])) >= len(found):
        listed = ", ".join(f"opencl:{n} ({device.name})" for n, device in enumerate(found))
        raise ArgumentError(f"There is no device {name!r}. This machine has {listed}.")
    return OpenClDevice(name, found[number])


class OpenClDevice(Device):
    def __init__(self, name: str, device: Any) -> None:
        super().__init__(name, OpenCl(device.max_work_group_size))
        self._device, self.extensions = device, set(device.extensions.split())
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)
        self._pool = MemoryPool(ImmediateAllocator(self._queue))
        self._next_address = _FIRST_ADDRESS
        self._kernels = Cache[str, Any](_MOST_KERNELS)
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(is_exact)]
        atexit.register(self._queue.finish)

    def allocate(self, size: int) -> Allocation:
        check_size(size)
        if size > (most := self._device.max_mem_alloc_size):
            raise MemoryError(
                f"Unable to allocate {size:,} bytes on {self.name}, whose limit is {most:,}."
            )
        with self._lock:
            try:
                buffer = _Buffer(self._pool.allocate(max(size, 1)), self._next_address)
            except cl.MemoryError:
                raise MemoryError(f"Unable to allocate {size:,} bytes on {self.name}.") from None
            self._next_address += aligned(size + 1)
        return Allocation(buffer, buffer.address)

    def write(self, memory: Allocation, data: NDArray[np.uint8], *, wait: bool) -> None:
        buffer, address = memory
        if (
            data.size
        ):  # A copy from the host would wait for the queue, and one from a buffer does not.
            source, offset = self._holding(np.ascontiguousarray(data)), address - buffer.address
            cl.enqueue_copy(
                self._queue, buffer.handle, source, byte_count=data.size, dst_offset=offset
            )

    def _holding(self, data: Any) -> Any:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self._context, flags, hostbuf=data)

    def read(self, memory: Allocation, size: int) -> NDArray[np.uint8]:
        (buffer, address), data = memory, np.empty(size, np.uint8)
        if size:
            cl.enqueue_copy(self._queue, data, buffer.handle, src_offset=address - buffer.address)
        return data

    def mark(self) -> Any:
        self._queue.finish()
        return super().mark()

    def compile(self, steps: Sequence[KernelStep]) -> list[Launcher]:
        """The new kernels are built together, since each build has a large fixed cost."""
        with self._lock:
            kernels = {x.source.name: self._kernels.get(x.source.name) for x in steps}
            if new := {x.source.name: x.source for x in steps if kernels[x.source.name] is None}:
                program = self._built(list(new.values()))
                kernels |= {x: self._kernels.add(x, cl.Kernel(program, x)) for x in new}
        return [self._launcher(step, kernels[step.source.name]) for step in steps]

    def _built(self, sources: list[Source]) -> Any:
        text = "\n".join(source.text for source in sources)
        for word, extension in EXTENSIONS.items():
            if word in text and extension not in self.extensions:
                lack = "float64" if word == "double" else "atomic operations on 64 bits"
                raise DeviceError(
                    f"The device {self.name} ({self._device.name}) has no {lack}, which this "
                    "computation needs. Run it on the CPU."
                )
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return cl.Program(self._context, text).build(self._options)

    def _launcher(self, step: KernelStep, kernel: Any) -> Launcher:
        source, (rows, columns) = step.source, step.source.threads
        scalars = zip(step.values, source.arguments, strict=True)
        bits = b"".join(np.array(x, y.dtype).tobytes().ljust(8, b"\0") for x, y in scalars)
        buffers = list({x.allocation: n for n, x in enumerate(source.memories)}.values())
        tables = Cache[tuple[int, ...], Any](1)

        def launch(owners: list[Any], addresses: list[int]) -> None:
            offsets = tuple([x - y.address for x, y in zip(addresses, owners, strict=True)])
            with self._lock:
                if offsets not in tables:
                    tables.add(offsets, self._holding(np.array(offsets, np.int64).tobytes() + bits))
                for n, buffer in enumerate([tables[offsets], *(owners[n].handle for n in buffers)]):
                    kernel.set_arg(n, buffer)
                threads = rows * columns
                cl.enqueue_nd_range_kernel(
                    self._queue, kernel, (step.programs * threads,), (threads,)
                )
                self._queue.flush()

        return launch
