"""A device: where memory comes from, and how a kernel is launched there.

`Device` and `Cuda` are all that differs between Triton's interpreter and a GPU.
"""

import functools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opwright.ir.strides import check_size
from opwright.targets.reference.evaluator import out_of_bounds
from opwright.targets.triton import toolchain
from opwright.targets.triton.printer import STATUS_WORDS
from opwright.targets.triton.steps import CHECKS
from opwright.targets.triton.text import Source
from opwright.targets.triton.toolchain import Launcher


class _OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """Code that is written for either library catches it."""


class Device:
    """The interpreter, on the CPU's memory."""

    def __init__(self, name: str, memory: torch.device) -> None:
        self.name, self.memory = name, memory
        self.runs_checks = False

    def empty(self, size: int) -> torch.Tensor:
        """PyTorch's allocator reuses a block only on the stream that it was taken on."""
        check_size(size)
        try:
            return torch.empty(size, dtype=torch.uint8, device=self.memory)
        except torch.OutOfMemoryError as error:
            raise _OutOfMemoryError(*error.args) from None

    def upload(self, array: NDArray[Any], *, wait: bool = False) -> torch.Tensor:
        """The bytes of a contiguous array, which may be reused as soon as this returns."""
        data = array.reshape(-1).view(np.uint8)
        source = torch.from_numpy(data if data.flags.writeable else data.copy())
        return self.empty(data.size).copy_(source, non_blocking=not wait)

    def new_status(self) -> torch.Tensor:
        return torch.zeros(STATUS_WORDS, dtype=torch.int64, device=self.memory)

    @functools.cached_property
    def status(self) -> torch.Tensor:
        """While its first word is set, no kernel on this device writes any state."""
        with torch.inference_mode(False):  # It has to be cleared later, in any mode.
            return self.upload(np.zeros(STATUS_WORDS, np.int64), wait=True).view(torch.int64)

    def raise_failures(self) -> None:
        """Raises for an index that was out of range since the host last read from the device."""
        # It is asked for good, since a check on another stream may fail after this read.
        if self.runs_checks and (number := int(self.status[0])):
            index = int(self.status[1 + number % (STATUS_WORDS - 1)])
            self.status.zero_()
            raise out_of_bounds(list(CHECKS)[number - 1], index)

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def launcher(self, source: Source) -> Launcher:
        return toolchain.interpreted(source)

    def stream(self) -> int | None:
        """The current one, or None if someone is capturing it."""
        return 0

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats these launches, on the same addresses. It does not run them."""
        return launches

    def mark(self) -> Any:
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(second - first)

    def named_range(self, name: str) -> AbstractContextManager[Any]:
        return nullcontext()


class Cuda(Device):
    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.memory)

    def launcher(self, source: Source) -> Launcher:
        return toolchain.on_gpu(source, self.memory.index)

    def stream(self) -> int | None:
        is_captured = torch.cuda.is_current_stream_capturing()
        return None if is_captured else torch.cuda.current_stream(self.memory).cuda_stream

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # The default stream for captures belongs to whichever GPU captured first.
        stream = torch.cuda.Stream(self.memory)
        # Streams come from a small pool, and cuBLAS keeps a workspace for each. Were two graphs
        # to share one, the end of the first would free it under the second.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            launches()
        torch._C._cuda_clearCublasWorkspaces()
        return graph.replay

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        second.synchronize()
        return float(first.elapsed_time(second)) / 1e3

    def named_range(self, name: str) -> AbstractContextManager[Any]:
        return torch.cuda.nvtx.range(name)


def named(name: str) -> Device:
    """`name` is "triton-cpu", or "cuda:" and a number."""
    return (
        Device(name, torch.device("cpu"))
        if name == "triton-cpu"
        else Cuda(name, torch.device(name))
    )
