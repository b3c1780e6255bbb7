"""The op workloads. Each is timed forward and backward, with a gradient for every input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import opwright as ow
from bench.contenders import Run, torch_options
from opwright import clifford
from opwright.clifford.table import product_table


@dataclass(frozen=True)
class OpWorkload:
    title: str
    shapes: list[tuple[int, ...]]
    """Of the inputs. The output has the shape of the first."""
    function: Callable[..., Any]
    """Takes a namespace from `library`, then the inputs."""
    flops: float = 0

    @property
    def bytes(self) -> int:
        """Each input is read twice and its gradient written; the output and its gradient once."""
        return 4 * (3 * sum(map(math.prod, self.shapes)) + 2 * math.prod(self.shapes[0]))

    def reports(self) -> list[Any]:
        """Its kernels for a GPU."""
        op = ow.primitive(partial(self.function, library("opwright")))
        arrays = [np.empty(shape, np.float32) for shape in self.shapes]
        return [ow.explain(op, *arrays, backward=True, target="triton")]

    def prepare(self, contender: str, device: str = "cpu") -> Run:
        random = np.random.default_rng(0)
        *inputs, cotangent = (
            random.standard_normal(shape, np.float32) for shape in (*self.shapes, self.shapes[0])
        )
        xp = library(contender)

        def function(*arrays: Any) -> Any:
            return self.function(xp, *arrays)

        if contender == "jax":
            return _jax_run(function, inputs, cotangent)
        import torch

        if contender == "opwright":
            function = ow.primitive(function)
        elif contender == "compiled":
            function = torch.compile(function, fullgraph=True)
        kind = torch_options(contender, device)
        leaves = [torch.tensor(array, **kind, requires_grad=True) for array in inputs]
        incoming = torch.tensor(cotangent, **kind)

        def run() -> list[Any]:
            output = function(*leaves)
            return [output.detach(), *torch.autograd.grad(output, leaves, incoming)]

        return run


def _jax_run(function: Callable[..., Any], inputs: list[Any], cotangent: Any) -> Run:
    import jax

    @jax.jit
    def both_ways(arrays: list[Any], incoming: Any) -> list[Any]:
        output, pull_back = jax.vjp(function, *arrays)
        return [output, *pull_back(incoming)]

    arguments = jax.block_until_ready(jax.device_put((inputs, cotangent)))
    return lambda: jax.block_until_ready(both_ways(*arguments))


def library(contender: str) -> SimpleNamespace:
    """Each library's best ordinary spelling of what the workloads need."""
    if contender == "opwright":
        products = {
            (4, 2): clifford.fused_gelu_sgp_norm_2d,
            (8, 2): clifford.fused_gelu_sgp_norm_3d,
            (8, 3): clifford.fused_gelu_fcgp_norm_3d,
        }
        return SimpleNamespace(
            sin=ow.sin,
            silu=ow.silu,
            softmax=ow.softmax,
            add_norm=ow.fused_add_norm,
            pad_time=lambda x, n: ow.pad(x, ((0, 0), (n, 0), (0, 0))),
            product=lambda x, y, weight: products[len(x), weight.ndim](x, y, weight),
            attention=lambda *x: ow.attention(*x, causal=True),
            conv2d=lambda x, w: ow.conv2d(x, w, padding=1, groups=x.shape[1] // w.shape[1]),
            fft=ow,
        )
    if contender == "jax":
        import jax
        import jax.numpy as jnp

        xp = SimpleNamespace(
            sin=jnp.sin,
            silu=jax.nn.silu,
            softmax=jax.nn.softmax,
            add_norm=lambda x, r, w, b: jax.nn.standardize(x + r, epsilon=1e-5) * w + b,
            pad_time=lambda x, n: jnp.pad(x, ((0, 0), (n, 0), (0, 0))),
            attention=lambda *x: jax.nn.dot_product_attention(
                *(y.swapaxes(1, 2) for y in x), is_causal=True
            ).swapaxes(1, 2),
            conv2d=lambda x, w: jax.lax.conv_general_dilated(
                x, w, (1, 1), "SAME", feature_group_count=x.shape[1] // w.shape[1]
            ),
            fft=jnp.fft,
            erf=jax.lax.erf,
            rsqrt=jax.lax.rsqrt,
            stack=jnp.stack,
            unstack=jnp.unstack,
        )
    else:
        import torch
        from torch.nn import functional

        xp = SimpleNamespace(
            sin=torch.sin,
            silu=functional.silu,
            softmax=lambda x: torch.softmax(x, -1),
            add_norm=lambda x, r, w, b: functional.layer_norm(x + r, w.shape, w, b),
            pad_time=lambda x, n: functional.pad(x, (0, 0, n, 0)),
            attention=lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True),
            conv2d=lambda x, w: functional.conv2d(x, w, padding=1, groups=x.shape[1] // w.shape[1]),
            fft=torch.fft,
            erf=torch.erf,
            rsqrt=torch.rsqrt,
            stack=torch.stack,
            unstack=lambda x: x.contiguous().unbind(),
        )
    tables = {2**n: product_table((1,) * n) for n in (2, 3)}
    xp.product = lambda x, y, weight: _weighted_product(xp, tables[len(x)], x, y, weight)
    return xp


def _weighted_product(xp: Any, table: Any, x: Any, y: Any, weight: Any) -> Any:
    """Component by component, which is several times faster than an einsum with the table."""

    def gelu(multivector: Any) -> list[Any]:
        parts = xp.unstack(multivector)
        gate = 0.5 + 0.5 * xp.erf(parts[0] * math.sqrt(0.5))
        return [part * gate for part in parts]

    def total(terms: list[Any]) -> Any:
        return sum(terms[1:], terms[0])

    def path_sum(terms: list[Any]) -> Any:
        (first_sign, i, j), *others = terms
        value = left[i] * right[j]
        for sign, i, j in others:
            value = value + left[i] * right[j] if sign == first_sign else value - left[i] * right[j]
        return value

    def weighted(path: int, terms: list[Any]) -> Any:
        signed = terms[0].sign * weights[path]
        return path_sum(terms) @ signed if weight.ndim == 3 else signed * path_sum(terms)

    left, right = gelu(x), gelu(y)
    weights = xp.unstack(weight if weight.ndim == 3 else weight.T)
    out = [total([weighted(*item) for item in paths.items()]) for paths in table.terms]
    scales = []
    for grade in range(table.grades[-1] + 1):
        squares = total([c * c for c, own in zip(out, table.grades, strict=True) if own == grade])
        scales.append(xp.rsqrt(squares.mean(-1)[..., None] + 1e-6))
    return xp.stack([c * scales[grade] for c, grade in zip(out, table.grades, strict=True)])


def _snake(xp: Any, x: Any, alpha: Any) -> Any:
    return x + xp.sin(alpha * x) ** 2 / (alpha + 1e-9)


def _dynamic_conv(xp: Any, x: Any, weights: Any) -> Any:
    time, taps = weights.shape[1:]
    padded = xp.pad_time(x, taps - 1)
    terms = [padded[:, k : k + time] * weights[:, :, k : k + 1] for k in range(taps)]
    return sum(terms[1:], terms[0])


def _product(xp: Any, x: Any, y: Any, weight: Any) -> Any:
    return xp.product(x, y, weight)


WORKLOADS = {
    "product3d": OpWorkload(
        "Weighted product, Cl(3,0), (8, 4096, 512)", [(8, 4096, 512)] * 2 + [(512, 20)], _product
    ),
    "product2d": OpWorkload(
        "Weighted product, Cl(2,0), (4, 4096, 512)", [(4, 4096, 512)] * 2 + [(512, 10)], _product
    ),
    "connected": OpWorkload(
        "Fully connected product, Cl(3,0), (8, 1024, 256)",
        [(8, 1024, 256)] * 2 + [(20, 256, 256)],
        _product,
        flops=6 * 44 * 1024 * 256**2,
    ),
    "snake": OpWorkload("Snake activation, (4096, 768)", [(4096, 768), (768,)], _snake),
    "conv": OpWorkload(
        "Causal dynamic convolution, (16, 512, 256), 7 taps",
        [(16, 512, 256), (16, 512, 7)],
        _dynamic_conv,
    ),
    "swiglu": OpWorkload(
        "SwiGLU, (4096, 1024)", [(4096, 1024)] * 2, lambda xp, a, b: xp.silu(a) * b
    ),
    "softmax": OpWorkload("Softmax, (4096, 1024)", [(4096, 1024)], lambda xp, x: xp.softmax(x)),
    "norm": OpWorkload(
        "Add and layer norm, (4096, 768)",
        [(4096, 768)] * 2 + [(768,)] * 2,
        lambda xp, *arrays: xp.add_norm(*arrays),
    ),
    "matmul": OpWorkload("Matmul, 1000³", [(1000, 1000)] * 2, lambda xp, a, b: a @ b, flops=6e9),
    "attention": OpWorkload(
        "Causal attention, (2, 4, 1024, 64)",
        [(2, 4, 1024, 64)] * 3,
        lambda xp, *arrays: xp.attention(*arrays),
        flops=6 * 8 * 1024**2 * 64,
    ),
    "conv2d": OpWorkload(
        "3x3 convolution, (16, 64, 32, 32)",
        [(16, 64, 32, 32), (64, 64, 3, 3)],
        lambda xp, x, weight: xp.conv2d(x, weight),
        flops=6 * 16 * 32**2 * 64**2 * 9,
    ),
    "depthwise": OpWorkload(
        "Depthwise 3x3 convolution, (16, 128, 32, 32)",
        [(16, 128, 32, 32), (128, 1, 3, 3)],
        lambda xp, x, weight: xp.conv2d(x, weight),
    ),
    "fft": OpWorkload(
        "Circular convolution by FFT, (1024, 1024)",
        [(1024, 1024), (1024,)],
        lambda xp, x, weight: xp.fft.irfft(xp.fft.rfft(x) * xp.fft.rfft(weight)),
    ),
}
