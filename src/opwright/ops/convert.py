"""Giving a tensor another dtype, or another device."""

from typing import Any

from opwright.frontend.tensor.tape import moved
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.views import converted
from opwright.ir import dtypes
from opwright.ops.checks import method
from opwright.runtime.array_libraries import settled
from opwright.runtime.context import current, recordable
from opwright.runtime.devices import made_on, named


@method
@recordable
def astype(x: Array, dtype: Any) -> Array:
    """The same values in another dtype."""
    return converted(x, dtypes.as_dtype(dtype))


@method
def to(x: Tensor, target: Any = None, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """`x` on a device, with a dtype, or both. It is `x` itself if nothing changes."""
    device, dtype = device_and_dtype(target, dtype, device)
    if device and current.trace:
        made_on(device, lambda: None)
    elif device:
        x = moved(settled(x), device) if device != x.device else x
    return x if dtype is None or dtype == x.dtype else x.astype(dtype)


def device_and_dtype(
    target: Any, dtype: Any, device: Any
) -> tuple[str | None, dtypes.DType | None]:
    """The arguments of `to`, whose first may be either."""
    if isinstance(target, str) or type(target).__name__ == "device":
        device = target
    elif target is not None:
        dtype = target
    return device and named(device), None if dtype is None else dtypes.as_dtype(dtype)
