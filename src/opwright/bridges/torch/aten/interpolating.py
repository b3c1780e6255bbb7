"""`interpolate` for symbolic sizes. PyTorch's own asks for the value of every length."""

import inspect
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from opwright.bridges.torch.aten.sizes import present, twins

_SIGNATURE = inspect.signature(functional.interpolate)
_OPS = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    **{mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear")},
}


def interpolate(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    given = _SIGNATURE.bind(input, *args, **kwargs).arguments
    mode, size, scale = given.get("mode", "nearest"), given.get("size"), given.get("scale_factor")
    is_rare = given.get("antialias") or given.get("recompute_scale_factor") or mode not in _OPS
    if is_rare or not twins():
        return functional.interpolate(input, *args, **kwargs)
    with _disable_current_modes():  # For its errors.
        model = torch.empty(tuple(map(present, input.shape)), dtype=input.dtype, device="meta")
        functional.interpolate(model, *tree_map(present, args), **tree_map(present, kwargs))
    axes = input.ndim - 2
    lengths: Any
    scales: Any
    lengths, scales = (x if isinstance(x, list | tuple) else [x] * axes for x in (size, scale))
    if size is None:
        pairs = zip(input.shape[2:], scales, strict=True)
        lengths = [n * int(x) if x == int(x) else int(int(n) * x) for n, x in pairs]
    corners = [bool(given.get("align_corners"))] * ("linear" in mode)
    return getattr(torch.ops.aten, f"{_OPS[mode]}{axes}d").default(
        input, lengths, *corners, *scales
    )
