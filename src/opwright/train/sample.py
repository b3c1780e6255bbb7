"""Text from a trained model."""

from collections.abc import Iterator

import numpy as np

import opwright as ow
from opwright.errors import ArgumentError
from opwright.gpt import GPT
from opwright.train.text import Alphabet, composed


def sample(
    model: GPT, alphabet: Alphabet, prompt: str, length: int, temperature: float, seed: int | None
) -> Iterator[str]:
    """The characters that follow `prompt`, one at a time. Temperature 0 takes the likeliest."""
    if not prompt:
        raise ArgumentError("The prompt needs at least one character.")
    return _continue(
        model.eval(), alphabet, list(alphabet.encode(composed(prompt))), length, temperature, seed
    )


def _continue(
    model: GPT,
    alphabet: Alphabet,
    ids: list[int],
    length: int,
    temperature: float,
    seed: int | None,
) -> Iterator[str]:
    logits_of = ow.jit(ow.no_grad()(model.forward))
    random = np.random.default_rng(seed)
    # Always a whole window, so one program serves. No position sees the padding after it.
    window = np.zeros((1, model.config.context), np.int32)
    for _ in range(length):
        recent = ids[-window.size :]
        window[0, : len(recent)] = recent
        logits = logits_of(window)[0, len(recent) - 1]
        # The greatest logit after Gumbel noise is a draw from their softmax.
        ids.append(int(np.argmax(logits + temperature * random.gumbel(size=logits.shape))))
        yield alphabet.characters[ids[-1]]
