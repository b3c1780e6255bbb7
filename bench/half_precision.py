"""What narrow storage gains over our own float32. Run `python -m bench.half_precision`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import opwright as ow
from bench.generation import NAME, PROMPT, TOKENS
from bench.report import print_table
from bench.rounds import medians
from opwright import nn
from opwright.gpt import GPT

DTYPES = ("float32", "float16", "bfloat16", "int8")
SHAPE = (8192, 1024)
OPS: dict[str, Callable[..., Any]] = {
    "Multiply and add": lambda a, b: a * b + a,
    "Add and RMS norm": lambda a, b: ow.rms_norm(a + b),
    "SwiGLU": lambda a, b: ow.silu(a) * b,
}


def _both_ways(formula: Callable[..., Any], dtype: str) -> Callable[[], Any]:
    op, kind = ow.primitive(formula), getattr(torch, dtype)
    a, b, incoming = (torch.randn(SHAPE, dtype=kind, requires_grad=n < 2) for n in range(3))
    return lambda: torch.autograd.grad(op(a, b), (a, b), incoming)


class _Quantised(nn.Module):
    """A linear layer with int8 weights, and a scale for each output."""

    def __init__(self, weight: ow.Tensor, bias: ow.Tensor | None) -> None:
        self.scales, self.bias = abs(weight.detach()).max(1, keepdims=True) / 127, bias
        self.codes = ow.round(weight.detach() / self.scales).astype(ow.int8)

    def forward(self, x: ow.Tensor) -> Any:
        return ow.linear(x, self.codes * self.scales, self.bias)


def _in_int8(model: GPT) -> GPT:
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear):
                setattr(parent, name, _Quantised(layer.weight, layer.bias))
    model.config = replace(model.config, tie_embeddings=False)
    model.lm_head = _Quantised(model.wte.weight, None)
    return model


def _generation(dtype: str) -> Callable[[], Any]:
    model = GPT.from_pretrained(NAME)
    model = _in_int8(model) if dtype == "int8" else model.to(getattr(ow, dtype))
    return lambda: model.generate(PROMPT, TOKENS, temperature=0)


def _row(title: str, runs: list[Callable[[], Any]], repeats: int) -> list[str]:
    wide, *narrow = medians(runs, repeats)
    return [title, f"{1e3 * wide:,.1f}", *(f"{wide / x:.2f}" for x in narrow)]


if __name__ == "__main__":
    rows = [
        _row(f"{name}, {SHAPE}", [_both_ways(f, x) for x in DTYPES[:3]], 5)
        for name, f in OPS.items()
    ]
    rows.append(_row(f"GPT-2 small, {TOKENS} greedy tokens", [*map(_generation, DTYPES)], 1))
    print_table(["Times as fast as float32", "float32, ms", *DTYPES[1:]], rows)
