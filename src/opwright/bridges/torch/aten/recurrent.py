"""PyTorch's recurrent layers. On fakes, they would go through each of their steps in Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from opwright.frontend.tracing.primitive import primitive
from opwright.ops import cells

CELLS: dict[Any, cells.Cell] = {
    torch.lstm: cells.lstm_cell,
    torch.gru: cells.gru_cell,
    torch.rnn_relu: cells.relu_cell,
    torch.rnn_tanh: cells.tanh_cell,
}
_through_layers = primitive(cells.through_layers)


def as_scans(inlined: Callable[..., Any], func: Any, args: Any) -> tuple[Any, ...] | None:
    """The results. None for a projection or narrow floats, and on a GPU, which has cuDNN."""
    x, state, flat, has_biases, layers, dropout, is_training, is_both_ways, batch_first = args
    state, directions = tuple(state) if func is torch.lstm else (state,), 1 + is_both_ways
    each = 4 if has_biases else 2
    is_plain = len(flat) == each * layers * directions and x.dtype in (torch.float32, torch.float64)
    if not (is_plain and all(y.is_cpu and y.dtype == x.dtype for y in (x, *state, *flat))):
        return None
    if torch.is_autocast_enabled("cpu") or 0 in x.shape:
        return None
    weights = [(*flat[n : n + each], None, None)[:4] for n in range(0, len(flat), each)]
    options = {"cell": CELLS[func], "directions": directions, "dropout": dropout * is_training}
    x = x.transpose(0, 1) if batch_first else x
    y, last = inlined(_through_layers, (x, state, weights), options)
    return y.transpose(0, 1) if batch_first else y, *last


def on_zeros(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the forms of its results."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes(), torch.random.fork_rng([]):
            zeros = tree_map_only(torch.Tensor, _zeros_for, (args, kwargs))
            results = function(*zeros[0], **zeros[1])
        if not args[0].is_cuda:
            return results
        return tree_map_only(torch.Tensor, lambda y: _fake_for(y, args[0].device), results)

    return call


def _zeros_for(fake: torch.Tensor) -> torch.Tensor:
    return torch.zeros(fake.shape, dtype=fake.dtype, requires_grad=fake.requires_grad)


def _fake_for(real: torch.Tensor, place: torch.device) -> torch.Tensor:
    fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=place)
    return fake.requires_grad_(real.requires_grad)
