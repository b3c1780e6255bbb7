"""The language model."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

import opwright as ow
from opwright import nn
from opwright.errors import ArgumentError, DTypeError
from opwright.gpt import folders
from opwright.gpt.blocks import INITIAL_SCALE, Activation, Block, Memory, dropout_rate
from opwright.gpt.config import GPTConfig
from opwright.gpt.decoding import Cache, Ids, Sampler, check_count, continuation, prompt_ids
from opwright.gpt.tokenizers import Tokenizer


def _tanh_gelu(x: Any) -> Any:
    return ow.gelu(x, "tanh")


_ACTIVATIONS: dict[str, Activation] = {
    "gelu": ow.gelu,
    "gelu_new": _tanh_gelu,
    "relu": ow.relu,
    "silu": ow.silu,
}
"""Those that a file can name."""


class GPT(nn.Module):
    """Maps token ids (batch, time) to logits (batch, time, vocab_size) for each next token.

    `activation` is any function of one tensor. With `gradient_checkpointing`, the backward pass
    runs each block again instead of storing its values.
    """

    def __init__(
        self,
        config: GPTConfig,
        activation: Activation = ow.gelu,
        *,
        gradient_checkpointing: bool = False,
    ) -> None:
        self.config, self._recomputes = config, gradient_checkpointing
        self.wte = nn.Embedding(config.vocab_size, config.width)
        self.wpe = nn.Embedding(config.context, config.width)
        self.drop = nn.Dropout(dropout_rate(config, config.embedding_dropout))
        self.h = nn.ModuleList(Block(config, activation, n) for n in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width, config.eps, bias=config.bias)
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=INITIAL_SCALE)
        if not config.tie_embeddings:
            self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
            nn.init.normal_(self.lm_head.weight, std=INITIAL_SCALE)

    def forward(self, ids: Any) -> Any:
        if not hasattr(ids, "ndim"):
            raise DTypeError(f"GPT needs an array, not {type(ids).__name__}. Use ow.tensor.")
        if ids.ndim != 2 or not 0 < ids.shape[1] <= self.config.context:
            raise ow.ShapeError(
                f"GPT needs ids of shape (batch, time) with time from 1 to {self.config.context}, "
                f"not {ids.shape}."
            )
        x = self.drop(self.wte(ids) + self.wpe.weight[: ids.shape[1]])
        for block in self.h:
            x = ow.checkpoint(block)(x) if self._recomputes else block(x)
        return self._logits(x)

    def _logits(self, x: ow.Tensor) -> Any:
        x = self.ln_f(x)
        return ow.linear(x, self.wte.weight) if self.config.tie_embeddings else self.lm_head(x)

    def stream(
        self,
        ids: Any,
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop: int | None = None,
        seed: int | None = None,
    ) -> Iterator[Any]:
        """Continues `ids`, and gives each new token as soon as it is chosen.

        A prompt of shape (time,) gives ints, and one of (batch, time) an array for each step.
        Temperature 0 takes the likeliest token. It ends once every row has given `stop`.
        """
        prompt = prompt_ids(ids, self.config.vocab_size)
        check_count("max_new_tokens", max_new_tokens, 0)
        choose = Sampler(temperature, top_k, top_p, seed)
        tokens = continuation(
            self._next_logits,
            self._cache(prompt, max_new_tokens),
            prompt,
            max_new_tokens,
            choose,
            stop,
        )
        return tokens if np.ndim(ids) == 2 else (int(row[0]) for row in tokens)

    def generate(self, ids: Any, max_new_tokens: int, **options: Any) -> ow.Tensor:
        """`ids`, followed by all that `stream` gives."""
        new = [np.expand_dims(x, -1) for x in self.stream(ids, max_new_tokens, **options)]
        return ow.tensor(np.concatenate([ids, *new], -1), ow.int64)

    def _cache(self, prompt: Ids, more: int) -> Cache:
        return Cache(self.config, len(prompt), prompt.shape[1] + more, self.wte.weight)

    @cached_property
    def _next_logits(self) -> Any:
        return ow.jit(self._read_tokens)

    @ow.no_grad()
    def _read_tokens(self, ids: Any, start: Any, count: Any, cache: list[Any]) -> Any:
        """Adds the first `count` of `ids` to the cache at `start`. Gives the last one's logits."""
        offsets = ow.arange(ids.shape[1])
        positions, is_real = start + offsets, offsets < count
        x = self.drop(self.wte(ids) + self.wpe(positions))
        for block, (keys, values) in zip(self.h, cache, strict=True):
            x = block(x, Memory(keys, values, positions, is_real))
        # A sum needs no index check, which would keep the cache from being written in place.
        last = ow.where((offsets == count - 1)[:, None], x, 0).sum(1)
        return self._logits(last)

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], **options: Any) -> Self:
        """A GPT-2 from the Hugging Face hub or a folder, or a model of ours, in evaluation mode."""
        with folders.reading(name_or_folder):
            config, activation, weights = folders.read_model(name_or_folder)
            if activation not in _ACTIVATIONS and "activation" not in options:
                raise ArgumentError(f"pass activation=, since it was trained with {activation!r}.")
            stream = ow.get_rng_state()
            model = cls(config, **{"activation": _ACTIVATIONS.get(activation), **options})
            ow.set_rng_state(stream)
            model.load_state_dict(weights)
        return model.eval()

    def save_pretrained(
        self, folder: str | os.PathLike[str], tokenizer: Tokenizer | None = None
    ) -> Path:
        """Writes what `from_pretrained` and `opwright generate` read, and returns its path."""
        if tokenizer and tokenizer.vocab_size > self.config.vocab_size:
            raise ArgumentError(
                f"The tokenizer has {tokenizer.vocab_size} tokens, but the model only "
                f"{self.config.vocab_size}."
            )
        used = self.h[0].mlp.activation
        activation = next((name for name, f in _ACTIVATIONS.items() if f is used), "its own")
        stored = folders.Stored(self.config, activation, self.state_dict())
        return folders.write_model(
            Path(folder).expanduser(), stored, tokenizer.to_dict() if tokenizer else None
        )
