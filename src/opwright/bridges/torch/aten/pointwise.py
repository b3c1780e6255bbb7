"""Entries for arithmetic, comparisons and activations."""

import functools
import math
from typing import Any

import numpy as np
import torch

from opwright.bridges.torch.aten.checks import held, require
from opwright.bridges.torch.aten.entries import Entry, backward_of, for_all, only_if
from opwright.bridges.torch.eager.memory import FROM_TORCH
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.custom import graded
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import dtypes, ops
from opwright.ir.node import Node, apply, where
from opwright.ops import activate, create, special
from opwright.ops import elementwise as each
from opwright.ops.bits import bits_of, from_bits
from opwright.ops.checks import promoted


def _add(a: Any, b: Any, *old: Any, alpha: Any = 1, subtracts: bool = False) -> Any:
    if (alpha := [*old, alpha][0]) == 1:
        return each.subtract(a, b) if subtracts else each.add(a, b)
    return each.add_scaled(a, b, alpha, subtracts=subtracts)


def _check_divisor(a: Any, b: Any) -> None:
    dividend, divisor = promoted((a, b))[0]
    if dividend.size and not divisor.is_inexact:
        is_safe = wrap(divisor.differs(0)) if isinstance(b, Tensor) else b != 0
        require(is_safe, "ZeroDivisionError: an integer is divided by zero.")


def _floor_divide(a: Any, b: Any) -> Any:
    _check_divisor(a, b)
    return each.floor_divide(a, b)


def _remainder(a: Any, b: Any) -> Any:
    _check_divisor(a, b)
    return each.remainder(a, b)


def _fmod(a: Any, b: Any) -> Any:
    _check_divisor(a, b)
    return each.fmod(a, b)


def _copy_sign(x: Tensor, model: Any) -> Any:
    if not isinstance(model, Tensor):
        return abs(x) * math.copysign(1, model)
    y = each.where(_sign_bit(model), -abs(x), abs(x))
    return graded(y, y + each.floor(model))  # The model gets a gradient of zero, and not none.


def _sign_bit(x: Tensor) -> Any:
    return wrap(bits_of(node_of(x)) < 0) if dtypes.is_inexact(x.dtype) else x < 0


def _next_after(x: Node, goal: Node) -> Node:
    bits, goal_bits = bits_of(x), bits_of(goal)
    tiniest = (goal_bits & np.iinfo(bits.dtype).min) + 1
    stepped = where(x.equals(0), tiniest, where((x < goal).equals(x > 0), bits + 1, bits - 1))
    y = where(x.equals(goal), goal, from_bits(stepped, x.dtype))
    y = where(x.differs(x) | goal.differs(goal), math.nan, y)
    return apply(ops.OVERWRITE, y, where(x.equals(goal), 0, x))


def _fraction_and_exponent(x: Tensor) -> Any:
    only_if(x.dtype not in dtypes.HALF_FLOATS, f"of {x.dtype}")
    limits = np.finfo(x.dtype)
    is_tiny, is_plain = abs(x) < float(limits.tiny), (x != 0) & each.isfinite(x)
    normal = each.where(is_tiny, x * 2.0**limits.nmant, x)
    biased = bits_of(node_of(abs(normal))) >> limits.nmant
    exponent = wrap(biased) + (limits.minexp - is_tiny * limits.nmant)
    # Half of the scale, which for the greatest numbers would itself be subnormal.
    scale = from_bits(
        apply(ops.MAX, 2 * limits.maxexp - 2 - biased, 0) + 1 << limits.nmant, x.dtype
    )
    return each.where(is_plain, normal * wrap(scale) * 0.25, x), each.where(is_plain, exponent, 0)


def _polygamma(order: int, x: Tensor) -> Any:
    only_if(order < 100, "of this order")
    return special.polygamma(order, x)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return each.divide(*_converted((a, b), to_floats=True))
    floored = _floor_divide(a, b)
    if rounding_mode == "floor":
        return floored
    if dtypes.is_inexact(floored.dtype):
        return _truncated(each.divide(a, b))
    return floored + ((floored < 0) & (each.remainder(a, b) != 0))


def _truncated(x: Tensor) -> Any:
    return each.where(x < 0, each.ceil(x), each.floor(x))


