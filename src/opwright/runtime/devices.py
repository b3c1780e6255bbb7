"""Devices by name, and arrays between them. A device's driver is loaded when one is first named."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError
from opwright.extras import extra
from opwright.runtime.context import current, setting
from opwright.targets.device import Device, DeviceArray
from opwright.targets.llvm.target import Llvm
from opwright.targets.opencl.target import OpenCl
from opwright.targets.target import Target
from opwright.targets.triton.target import Triton

Memory: TypeAlias = "NDArray[Any] | DeviceArray"
_Result = TypeVar("_Result")

_TARGETS: dict[str, Callable[[], Target]] = {"cpu": Llvm, "triton": Triton, "opencl": OpenCl}
_OPENING = threading.RLock()

TRACED = "traced"
"""The device of a tensor in a trace, which serves whichever one its arguments are on."""


def named(device: object) -> str:
    """The full name of a device that exists."""
    if (name := str(device)) in ("cpu", TRACED):
        return name
    if not (found := re.fullmatch(r"triton-cpu|(cuda|opencl)(?::(\d+))?", name)):
        raise ArgumentError(
            f"There is no device {name!r}. They are 'cpu', 'cuda', 'opencl' and 'triton-cpu'."
        )
    if found[1] == "cuda":
        name = _present_gpu(extra("torch", "gpu", f"The device {name!r}"), name, found[2])
    elif found[1]:
        name = f"opencl:{int(found[2] or 0)}"
    return opened(name).name


def _present_gpu(torch: Any, name: str, number: str | None) -> str:
    if not (count := torch.cuda.device_count()):
        cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise ArgumentError(
            f"There is no device {name!r}, since PyTorch {torch.__version__} {cause}. The device "
            "'triton-cpu' runs the same kernels, slowly, in Triton's interpreter."
        )
    # Under `torchrun`, each process takes a GPU of its own, unless it has been shown only that one.
    rank = os.environ.get("LOCAL_RANK") if count > 1 else None
    index = int(number or rank or torch.cuda.current_device())
    if index >= count:
        raise ArgumentError(
            f"There is no device 'cuda:{index}'. This machine's last is {count - 1}."
        )
    if not number:
        torch.cuda.set_device(index)  # NCCL and DLPack go by the current one.
    return f"cuda:{index}"


def opened(name: str) -> Device:
    """By its full name. Threads share one, since two queues would not wait for each other."""
    with _OPENING:
        return _opened(name)


@functools.cache
def _opened(name: str) -> Device:
    package, needs = ("opencl", "opencl") if name.startswith("opencl") else ("triton", "gpu")
    module = extra(f"opwright.targets.{package}.device", needs, f"The device {name!r}")
    device: Device = module.named(name)
    return device


def target_named(name: str) -> Target:
    if name not in _TARGETS:
        raise ArgumentError(f"There is no target {name!r}. They are 'cpu', 'triton' and 'opencl'.")
    return _TARGETS[name]()


def downloaded(memory: Memory) -> NDArray[Any]:
    """An array of the CPU's stays as it is."""
    return memory if isinstance(memory, np.ndarray) else memory.to_numpy()


def copied_to(device: str, memory: Memory) -> Memory:
    if device == "cpu":
        return memory.copy("K") if isinstance(memory, np.ndarray) else memory.to_numpy()

    if isinstance(memory, np.ndarray):
        return DeviceArray.uploaded(opened(device), memory)
    return memory.copied_to(opened(device))


def made_on(device: object, make: Callable[[], _Result]) -> _Result:
    """Calls `make`, whose programs run on `device` even if none of their inputs is there."""
    if (name := named(device)) in ("cpu", TRACED):
        return make()
    if current.trace:
        current.trace.device = name
        return make()
    with setting("device", name):
        return make()
