"""The contenders' names, and what their workloads share."""

from collections.abc import Callable
from typing import Any

Run = Callable[[], list[Any]]
"""Does the workload once, and returns its results."""

PEERS = {"eager": "PyTorch eager", "compiled": "torch.compile", "jax": "jax.jit"}
CHECKED_CALL = 3
"""A training step's third loss also shows whether the updates before it were right."""


def torch_options(contender: str, device: str) -> dict[str, Any]:
    """The dtype and device of its PyTorch tensors. The interpreter's memory is the CPU's."""
    import torch

    dtype = torch.float64 if contender == "reference" else torch.float32
    return {"dtype": dtype, "device": "cpu" if device == "triton-cpu" else device}