def _rounded(x: Tensor, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return each.round(x / scale) * scale
    return each.round(x * scale) / scale if decimals else each.round(x)


def _times_log(log: Entry) -> Entry:
    """It is 0 where `x` is. PyTorch's decomposition also loses the gradient of `x` there."""

    def entry(x: Any, y: Any) -> Any:
        logarithm = log(y)
        is_void = each.equal(x, 0) & ~each.isfinite(logarithm) & ~each.isnan(y)
        is_flat = is_void & ~(logarithm > 0)
        return graded(*(x * each.where(mask, 0, logarithm) for mask in (is_void, is_flat)))

    return entry


def _entropy(x: Tensor) -> Any:
    inside = -x * each.log(x)
    return graded(each.where(x < 0, -math.inf, each.where(x == 0, 0, inside)), inside)


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    """No gradient passes where a comparison meets NaN, nor to a lower bound that ties the upper."""
    value = each.clip(x, low, high)
    if low is None or high is None:
        bound = high if low is None else low
        inside, outside = (x <= high, x > high) if low is None else (x >= low, x < low)
        return graded(value, each.where(inside, x, each.where(outside, bound, 0)))
    to_low, to_high = (x < low) & each.less(low, high), (x > high) | each.less(high, low)
    bounds = each.where(to_low, low, each.where(to_high, high, 0))
    return graded(value, each.where((x >= low) & (x <= high), x, bounds))


def _hardtanh(x: Tensor, *bounds: Any) -> Any:
    low, high = bounds if dtypes.is_inexact(x.dtype) else map(int, bounds)
    return each.where(x <= low, min(low, high), each.where(x >= high, high, x))


def _threshold(x: Tensor, bound: Any, value: Any) -> Any:
    if not dtypes.is_inexact(x.dtype):
        bound, value = held(bound, x.dtype), held(value, x.dtype)
    return each.where(x <= bound, value, x)


def _hardswish(x: Tensor) -> Any:
    middle = each.where(x < 3, x * (x + 3) / 6, x)
    return graded(each.where(x <= -3, x * 0, middle), each.where(x <= -3, 0, middle))


def _elu(x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1) -> Any:
    """At 0 it has the slope of its negative side, and no curvature."""
    z, above = x * input_scale, x * scale
    below = each.expm1(z) * (alpha * scale)
    slope = each.where(x == 0, create.full((), alpha * scale * input_scale, x.dtype), scale)
    return graded(each.where(x > 0, above, below), each.where(x < 0, below, x * slope))


def _elu_backward(grad: Tensor, *args: Any) -> Any:
    alpha, scale, input_scale, is_result, x = args
    curved = each.where(x < 0, x, x.detach())
    below = curved + alpha * scale if is_result else each.exp(curved * input_scale) * alpha * scale
    return each.where(x <= 0, grad * input_scale * below, grad * scale)


def _logit(x: Tensor, eps: float | None) -> Any:
    value = x
    if eps is not None and eps >= 0:
        value, x = each.where(x < eps, eps, each.clip(x, None, 1 - eps)), _clamp(x, eps, 1 - eps)
    return graded(each.log(value / (1 - value)), each.log(x) - each.log1p(-x))


def _shrunk_backward(grad: Tensor, x: Tensor, bound: float) -> Any:
    return each.where((x >= -bound) & (x <= bound), 0, grad)


def _compared(function: Entry) -> Entry:
    """A tensor without axes takes the dtype of a float tensor that has some."""

    def entry(*pair: Any) -> Any:
        if all(isinstance(x, Tensor) for x in pair):
            single, many = sorted(pair, key=lambda x: x.ndim)
            is_real = single.dtype.kind != "c"
            if many.ndim and not single.ndim and is_real and dtypes.is_inexact(many.dtype):
                pair = tuple(x.astype(many.dtype) for x in pair)
        return function(*pair)

    return entry


def _converted(args: Any, *, to_floats: bool) -> Any:
    """Integers in the float dtype that PyTorch computes in."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if all(dtypes.is_inexact(x.dtype) for x in tensors):
        return args
    if any(dtypes.is_inexact(x.dtype) for x in tensors):
        dtype = promoted(tensors)[0][0].dtype
    elif to_floats or any(isinstance(x, float | complex) for x in args):
        dtype = FROM_TORCH[torch.get_default_dtype()]
    else:
        return args

    def is_converted(x: Any) -> bool:
        # A single integer, such as a count to divide by, keeps its digits beside 16-bit floats.
        is_kept = isinstance(x, Tensor) and not x.ndim and dtype in dtypes.HALF_FLOATS
        return isinstance(x, Tensor) and not dtypes.is_inexact(x.dtype) and not is_kept

    return [x.astype(dtype) if is_converted(x) else x for x in args]


def _converting(entry: Entry, *, to_floats: bool) -> Entry:
    return lambda *args, **options: entry(*_converted(args, to_floats=to_floats), **options)


def _truth(x: Tensor) -> Tensor:
    return x.astype(dtypes.boolean)


_TO_FLOATS = "cos cosh erf exp exp2 expm1 log log1p log2 rsqrt sin sinh sqrt tan tanh"
_OF_FLOATS: dict[str, Entry] = {
    **{name: getattr(each, name) for name in _TO_FLOATS.split()},
    **{name: getattr(each, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2")},
    **{name: getattr(special, f"arc{name[1:]}") for name in ("asinh", "acosh", "atanh")},
    **{name: getattr(special, name) for name in ("lgamma", "digamma", "erfc")},
    "erfinv": special.erfinv,
    "special_ndtri": special.ndtri,
    "special_zeta": special.zeta,
    "polygamma": _polygamma,
    "polygamma_": lambda x, order: x.copy_(_polygamma(order, x)),
    "nextafter": lambda *pair: each.compute("nextafter", _next_after, *pair, kinds="f"),
    "special_erfcx": special.erfcx,
    **for_all(
        "i0 special_modified_bessel_i0", functools.partial(special.bessel_i, order=0, scaled=False)
    ),
    "special_i0e": functools.partial(special.bessel_i, order=0, scaled=True),
    **for_all(
        "special_i1 special_modified_bessel_i1",
        functools.partial(special.bessel_i, order=1, scaled=False),
    ),
    "special_i1e": functools.partial(special.bessel_i, order=1, scaled=True),
    "copysign": _copy_sign,
    "sigmoid": activate.sigmoid,
    "reciprocal": lambda x: 1 / x,
    "log10": lambda x: each.log(x) / math.log(10),
    "logit": _logit,
    "special_entr": _entropy,
    "xlogy": _times_log(each.log),
    "special_xlog1py": _times_log(each.log1p),
}
_OF_ANY: dict[str, Entry] = {
    "add": _add,
    "sub": functools.partial(_add, subtracts=True),
    "rsub": lambda a, b, *old, alpha=1: _add(b, a, *old, alpha=alpha, subtracts=True),
    "mul": each.multiply,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "fmax": lambda a, b: each.where((a >= b) | each.isnan(b), a, b),
    "fmin": lambda a, b: each.where((a <= b) | each.isnan(b), a, b),
    "pow": each.power,
    **for_all("clamp clamp_min", _clamp),
    "clamp_max": lambda x, bound: _clamp(x, None, bound),
    "lt": _compared(each.less),
    "le": _compared(each.less_equal),
    "gt": _compared(lambda a, b: each.less(b, a)),
    "ge": _compared(lambda a, b: each.less_equal(b, a)),
    "eq": _compared(each.equal),
    "ne": _compared(each.not_equal),
}
_SAME_NAME = "abs bitwise_and bitwise_or bitwise_xor ceil floor isnan maximum minimum where"

TABLE: dict[str, Entry] = {
    **{name: _converting(entry, to_floats=True) for name, entry in _OF_FLOATS.items()},
    **{name: _converting(entry, to_floats=False) for name, entry in _OF_ANY.items()},
    **{name: getattr(each, name) for name in _SAME_NAME.split()},
    "signbit": _sign_bit,
    "frexp": _fraction_and_exponent,
    "neg": each.negative,
    **for_all("sign sgn", lambda x: each.where(each.isnan(x), 0, each.sign(x))),
    "round": _rounded,
    "trunc": _truncated,
    "isinf": lambda x: (
        (abs(x.real) == math.inf) | (abs(x.imag) == math.inf)
        if x.dtype.kind == "c"
        else abs(x) == math.inf
    ),
    "bitwise_not": each.invert,
    **for_all("bitwise_left_shift __lshift__", each.left_shift),
    **for_all("bitwise_right_shift __rshift__", each.right_shift),
    "logical_not": lambda x: ~_truth(x),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "masked_fill": lambda x, mask, value: each.where(mask, held(value, x.dtype), x),
    # Activations
    **{
        name: getattr(activate, name) for name in ("relu", "leaky_relu", "silu", "softplus", "gelu")
    },
    "hardtanh": _hardtanh,
    "threshold": _threshold,
    "hardswish": _hardswish,
    "hardsigmoid": lambda x: graded(
        each.where(x <= -3, 0, each.where(x >= 3, 1, (x + 3) / 6)), each.where(abs(x) < 3, x / 6, 0)
    ),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "log_sigmoid_forward": lambda x: (activate.log_sigmoid(x), each.exp(-abs(x)).detach()),
    "elu_backward": _elu_backward,
    "log_sigmoid_backward": lambda grad, x, buffer: backward_of(activate.log_sigmoid)(grad, x),
    **for_all("hardshrink_backward softshrink_backward", _shrunk_backward),
}
