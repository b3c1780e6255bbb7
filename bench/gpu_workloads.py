"""The rows of `gpu_check`, with the most informative first. Each is timed forward and backward."""

import importlib.util
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import opwright as ow
from bench import layers, ops, steps
from bench.contenders import Run, torch_options
from bench.spellings import library

RIVALS = {"sdpa": "SDPA", "flex": "FlexAttention", "flash-clifford": "flash-clifford"}
"""Kernels that were written for one op."""
_CAP = 2.0
"""Low enough for the check of results to see whether it was applied."""


@dataclass(frozen=True)
class Contest:
    title: str
    shapes: list[tuple[int, ...]]
    """Of the inputs. The result has the first one's."""
    formula: Callable[..., Any]
    """Takes a namespace from `library`, then the inputs."""
    dtype: torch.dtype = torch.float32
    peers: tuple[str, ...] = ("eager", "compiled")
    special: Mapping[str, Callable[..., Callable[..., Any]]] = field(default_factory=dict)
    """By contender, what takes the inputs and gives the function to time in the formula's place."""

    @property
    def tolerance(self) -> float:
        return 3e-2 if self.dtype == torch.bfloat16 else 1e-4

    @property
    def bytes(self) -> int:
        sizes = list(map(math.prod, self.shapes))
        return self.dtype.itemsize * (3 * sum(sizes) + 2 * sizes[0])

    def reports(self) -> list[Any]:
        """Its kernels for a GPU."""
        inputs = [torch.empty(shape, dtype=self.dtype) for shape in self.shapes]
        op = ow.primitive(partial(self._function("opwright", inputs)))
        return [ow.explain(op, *inputs, backward=True, target="triton")]

    def prepare(self, contender: str, device: str) -> Run:
        place = torch_options(contender, device)["device"]
        random = torch.Generator(place).manual_seed(0)
        *inputs, incoming = (
            torch.randn(shape, generator=random, device=place, dtype=self.dtype).to(
                torch.float64 if contender == "reference" else self.dtype
            )
            for shape in (*self.shapes, self.shapes[0])
        )
        leaves = [x.requires_grad_() for x in inputs]
        return _both_ways(self._function(contender, leaves), leaves, leaves, incoming)

    def _function(self, contender: str, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        if contender in self.special:
            return self.special[contender](*inputs)
        xp = library(contender)

        def function(*arrays: Any) -> Any:
            return self.formula(xp, *arrays)

        if contender == "opwright":
            xp.gelu, xp.cumsum = ow.gelu, ow.cumsum
            return ow.primitive(function)
        xp.gelu, xp.cumsum = functional.gelu, torch.cumsum
        xp.arange, xp.zeros = (partial(x, device=inputs[0].device) for x in (xp.arange, xp.zeros))
        return torch.compile(function, fullgraph=True) if contender == "compiled" else function


@dataclass(frozen=True)
class Model:
    """PyTorch's own transformer layers, under our backend."""

    title: str
    shape: tuple[int, int, int]
    depth: int
    peers: tuple[str, ...] = ("eager", "compiled")

    @property
    def bytes(self) -> int:
        return 4 * (5 * math.prod(self.shape) + 3 * self.depth * 12 * self.shape[-1] ** 2)

    def prepare(self, contender: str, device: str) -> Run:
        torch.manual_seed(0)
        width, kind = self.shape[-1], torch_options(contender, device)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layer = partial(torch.nn.TransformerEncoderLayer, width, 4, 4 * width, **options)
        model = torch.nn.Sequential(*(layer() for _ in range(self.depth))).to(**kind)
        x, incoming = torch.randn(2, *self.shape).to(**kind)
        backend = {"opwright": "opwright", "compiled": "inductor"}.get(contender)
        function = torch.compile(model, backend=backend, fullgraph=True) if backend else model
        return _both_ways(function, [x], list(model.parameters()), incoming)


def _both_ways(function: Any, inputs: list[Any], leaves: list[Any], incoming: Any) -> Run:
    def run() -> list[Any]:
        output = function(*inputs)
        return [output.detach(), *torch.autograd.grad(output, leaves, incoming)]

    return run


def _attention(xp: Any, q: Any, k: Any, v: Any, *, is_capped: bool = False) -> Any:
    scores, position = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5, xp.arange(q.shape[-2])
    scores = _CAP * xp.tanh(scores / _CAP) if is_capped else scores
    return xp.softmax(xp.where(position[:, None] >= position, scores, -math.inf)) @ v


def _flex(q: torch.Tensor, *_: torch.Tensor, is_capped: bool = False) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def capped(score: Any, *_: Any) -> Any:
        return _CAP * torch.tanh(score / _CAP)

    length = q.shape[-2]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, q.device)
    attend = torch.compile(flex_attention, fullgraph=True)
    return partial(attend, score_mod=capped if is_capped else None, block_mask=mask)


