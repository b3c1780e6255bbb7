"""Opwright: write an op once, and get its shapes, its derivatives and its fused kernels."""

from opwright import bridges as _bridges  # noqa: F401
from opwright.errors import Error, ShapeError
from opwright.frontend.context import no_grad
from opwright.frontend.derivatives import grad, stop_gradient, value_and_grad
from opwright.frontend.explain import explain
from opwright.frontend.generator import seed
from opwright.frontend.gradcheck import gradcheck
from opwright.frontend.jit import jit
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Tensor
from opwright.ir.dtypes import float32, float64, int8, int32, int64, uint8
from opwright.ops.activate import dropout, gelu, log_softmax, relu, sigmoid, silu, softmax
from opwright.ops.attention import attention
from opwright.ops.contract import embedding, linear, matmul
from opwright.ops.create import arange, full, one_hot, ones, ones_like, tensor, tril, triu, zeros, zeros_like
from opwright.ops.elementwise import abs, add, ceil, clip, cos, divide, erf, exp, expm1, floor, floor_divide, isfinite, isnan, log, log1p, maximum, minimum, multiply, negative, power, remainder, round, rsqrt, sign, sin, sqrt, subtract, tanh, where
from opwright.ops.indexing import scatter_add, take, take_along_axis
from opwright.ops.loss import cross_entropy, mse_loss
from opwright.ops.normalise import fused_add_norm, layer_norm, rms_norm
from opwright.ops.random import rand, randint, randn
from opwright.ops.reduce import all, any, argmax, argmin, logsumexp, max, mean, min, std, sum, var
from opwright.ops.shape import broadcast_to, concat, expand_dims, flip, pad, permute, reshape, split, squeeze, stack, swapaxes, transpose, unstack
from opwright.targets.cpu.cache import stats
from opwright.targets.cpu.team import set_num_threads
from opwright.ir.dtypes import boolean as bool

__all__ = ['Error', 'ShapeError', 'Tensor', 'abs', 'add', 'all', 'any', 'arange', 'argmax', 'argmin', 'attention', 'bool', 'broadcast_to', 'ceil', 'clip', 'concat', 'cos', 'cross_entropy', 'divide', 'dropout', 'embedding', 'erf', 'exp', 'expand_dims', 'explain', 'expm1', 'flip', 'float32', 'float64', 'floor', 'floor_divide', 'full', 'fused_add_norm', 'gelu', 'grad', 'gradcheck', 'int32', 'int64', 'int8', 'isfinite', 'isnan', 'jit', 'layer_norm', 'linear', 'log', 'log1p', 'log_softmax', 'logsumexp', 'matmul', 'max', 'maximum', 'mean', 'min', 'minimum', 'mse_loss', 'multiply', 'negative', 'no_grad', 'one_hot', 'ones', 'ones_like', 'pad', 'permute', 'power', 'primitive', 'rand', 'randint', 'randn', 'relu', 'remainder', 'reshape', 'rms_norm', 'round', 'rsqrt', 'scatter_add', 'seed', 'set_num_threads', 'sigmoid', 'sign', 'silu', 'sin', 'softmax', 'split', 'sqrt', 'squeeze', 'stack', 'stats', 'std', 'stop_gradient', 'subtract', 'sum', 'swapaxes', 'take', 'take_along_axis', 'tanh', 'tensor', 'transpose', 'tril', 'triu', 'uint8', 'unstack', 'value_and_grad', 'var', 'where', 'zeros', 'zeros_like']
