"""Greedy generation with GPT-2, beside `transformers`. The weights come from the hub."""

from dataclasses import dataclass

from bench.contenders import Run
from opwright.gpt import GPT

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
