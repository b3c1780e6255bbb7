"""`opwright demo`: from a new op to a trained model."""

import inspect
import time
import timeit
from functools import partial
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

    print(f"1. A new activation\n\n{inspect.getsource(ripple.function)}")
    _check_and_time()

    print("\n5. A GPT that uses it. Each training step is one compiled program.\n", flush=True)
    ow.seed(0)
    model = GPT(recipe.config(tokenizer.vocab_size), activation=ripple)
    loss = fit(model, *loaders, recipe)
    print(f"Validation loss {loss:.3f}; guessing would give {np.log(tokenizer.vocab_size):.3f}.")

    print("\n6. What it writes\n")
    write(model.eval(), tokenizer, text[:32].lstrip() or text[0], 400, temperature=0.7, seed=0)


def _check_and_time() -> None:
    x = np.random.default_rng(0).standard_normal(_TIMED_SHAPE, np.float32)
    started = time.perf_counter()
    y = ripple(x)
    first_call = time.perf_counter() - started
    error = np.abs(y - _ripple_in_numpy(x.astype(np.float64))).max()

    ow.gradcheck(ripple, x[:4, :50], order=2)
    print("2. Its first and second derivatives match finite differences.\n")
    print(f"3. Its kernels\n\n{ow.explain(ripple, x, backward=True)}\n")

    fused, unfused = (
        np.median(timeit.repeat(partial(f, x), number=1, repeat=15))
        for f in (ripple, _ripple_in_numpy)
    )
    print(f"4. Its speed on {x.shape[0]} x {x.shape[1]} floats\n")
    print(f"NumPy, op by op  {unfused * 1e3:6.1f} ms")
    print(f"Opwright, fused  {fused * 1e3:6.1f} ms, {unfused / fused:.1f} times as fast")
    print(f"The first call took {first_call:.2f} s. The largest error is {error:.0e}.")
