"""What Opwright costs besides its kernels' time: calls, compiles and memory. It needs Linux."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import opwright as ow
from bench import steps
from bench.ops import WORKLOADS
from bench.report import print_table
from bench.spellings import library
from opwright.frontend.tracing.arguments import Arguments
from opwright.gpt import GPTConfig


def in_new_process(function: Callable[..., Any], *arguments: Any, cache: str = "") -> Any:
    with (
        tempfile.TemporaryDirectory() as empty,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_with_cache, cache or empty, function, *arguments).result()


def _with_cache(folder: str, function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ["OPWRIGHT_CACHE_DIR"] = folder
    return function(*arguments)


def _small_call() -> tuple[float, float]:
    """Its seconds, and how many eager additions those are."""
    import torch

    x, op = torch.randn(8), ow.primitive(lambda x, y: x + ow.sin(x * y) ** 2)
    op(x, x)
    timers = [timeit.Timer(text, globals={"x": x, "op": op}) for text in ("op(x, x)", "x + x")]
    rounds = [[timer.timeit(1000) / 1000 for timer in timers] for _ in range(101)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return ours, ours / theirs


def _median_seconds(action: Callable[[], Any], number: int) -> float:
    return statistics.median(timeit.repeat(action, number=number, repeat=21)) / number


def _guards() -> tuple[float, float, float]:
    """The seconds of a small op's guard, of the small GPT's, and of that GPT's step."""
    x, op = np.ones(8, np.float32), ow.primitive(lambda x, y: x + ow.sin(x * y) ** 2)
    op_call = op.sorted((x, x), {})
    small = partial(op.bound(op_call)[0].guard.check, op_call)
    workload = steps.WORKLOADS["gpt"]
    step, batch = workload.step_on("cpu"), tuple(map(ow.tensor, workload.data()))
    whole = _median_seconds(lambda: step(*batch), 3)
    call = Arguments(step.signature, batch, {})
    large = partial(step.prepare(call, True)[0].guard.check, call)
    return _median_seconds(small, 10_000), _median_seconds(large, 100), whole


def _compiles(batch: int) -> int:
    product = WORKLOADS["product3d"]
    shapes = [(8, batch, 512)] * 2 + product.shapes[2:]
    replace(product, shapes=shapes).prepare("opwright")()
    return ow.stats().compiles


def _peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _memory(name: str, warm_up: list[Any], shapes: list[Any]) -> tuple[int, int]:
    """How far forward and backward raise the peak, and the bytes of their arrays."""
    import torch

    op = ow.primitive(partial(WORKLOADS[name].function, library("opwright")))

    def both_ways(shapes: list[Any]) -> int:
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        output = op(*inputs)
        incoming = torch.randn_like(output)
        gradients = torch.autograd.grad(output, inputs, incoming)
        return sum(x.nbytes for x in (*inputs, output, incoming, *gradients))

    both_ways(warm_up)  # Loads LLVM and PyTorch's autograd.
    before = _peak_bytes()
    needed = both_ways(shapes)
    return _peak_bytes() - before, needed


def _chain(count: int, x: Any, weight: Any) -> Any:
    for n in range(count):
        x = ow.tanh(x * (1 + n / count)) + x * weight[0]
    return x


def _layers(count: int, x: Any, weight: Any) -> Any:
    for _ in range(count):
        x = x + ow.gelu(ow.layer_norm(x) @ weight)
    return x


def _compile_seconds(function: Callable[..., Any], count: int) -> float:
    x, weight = np.ones((2, 64, 64), np.float32)
    ow.primitive(lambda x: x @ x + 1)(x)  # Loads LLVM, the driver and the matmul routine.
    started = time.perf_counter()
    ow.primitive(partial(function, count))(x, weight)
    return time.perf_counter() - started


def _gpt_seconds(length: int) -> float:
    ow.primitive(lambda x: x @ x + 1)(np.ones((64, 64), np.float32))
    config = GPTConfig(vocab_size=65, context=length, layers=1, heads=2, width=32)
    step = steps.StepWorkload("", length, config).prepare("opwright")
    return timeit.timeit(step, number=1)


def _rows() -> Iterator[list[str]]:
    seconds, eager_ops = in_new_process(_small_call)
    yield [
        "A forward call on 8 numbers in PyTorch tensors",
        f"{seconds * 1e6:.1f} µs, or {eager_ops:.1f} eager additions",
    ]
    small, large, step = in_new_process(_guards)
    yield ["The guard of an op that captures only `ow`", f"{small * 1e6:.2f} µs"]
    yield ["That of the 4-layer GPT's step", f"{large * 1e6:.0f} µs, or {large / step:.1%} of it"]
    with tempfile.TemporaryDirectory() as cache:
        cold, warm, resized = (in_new_process(_compiles, n, cache=cache) for n in (4096, 4096, 999))
    yield ["Kernels compiled for the Cl(3,0) product, with an empty cache", str(cold)]
    yield ["The same in a new process, and then at a new batch size", f"{warm} and {resized}"]

    shapes = WORKLOADS["product3d"].shapes
    peak, needed = in_new_process(_memory, "product3d", [(8, 2, 512)] * 2 + shapes[2:], shapes)
    yield ["Its peak memory beyond inputs, output and gradients", f"{peak / needed - 1:.1%}"]
    short, long = (
        in_new_process(_memory, "attention", [(1, 4, 64, 64)] * 3, [(1, 4, length, 64)] * 3)[0]
        for length in (4096, 16_384)
    )
    yield [
        "Peak memory of causal attention, (1, 4, T, 64), at T = 4,096 and 16,384",
        f"{short / 1e6:.0f} MB and {long / 1e6:.0f} MB",
    ]
    for title, function in (("elementwise steps", _chain), ("residual layers", _layers)):
        few, many = (
            statistics.median(in_new_process(_compile_seconds, function, n) for _ in range(3))
            for n in (100, 1000)
        )
        yield [
            f"Tracing and compiling 100 and 1,000 {title}",
            f"{few:.2f} s and {many:.2f} s, or {many / few:.1f}\N{MULTIPLICATION SIGN}",
        ]
    wide, narrow = (in_new_process(_gpt_seconds, n) for n in (48, 8))
    title = "Compiling a one-layer GPT's step, with a batch and a context of 48, and of 8"
    yield [title, f"{wide:.2f} s and {narrow:.2f} s"]


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.costs", description=__doc__).parse_args()
    print_table(["Cost", "Measured"], list(_rows()))


if __name__ == "__main__":
    main()
