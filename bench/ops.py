"""The op workloads. Each is timed forward and backward, with a gradient for every input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import opwright as ow
from bench.contenders import PEERS, Run, torch_options
from bench.spellings import library


@dataclass(frozen=True)
class OpWorkload:
    title: str
    shapes: list[tuple[int, ...]]
    """Of the inputs."""
    function: Callable[..., Any]
    """Takes a namespace from `library`, then the inputs."""
    flops: float = 0
    output: tuple[int, ...] | None = None
    """Its shape, if that is not the first input's."""
    is_transposed: bool = False
    """The first input lies in memory by columns, except for JAX, whose arrays have no strides."""
    peers: tuple[str, ...] = tuple(PEERS)

    @property
    def bytes(self) -> int:
        """Each input is read twice and its gradient written; the output and its gradient once."""
        return 4 * (
            3 * sum(map(math.prod, self.shapes)) + 2 * math.prod(self.output or self.shapes[0])
        )

    def reports(self) -> list[Any]:
        """Its kernels for a GPU."""
        op = ow.primitive(partial(self.function, library("opwright")))
        arrays = [np.empty(shape, np.float32) for shape in self.shapes]
        return [ow.explain(op, *arrays, backward=True, target="triton")]

    def prepare(self, contender: str, device: str = "cpu") -> Run:
        random = np.random.default_rng(0)
        shapes = (*self.shapes, self.output or self.shapes[0])
        *inputs, cotangent = (random.standard_normal(shape, np.float32) for shape in shapes)
        xp = library(contender)

        def function(*arrays: Any) -> Any:
            return self.function(xp, *arrays)

        if contender == "jax":
            return _jax_run(function, inputs, cotangent)
        import torch

        if contender == "opwright":
            function = ow.primitive(function)
        elif contender == "compiled":
            torch.compiler.reset()  # After another shape, it would compile for any size.
            function = torch.compile(function, fullgraph=True)
        kind = torch_options(contender, device)
        leaves = [torch.tensor(array, **kind, requires_grad=True) for array in inputs]
        if self.is_transposed:
            leaves[0] = leaves[0].detach().mT.contiguous().mT.requires_grad_()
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
