"""`opwright demo`: a PyTorch model made faster, and then from a new op to a trained model."""

import copy
import inspect
import time
import timeit
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import opwright as ow
from opwright.cli.language import Recipe, fit, split, write
from opwright.gpt import GPT, CharTokenizer

_TIMED_SHAPE = (4096, 768)


@ow.primitive
def ripple(x: Any) -> Any:
    return x / (1 + ow.exp(-2 * x)) + 0.1 * ow.sin(x) ** 2


def _ripple_in_numpy(x: Any) -> Any:
    return x / (1 + np.exp(-2 * x)) + 0.1 * np.sin(x) ** 2


def run_demo(text: str | None, steps: int) -> None:
    if text is None:
        from pydoc_data.topics import topics

        text = "\n".join(dict.fromkeys(topics.values()))
    tokenizer, recipe = (
        CharTokenizer.train(text),
        Recipe(steps=steps, lr=2e-3, validate_every=steps),
    )
    loaders = split(tokenizer.encode(text), recipe)

    print("1. A PyTorch model, with one line added\n")
    print('model = torch.compile(model, backend="opwright")\n', flush=True)
    if find_spec("torch"):
        _time_a_pytorch_model()
    else:
        print("Install PyTorch to see this part. The others do not need it.")

    print(f"\n2. A new activation\n\n{inspect.getsource(ripple.function)}")
    _check_and_time()

    print("\n6. A GPT that uses it. Each training step is one compiled program.\n", flush=True)
    ow.seed(0)
    model = GPT(recipe.config(tokenizer.vocab_size), activation=ripple)
    loss = fit(model, *loaders, recipe)
    print(f"Validation loss {loss:.3f}; guessing would give {np.log(tokenizer.vocab_size):.3f}.")

    print("\n7. What it writes\n")
    write(model.eval(), tokenizer, text[:32].lstrip() or text[0], 400, temperature=0.7, seed=0)


def _seconds(run: Callable[[], Any]) -> float:
    return float(np.median(timeit.repeat(run, number=1, repeat=15)))


def _time_a_pytorch_model() -> None:
    import torch

    eager = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    model: Any = torch.compile(copy.deepcopy(eager), backend="opwright")
    x, incoming = torch.randn(2, 8, 128, 256)

    def gradient(model: Any) -> Any:
        return torch.autograd.grad(model(x), list(model.parameters()), incoming)[0]

    started = time.perf_counter()
    found = gradient(model)
    first_call, expected = time.perf_counter() - started, gradient(eager)
    ours, theirs = (_seconds(partial(gradient, f)) for f in (model, eager))
    print("A transformer layer, forward and backward, on 8 x 128 tokens:")
    print(f"PyTorch eager    {theirs * 1e3:6.1f} ms")
    print(f"Opwright         {ours * 1e3:6.1f} ms, {theirs / ours:.1f} times as fast")
    error = (found - expected).norm() / expected.norm()
    print(f"The first call took {first_call:.1f} s. A weight's gradients differ by {error:.0e}.")


def _check_and_time() -> None:
    x = np.random.default_rng(0).standard_normal(_TIMED_SHAPE, np.float32)
    started = time.perf_counter()
    y = ripple(x)
    first_call = time.perf_counter() - started
    error = np.abs(y - _ripple_in_numpy(x.astype(np.float64))).max()

    ow.gradcheck(ripple, x[:4, :50], order=2)
    print("3. Its first and second derivatives match finite differences.\n")
    print(f"4. Its kernels\n\n{ow.explain(ripple, x, backward=True)}\n")

    fused, unfused = (_seconds(partial(f, x)) for f in (ripple, _ripple_in_numpy))
    print(f"5. Its speed on {x.shape[0]} x {x.shape[1]} floats\n")
    print(f"NumPy, op by op  {unfused * 1e3:6.1f} ms")
    print(f"Opwright, fused  {fused * 1e3:6.1f} ms, {unfused / fused:.1f} times as fast")
    print(f"The first call took {first_call:.2f} s. The largest error is {error:.0e}.")
