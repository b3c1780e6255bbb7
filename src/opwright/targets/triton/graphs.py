"""Captures CUDA graphs, and leaves alone what other graphs in the process depend on.

PyTorch keeps a cuBLAS workspace for each stream, and a graph holds its address. So each of our
graphs has a stream that no other uses while it lives, and its workspace is in its own memory pool.
"""

import ctypes
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_NON_BLOCKING = 1


class _Lane(NamedTuple):
    stream: Any
    last: Any = None
    """The graph that was captured on it last, whose pool holds the stream's workspace."""


class Capturer:
    """For one device, which must be the current one."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._idle = device, list[_Lane]()

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = _Lane(_new_stream(self._device))
        graph, pool = self._new_graph(), lane.last.pool() if lane.last else None
        # Captures and replays write to the generator's tensors. Only this mode may write to all.
        with (
            torch.inference_mode(),
            torch.cuda.graph(graph, pool, lane.stream, capture_error_mode="thread_local"),
        ):
            launches()

        def replay() -> None:
            with torch.inference_mode():
                graph.replay()

        weakref.finalize(replay, self._idle.append, _Lane(lane.stream, graph))
        return replay

    def _new_graph(self) -> Any:
        """The first one makes the generator's tensors, which all graphs share in PyTorch 2.11."""
        graph = torch.cuda.CUDAGraph()
        # Later releases make them outside inference mode themselves, and deprecate this.
        if register := getattr(graph, "register_generator_state", None):
            with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
                register(torch.cuda.default_generators[self._device.index])
        return graph


def _new_stream(device: torch.device) -> Any:
    """`torch.cuda.Stream` would give one of 32, which everyone shares."""
    runtime = ctypes.CDLL(torch._C.__file__)  # A look-up also searches the libraries that it uses.
    create = getattr(runtime, f"{'hip' if torch.version.hip else 'cuda'}StreamCreateWithFlags")
    handle = ctypes.c_void_p()
    if code := create(ctypes.byref(handle), _NON_BLOCKING):
        raise torch.cuda.CudaError(code)
    return torch.cuda.ExternalStream(handle.value, device)
