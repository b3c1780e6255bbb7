"""PyTorch's 8-bit floats. A trace holds their values in float32, and only casts and moves them."""

import functools
import math
from typing import Any

import torch

from opwright.bridges.torch.eager.memory import FROM_TORCH
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.trace import as_stored, node_of, wrap
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, apply, cast, where
from opwright.ops.bits import FLOAT8, on_float8_grid
from opwright.runtime.context import current

FORMATS = {getattr(torch, f"float8_{name}"): name for name in FLOAT8}
HELD_AS = FROM_TORCH | dict.fromkeys(FORMATS, dtypes.float32)
_MOVES = (
    "alias detach clone permute transpose t select slice view _unsafe_view squeeze unsqueeze expand"
)


def is_translated(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return name == "_to_copy" or (name in _MOVES.split() and func is not torch.ops.aten.view.dtype)


def _rounded(dtype: torch.dtype, x: Node) -> Node:
    """Releases of PyTorch differ on overflow, so it is asked."""
    name = FORMATS[dtype]
    overflow = torch.tensor(math.inf).to(dtype).float().item()
    y = on_float8_grid(x, FLOAT8[name], overflow)
    return apply(ops.OVERWRITE, where(y.equals(0), 0, y), y) if name.endswith("uz") else y


@functools.cache
def _rounded_gradient(dtype: torch.dtype) -> build.NamedRule:
    def rule(g: Node, y: Node) -> Node:
        return build.custom([_rounded(dtype, g)], [g], _rounded_gradient(dtype))[0]

    return build.NamedRule(str(dtype), rule)


def converted(x: Tensor, source: torch.dtype, target: torch.dtype) -> Any:
    """The gradient of an 8-bit tensor has 8 bits too."""
    node = node_of(x)
    if source in FORMATS and source != target and current.records_gradients:
        (node,) = build.custom([node], [node], _rounded_gradient(source))
    if target in FORMATS:
        node = _rounded(target, cast(as_stored(node), dtypes.float32))
    return wrap(node).astype(HELD_AS[target])
