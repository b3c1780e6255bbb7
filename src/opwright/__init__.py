"""Opwright: write an op once, and get its shapes, its derivatives and its fused kernels."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from opwright import bridges as _bridges  # noqa: F401
from opwright import telemetry
from opwright.bridges.torch import from_torch
from opwright.errors import Error, ShapeError
from opwright.exporting import export, load_exported
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tools.compare import compare
from opwright.frontend.tools.computation_graph import computation_graph
from opwright.frontend.tools.explain import explain
from opwright.frontend.tools.gradcheck import gradcheck
from opwright.frontend.tools.profile import profile
from opwright.frontend.tracing.jit import jit
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.transforms.derivatives import stop_gradient
from opwright.frontend.transforms.functional import (
    grad,
    hessian,
    jacobian,
    jvp,
    value_and_grad,
    vjp,
)
from opwright.frontend.transforms.lazy import lazy
from opwright.ir import dtypes as _dtypes
from opwright.ir.dtypes import boolean as bool
from opwright.ir.dtypes import (
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int32,
    int64,
    uint8,
)
from opwright.ops.activate import (
    dropout,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from opwright.ops.attention import attention, rotary_pos_embedding
from opwright.ops.bits import bitcast, round_float8
from opwright.ops.contract import (
    cross,
    dot,
    embedding,
    grouped_matmul,
    linear,
    low_rank_matmul,
    matmul,
    outer,
)
from opwright.ops.convolve import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from opwright.ops.create import (
    arange,
    eye,
    full,
    linspace,
    one_hot,
    ones,
    ones_like,
    tensor,
    tril,
    triu,
    zeros,
    zeros_like,
)
from opwright.ops.dynamic_conv import dynamic_conv
from opwright.ops.einsum import einsum
from opwright.ops.elementwise import (
    abs,
    add,
    arccos,
    arcsin,
    arctan,
    arctan2,
    ceil,
    clip,
    cos,
    cosh,
    divide,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    fmod,
    isfinite,
    isnan,
    left_shift,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    remainder,
    right_shift,
    round,
    rsqrt,
    sign,
    sin,
    sinh,
    sqrt,
    subtract,
    tan,
    tanh,
    where,
)
from opwright.ops.fourier import fft, ifft, irfft, rfft
from opwright.ops.indexing import take, take_along_axis
from opwright.ops.loss import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    contrastive_loss,
    cross_entropy,
    focal_loss,
    hinge_loss,
    l1_loss,
    mse_loss,
    multi_margin_loss,
    nll_loss,
)
from opwright.ops.matrices import det, diagonal, inv, solve_triangular
from opwright.ops.normalise import batch_norm, fused_add_norm, group_norm, layer_norm, rms_norm
from opwright.ops.pool import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from opwright.ops.precision import autocast
from opwright.ops.probabilities import as_logits
from opwright.ops.random import rand, randint, randn
from opwright.ops.recompute import checkpoint, chunked
from opwright.ops.recurrent import cummax, cummin, cumprod, cumsum, logcumsumexp, stateful_update
from opwright.ops.reduce import (
    all,
    any,
    argmax,
    argmin,
    logsumexp,
    max,
    mean,
    min,
    norm,
    prod,
    std,
    sum,
    var,
)
from opwright.ops.sample import grid_sample
from opwright.ops.scan import scan
from opwright.ops.scatter import scatter_add, scatter_reduce
from opwright.ops.shape import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    concat,
    expand_dims,
    flatten,
    flip,
    pad,
    permute,
    repeat,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
    unfold,
    unstack,
)
from opwright.ops.sort import argsort, searchsorted, sort, top_k, topk
from opwright.ops.sparse import sparse
from opwright.ops.special import arccosh, arcsinh, arctanh, digamma, erfc, erfinv, lgamma, polygamma
from opwright.optim.scaler import GradScaler
from opwright.runtime.context import no_grad, portable
from opwright.runtime.debug import debug
from opwright.runtime.generator import get_rng_state, seed, set_rng_state
from opwright.storage import load, save
from opwright.targets.llvm.cache import stats
from opwright.targets.llvm.team import set_num_threads
from opwright.telemetry import gate_by_metric, telemetry_probe

__version__ = "0.1.0"

if _TYPE_CHECKING:
    from opwright.ir.dtypes import bfloat16
else:

    def __getattr__(name: str) -> _dtypes.DType:
        """bfloat16 is made on first use, since its library can be slow to import."""
        if name != "bfloat16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _dtypes.bfloat16

    def __dir__() -> list[str]:
        return [*globals(), "bfloat16"]


__all__ = [
    "Error",
    "GradScaler",
    "ShapeError",
    "Tensor",
    "abs",
    "add",
    "all",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argsort",
    "as_logits",
    "attention",
    "autocast",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bfloat16",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "bitcast",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "ceil",
    "checkpoint",
    "chunked",
    "clip",
    "compare",
    "complex64",
    "complex128",
    "computation_graph",
    "concat",
    "contrastive_loss",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cos",
    "cosh",
    "cross",
    "cross_entropy",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "debug",
    "det",
    "diagonal",
    "digamma",
    "divide",
    "dot",
    "dropout",
    "dynamic_conv",
    "einsum",
    "embedding",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expand_dims",
    "explain",
    "expm1",
    "export",
    "eye",
    "fft",
    "flatten",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "fmod",
    "focal_loss",
    "from_torch",
    "full",
    "fused_add_norm",
    "gate_by_metric",
    "gelu",
    "get_rng_state",
    "grad",
    "gradcheck",
    "grid_sample",
    "group_norm",
    "grouped_matmul",
    "hessian",
    "hinge_loss",
    "ifft",
    "int8",
    "int32",
    "int64",
    "inv",
    "irfft",
    "isfinite",
    "isnan",
    "jacobian",
    "jit",
    "jvp",
    "l1_loss",
    "layer_norm",
    "lazy",
    "leaky_relu",
    "left_shift",
    "lgamma",
    "linear",
    "linspace",
    "load",
    "load_exported",
    "log",
    "log1p",
    "log2",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "low_rank_matmul",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mse_loss",
    "multi_margin_loss",
    "multiply",
    "negative",
    "nll_loss",
    "no_grad",
    "norm",
    "one_hot",
    "ones",
    "ones_like",
    "outer",
    "pad",
    "permute",
    "polygamma",
    "portable",
    "power",
    "primitive",
    "prod",
    "profile",
    "rand",
    "randint",
    "randn",
    "relu",
    "remainder",
    "repeat",
    "reshape",
    "rfft",
    "right_shift",
    "rms_norm",
    "roll",
    "rotary_pos_embedding",
    "round",
    "round_float8",
    "rsqrt",
    "save",
    "scan",
    "scatter_add",
    "scatter_reduce",
    "searchsorted",
    "seed",
    "set_num_threads",
    "set_rng_state",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "solve_triangular",
    "sort",
    "sparse",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "stateful_update",
    "stats",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "telemetry",
    "telemetry_probe",
    "tensor",
    "top_k",
    "topk",
    "transpose",
    "tril",
    "triu",
    "uint8",
    "unfold",
    "unstack",
    "value_and_grad",
    "var",
    "vjp",
    "where",
    "zeros",
    "zeros_like",
]