def _mlp(xp: Any, x: Any, up: Any, down: Any) -> Any:
    return xp.gelu(x @ up * x.shape[-1] ** -0.5) @ down


def contests(shrink: Callable[[int], int] = int) -> dict[str, Any]:
    """`shrink` maps each length to the one to use."""

    def shapes(*given: tuple[int, ...]) -> list[Any]:
        return [tuple(map(shrink, shape)) for shape in given]

    heads, half = shapes((8, 12, 1024, 64)) * 3, torch.bfloat16
    return {
        "attention16": Contest(
            "Causal attention, bfloat16, (8, 12, 1024, 64)",
            heads,
            _attention,
            half,
            ("eager", "compiled", "sdpa", "flex"),
            {
                "opwright": lambda *_: partial(ow.attention, causal=True),
                "sdpa": lambda *_: partial(functional.scaled_dot_product_attention, is_causal=True),
                "flex": _flex,
            },
        ),
        "capped16": Contest(
            "Soft-capped causal attention as a formula, bfloat16, (8, 12, 1024, 64)",
            heads,
            partial(_attention, is_capped=True),
            half,
            ("eager", "compiled", "flex"),
            {"flex": partial(_flex, is_capped=True)},
        ),
        "model": Model(
            "Two transformer layers under the backend, (16, 256, 256)",
            *shapes((16, 256, 256)),
            depth=shrink(2),
        ),
        "mlp16": Contest(
            "GELU MLP, bfloat16, 8,192 rows, 768-3072-768",
            shapes((8192, 768), (768, 3072), (3072, 768)),
            _mlp,
            half,
        ),
        "conv16": Contest(
            "3x3 convolution, bfloat16, (32, 128, 56, 56)",
            [*shapes((32, 128, 56, 56)), (shrink(128), shrink(128), 3, 3)],
            lambda xp, x, weight: xp.conv2d(x, weight),
            half,
        ),
        "recurrence": Contest(
            "Gated recurrence, 2,048 steps of (8, 1024)",
            shapes((2048, 8, 1024)) * 2,
            layers.WORKLOADS["recurrence"].function,
            peers=("eager",),  # Inductor would unroll the steps.
        ),
        "cumsum": Contest(
            "`cumsum` along the first axis, (4096, 4096)",
            shapes((4096, 4096)),
            lambda xp, x: xp.cumsum(x, 0),
        ),
        "host": Contest(
            "The host's share: `x * 2.0`, (8, 64)", shapes((8, 64)), lambda _, x: x * 2.0
        ),
    }


_PRODUCTS = {
    "product3d": "fused_gelu_sgp_norm_3d",
    "product2d": "fused_gelu_sgp_norm_2d",
    "connected": "fused_gelu_fcgp_norm_3d",
}
_OTHERS = ops.WORKLOADS | steps.WORKLOADS
_FIRST = ["attention16", "capped16", "product3d", "gpt6", "model", "host", "mlp16", "recurrence"]
_FIRST += ["cumsum", "conv16", "connected", "product2d", "norm", "softmax", "gpt"]
WORKLOADS: dict[str, Any] = dict.fromkeys(_FIRST) | contests() | _OTHERS


def beside_flash_clifford(workloads: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The Clifford products, with the kernels of a checkout of that project among their peers."""
    spec = importlib.util.spec_from_file_location("flash_clifford", folder / "ops" / "__init__.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def joined(row: Any, kernel: Callable[..., Any]) -> Contest:
        plain = Contest(row.title, row.shapes, row.function)
        peers, special = (*plain.peers, "flash-clifford"), {"flash-clifford": lambda *_: kernel}
        return replace(plain, peers=peers, special=special)

    names = _PRODUCTS.keys() & workloads.keys()
    return {x: joined(workloads[x], getattr(module, _PRODUCTS[x])) for x in names}
