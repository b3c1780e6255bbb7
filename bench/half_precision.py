"""What 16-bit storage gains over our own float32. Run `python -m bench.half_precision`."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import opwright as ow
from bench.generation import NAME, PROMPT, TOKENS
from bench.report import print_table
from opwright.gpt import GPT

DTYPES = ("float32", "float16", "bfloat16")
SHAPE, ROUNDS = (8192, 1024), 7
OPS: dict[str, Callable[..., Any]] = {
    "Multiply and add": lambda a, b: a * b + a,
    "Add and RMS norm": lambda a, b: ow.rms_norm(a + b),
    "SwiGLU": lambda a, b: ow.silu(a) * b,
}


def _both_ways(formula: Callable[..., Any], dtype: str) -> Callable[[], Any]:
    op, kind = ow.primitive(formula), getattr(torch, dtype)
    a, b, incoming = (torch.randn(SHAPE, dtype=kind, requires_grad=n < 2) for n in range(3))
    return lambda: torch.autograd.grad(op(a, b), (a, b), incoming)


def _generation(dtype: str) -> Callable[[], Any]:
    model = GPT.from_pretrained(NAME).to(getattr(ow, dtype))
    return lambda: model.generate(PROMPT, TOKENS, temperature=0)


def _seconds(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _row(title: str, prepare: Callable[[str], Callable[[], Any]], repeats: int) -> list[str]:
    runs = list(map(prepare, DTYPES))
    _, *rounds = (
        [statistics.median(_seconds(run) for _ in range(repeats)) for run in runs]
        for _ in range(1 + ROUNDS)
    )
    wide, *narrow = map(statistics.median, zip(*rounds, strict=True))
    return [title, f"{1e3 * wide:,.1f}", *(f"{wide / x:.2f}" for x in narrow)]


if __name__ == "__main__":
    rows = [_row(f"{name}, {SHAPE}", partial(_both_ways, x), 5) for name, x in OPS.items()]
    rows.append(_row(f"GPT-2 small, {TOKENS} greedy tokens", _generation, 1))
    print_table(["Times as fast as float32", "float32, ms", *DTYPES[1:]], rows)
