"""The checks that PyTorch's kernels make, and that fake tensors leave out."""

import functools
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from opwright.bridges.torch.aten import outs
from opwright.bridges.torch.aten.interpolating import interpolate
from opwright.bridges.torch.aten.sizes import present
from opwright.bridges.torch.eager.memory import TO_TORCH
from opwright.errors import BoundsError, Error, TraceError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.trace import node_of, source_line, wrap
from opwright.ir import build, dtypes
from opwright.ir.dtypes import DType
from opwright.ir.node import cast
from opwright.ir.sizes import is_symbolic
from opwright.ir.strides import strides_like
from opwright.ops.checks import checked, integers


class CheckError(Error, RuntimeError):
    """A value that PyTorch's op does not take."""


class PositionError(BoundsError, RuntimeError):
    """An index outside its axis. PyTorch raises either class, depending on the op."""


def position(index: Tensor, size: int, what: str = "The index", from_end: bool = False) -> Tensor:
    """`index`, checked when the program runs. With `from_end`, -1 is the last position."""
    if size == 0 and index.size:
        raise PositionError(f"{what} cannot point into an axis of length 0.")
    bounds = build.Bounds(-size if from_end else 0, size, what, source_line(), PositionError)
    return wrap(checked(integers("Indexing", "an index", index), bounds))


def require(holds: Any, message: str) -> None:
    """Raises unless all of `holds` is true: at once for a Python bool, or else in each run."""
    if isinstance(holds, Tensor):
        bounds = build.Bounds(0, 1, message, source_line(), CheckError, is_index=False)
        checked(cast(node_of(~holds), dtypes.int64), bounds)
    elif not holds:
        raise CheckError(message)


def is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


def held(value: Any, dtype: DType) -> Any:
    """A number as PyTorch converts it to fill a tensor of `dtype`. One that overflows raises."""
    if is_symbolic(value):
        return dtypes.as_scalar(value, dtype)
    if not isinstance(value, Tensor):
        return torch.empty(2, dtype=TO_TORCH[dtype], device="cpu").fill_(value)[0].item()
    if dtype.kind not in "bc" and value.dtype.kind not in "bc" and value.dtype != dtype:
        wide = value.astype(dtypes.float64)
        if dtypes.is_inexact(dtype):
            size = abs(wide)
            fits = ~((size > torch.finfo(TO_TORCH[dtype]).max) & (size < float("inf")))
        else:
            limits = torch.iinfo(TO_TORCH[dtype])
            # A negative integer wraps around in an unsigned dtype.
            wraps = dtype.kind == "u" and value.dtype.kind == "i"
            fits = (wide >= float(-limits.max if wraps else limits.min)) & (
                wide <= float(limits.max)
            )
        require(fits, f"The value cannot be converted to {dtype} without overflow.")
    return value.astype(dtype)


_MOST_REHEARSED_ELEMENTS = 1 << 18
_OF_ANY_SIZE = """
    mm bmm mv dot addmm baddbmm addmv _softmax _log_softmax cumsum sort floor_divide masked_fill
    gather scatter scatter_add index_select index_add index_copy index_fill index_put embedding
    nll_loss_forward nll_loss2d_forward binary_cross_entropy mse_loss huber_loss smooth_l1_loss
    amax amin aminmax
"""
"""Their arguments still fit each other when every length is cut to 2."""
_NEED_TRUE_VALUES = ("_assert_async", "repeat_interleave")


