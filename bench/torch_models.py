"""The training steps in PyTorch, with its fused attention and fused optimizers."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from bench.contenders import Run, torch_options


def mlp_logits(w: dict[str, Any], x: Any) -> Any:
    for layer in (0, 2):
        x = functional.linear(x, w[f"{layer}.weight"], w[f"{layer}.bias"]).relu()
    return functional.linear(x, w["4.weight"], w["4.bias"])


def gpt_logits(config: Any, w: dict[str, Any], ids: Any) -> Any:
    batch, time = ids.shape

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w.get(f"{name}.bias"))

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    x = functional.embedding(ids, w["wte.weight"]) + w["wpe.weight"][:time]
    for n in range(config.layers):
        parts = linear(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn").chunk(3, -1)
        q, k, v = (part.view(batch, time, config.heads, -1).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(mixed.transpose(1, 2).reshape(x.shape), f"h.{n}.attn.c_proj")
        hidden = functional.gelu(linear(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc"))
        x = x + linear(hidden, f"h.{n}.mlp.c_proj")
    return functional.linear(norm(x, "ln_f"), w["wte.weight"])


def make_run(
    contender: str,
    config: Any,
    weights: dict[str, Any],
    inputs: Any,
    targets: Any,
    rate: float,
    device: str = "cpu",
) -> Run:
    floats = torch_options(contender, device)
    integers = floats | {"dtype": torch.int64}
    w = {name: torch.tensor(x, **floats, requires_grad=True) for name, x in weights.items()}
    inputs = torch.tensor(inputs, **(integers if config else floats))
    targets = torch.tensor(targets, **integers)
    logits_of = partial(gpt_logits, config) if config else mlp_logits

    def loss_of(w: dict[str, Any], inputs: Any, targets: Any) -> Any:
        return functional.cross_entropy(logits_of(w, inputs).flatten(0, -2), targets.flatten())

    if contender == "compiled":
        loss_of = torch.compile(loss_of, fullgraph=True)
    if config:
        groups = [
            {"params": [x for x in w.values() if x.ndim >= 2], "weight_decay": 0.1},
            {"params": [x for x in w.values() if x.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.99), fused=True)
    else:
        optimizer = torch.optim.Adam(w.values(), rate, fused=True)

    def run() -> list[Any]:
        loss = loss_of(w, inputs, targets)
        loss.backward()
        if config:
            torch.nn.utils.clip_grad_norm_(w.values(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return run
