"""Greedy generation with GPT-2, beside `transformers`. The weights come from the hub."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import opwright as ow
from bench.contenders import Run
from opwright.gpt import GPT, GPTConfig

NAME = "openai-community/gpt2"
PROMPT = [464, 3616, 286, 1204, 318]
TOKENS = 100
_WEIGHTS_READ = 123_653_376
"""All but the table of positions."""


@dataclass(frozen=True)
class GenerationWorkload:
    title: str = f"GPT-2 small, {TOKENS} greedy tokens"
    peers: tuple[str, ...] = ("eager",)
    flops: int = 2 * _WEIGHTS_READ * TOKENS
    bytes: int = 4 * _WEIGHTS_READ * TOKENS

    def reports(self) -> list[Any]:
        """Its kernels for a GPU. All blocks have the same, so two will do, with any weights."""
        sizes = {"vocab_size": 50_257, "context": 1024, "heads": 12, "width": 768}
        model = GPT(GPTConfig(**sizes, layers=2, bias=True), partial(ow.gelu, approximate="tanh"))
        cache = model.eval()._cache(np.array([PROMPT]), TOKENS).blocks
        calls = [(np.zeros((1, n), np.int64), np.array(0), np.array(1), cache) for n in (8, 1)]
        return [ow.explain(model._next_logits, *call, target="triton") for call in calls]

    def prepare(self, contender: str) -> Run:
        if contender == "opwright":
            ours = GPT.from_pretrained(NAME)
            return lambda: [ours.generate(PROMPT, TOKENS, temperature=0)]
        import torch
        import transformers

        dtype = torch.float64 if contender == "reference" else torch.float32
        theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
        prompt = torch.tensor([PROMPT])
        options = {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0, "do_sample": False}
        generate = torch.inference_mode()(theirs.generate)
        return lambda: [generate(prompt, max_new_tokens=TOKENS, **options)[0]]


WORKLOADS = {"gpt2": GenerationWorkload()}