def rehearse(func: Any, args: Any, kwargs: Any, result: Any) -> tuple[int, ...] | None:
    """Runs the real op on harmless values, for its errors about dtypes, shapes and numbers.

    Gives the result's strides if they are not the fake's, as happens with `channels_last`.
    """
    name, tags = func.overloadpacket.__name__.removesuffix("_"), func.tags
    tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
    if (
        func.namespace != "aten"
        or func.is_view
        or torch.Tag.inplace_view in tags
        or name in _NEED_TRUE_VALUES
        or any(x.device.type != "cpu" for x in tensors)
    ):
        return None
    is_elementwise = torch.Tag.pointwise in tags or name == "floor_divide"
    compares_strides = (
        not (is_elementwise or func._schema.is_mutable)
        and isinstance(result, torch.Tensor)
        and any(suggest_memory_format(x) != torch.contiguous_format for x in tensors)
    )
    is_large = (
        sum(present(x.numel()) for x in tensors) > _MOST_REHEARSED_ELEMENTS and not compares_strides
    )
    if is_large and not (is_elementwise or name in _OF_ANY_SIZE.split()):
        return None
    if torch.Tag.nondeterministic_seeded in tags:
        if all(x.name != "generator" for x in func._schema.arguments):
            return None
        kwargs = kwargs | {"generator": torch.Generator()}

    def harmless(x: torch.Tensor) -> torch.Tensor:
        """An integer may be an index, or in arithmetic a divisor."""
        value, (shape, strides) = is_elementwise or x.is_floating_point(), _layout(x)
        if compares_strides:
            return torch.empty_strided(shape, strides, dtype=x.dtype, device="cpu").fill_(value)
        lengths = [min(n, 2) for n in shape] if is_large else shape
        return torch.full(lengths, value, dtype=x.dtype, device="cpu")

    with _disable_current_modes():
        args, kwargs = tree_map(present, tree_map_only(torch.Tensor, harmless, (args, kwargs)))
        try:
            real = func(*args, **kwargs)
        except RuntimeError as error:
            # The program may be meant for a GPU, which has more kernels for 16-bit floats.
            if not any(f"not implemented for '{x}'" in str(error) for x in ("Half", "BFloat16")):
                raise
            return None
    # Later results are by-products, whose form varies with the device.
    for x, fake in zip(tree_leaves(real)[:1], tree_leaves(result), strict=False):
        is_compared = isinstance(x, torch.Tensor) and isinstance(fake, torch.Tensor)
        if is_compared and (x.dtype != fake.dtype or not (is_large or x.shape == _layout(fake)[0])):
            raise TraceError(
                f"from_torch cannot translate {func} of these arguments, for which PyTorch's fake "
                "tensors give the wrong shape or dtype."
            )
    if not compares_strides:
        return None
    axes = zip(real.shape, real.stride(), _layout(result)[1], strict=True)
    differs = any(n > 1 and a != b for n, a, b in axes)
    return strides_like(real.shape, real.stride(), result.shape) if differs else None


def _layout(x: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(map(present, x.shape)), tuple(map(present, x.stride()))


def check_positions(index: torch.Tensor, size: int) -> None:
    """`position` for PyTorch's tensors: the look-up is never computed, but its check is."""
    torch.arange(size, device=index.device).index_select(0, index.reshape(-1))


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """On fake tensors, PyTorch's own only compares the labels with each class."""
    result = functional.one_hot(input, num_classes)
    check_positions(input, result.shape[-1])
    return result


def _quantile(function: Any, input: torch.Tensor, q: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(q, torch.Tensor):
        torch._assert_async(is_probability(q).all(), "A quantile must lie between 0 and 1.")
    return function(input, q, *args, **kwargs)


def _matrix_rank(*args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> Any:
    """On fake tensors, PyTorch's own never writes to `out`."""
    result = torch.linalg.matrix_rank(*args, **kwargs)
    if out is None:
        return result
    require(torch.can_cast(result.dtype, out.dtype), f"{result.dtype} does not fit {out.dtype}.")
    return outs.written(out, result)


_QUANTILES = (torch.quantile, torch.nanquantile, torch.Tensor.quantile, torch.Tensor.nanquantile)
COMPOSITES: dict[Any, Any] = {
    functional.one_hot: _one_hot,
    functional.interpolate: interpolate,
    torch.linalg.matrix_rank: _matrix_rank,
    **{function: functools.partial(_quantile, function) for function in _QUANTILES},
}
"""What to call in the place of functions that lose checks or symbols before an op is dispatched."""
