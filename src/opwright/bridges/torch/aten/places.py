"""Fakes for a GPU's tensors are on that GPU, so that autocast, `.device` and `.to` act as there.

Those for any other device are on the CPU.
"""

from collections.abc import Iterable

import torch

from opwright.bridges.torch.eager import modes
from opwright.frontend.tracing.trace import Trace

CPU = torch.device("cpu")


def of(real: torch.Tensor) -> torch.device:
    return real.device if real.is_cuda else CPU


def among(fakes: Iterable[object], default: torch.device = CPU) -> torch.device:
    """Where an op on these runs."""
    found = [x.device for x in fakes if isinstance(x, torch.Tensor)]
    return next((x for x in found if x != CPU), CPU) if found else default


def assumed(trace: Trace) -> torch.device:
    """For a trace that serves any device. Only autocast makes a difference to it."""
    is_on_gpu = trace.is_closed or any(getattr(x, "is_cuda", False) for x in trace.given_values)
    return torch.device("cuda") if is_on_gpu and modes.present().gpu_autocast else CPU


def moved(real: torch.Tensor, place: torch.device) -> torch.Tensor:
    """All of a program runs on one device, even what the code computes on another."""
    return real if of(real) == place else real.to(place)
