"""Generation: the key/value cache, the choice of each token, and the loop over them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright.errors import ArgumentError, BoundsError, DTypeError, NonFiniteError
from opwright.gpt.config import GPTConfig

Ids = NDArray[np.int64]
_SHORTEST_PROMPT = 8
_SMALLEST_CACHE = 64


def prompt_ids(ids: Any, vocab_size: int) -> Ids:
    """As (batch, time)."""
    try:
        given = np.asarray(ids)
    except ValueError:
        raise ow.ShapeError("The prompts of a batch must all have one length.") from None
    if not given.size:
        raise ArgumentError("The prompt needs at least one token.")
    if given.dtype.kind not in "iu" or given.ndim not in (1, 2):
        raise DTypeError(
            f"A prompt is token ids of shape (time,) or (batch, time), not {given.dtype} "
            f"{given.shape}. A tokenizer's encode gives them."
        )
    if (outside := given[(given < 0) | (given >= vocab_size)]).size:
        raise BoundsError(f"The id {outside[0]} is outside a vocabulary of {vocab_size}.")
    return np.atleast_2d(given).astype(np.int64)


def check_count(name: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__"):
        raise DTypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ArgumentError(f"{name} must be {least} or more, not {value}.")


def _bucket(length: int, least: int, most: int) -> int:
    """Sizes are powers of two, so that a few programs serve all prompts."""
    return min(max(least, 1 << int(length - 1).bit_length()), most)


class Cache:
    """Room for each block's keys and values. It never grows, so one program serves all tokens."""

    def __init__(self, config: GPTConfig, batch: int, tokens: int, like: ow.Tensor) -> None:
        self.capacity = _bucket(tokens, _SMALLEST_CACHE, config.context)
        shape = (batch, config.heads, self.capacity, config.width // config.heads)
        self.blocks = [
            (ow.zeros(shape, like.dtype, like.device), ow.zeros(shape, like.dtype, like.device))
            for _ in range(config.layers)
        ]

    def clear(self) -> None:
        for keys, values in self.blocks:
            keys.zero_()
            values.zero_()


class Sampler:
    """Chooses one token for each row of logits."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None):
        if not 0 <= temperature < math.inf:
            raise ArgumentError(f"temperature must be 0 or more, not {temperature}.")
        for name, value, least in (("top_k", top_k, 1), ("seed", seed, 0)):
            if value is not None:
                check_count(name, value, least)
        if not 0 < top_p <= 1:
            raise ArgumentError(f"top_p must be above 0 and at most 1, not {top_p}.")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        if temperature:
            self._random = np.random.default_rng(int(ow.randint(2**62)) if seed is None else seed)

    def __call__(self, logits: NDArray[Any]) -> Ids:
        if not np.isfinite(logits.max(-1)).all():
            raise NonFiniteError("The model's logits are not finite. Its weights may be damaged.")
        return np.array(
            [self._draw(row) for row in logits] if self._temperature else logits.argmax(-1)
        )

    def _draw(self, logits: NDArray[Any]) -> int:
        k = self._top_k or len(logits)
        ids = np.argpartition(-logits, k)[:k] if k < len(logits) else np.arange(len(logits))
        if self._top_p < 1:
            ids = ids[np.argsort(-logits[ids])]
        with np.errstate(over="ignore"):
            totals = np.cumsum(
                np.exp((logits[ids].astype(float) - logits.max()) / self._temperature)
            )
        # The fewest of the likeliest tokens whose probabilities reach `top_p`.
        kept = totals[np.searchsorted(totals, self._top_p * totals[-1])]
        return int(ids[np.searchsorted(totals, self._random.random() * kept, "right")])


def continuation(
    read: Callable[..., Any],
    cache: Cache,
    prompt: Ids,
    count: int,
    choose: Sampler,
    stop: int | None,
) -> Iterator[Ids]:
    """`read(ids, start, count, blocks)` adds tokens to the cache, and gives the next logits."""
    window, held = prompt[:, -cache.capacity :], 0
    ended = np.zeros(len(prompt), bool)
    for _ in range(count):
        fresh = window.shape[1] - held
        padded = fresh if held else _bucket(fresh, _SHORTEST_PROMPT, cache.capacity)
        ids = np.pad(window[:, held:], [(0, 0), (0, padded - fresh)])
        logits = read(ids, np.array(held), np.array(fresh), cache.blocks)
        tokens = choose(np.asarray(logits, np.result_type(logits.dtype, np.float32)))
        if stop is not None:
            tokens[ended] = stop
            ended = tokens == stop
        window, held = np.column_stack([window, tokens]), window.shape[1]
        yield tokens
        if ended.all():
            return
        if held == cache.capacity:
            # The window slides, which moves every token to a new position: none of it is reusable.
            window, held = window[:, 1:], 0
            cache.clear()
