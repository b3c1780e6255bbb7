"""The training steps in JAX, each one `jax.jit` program that donates its state."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bench.contenders import Run


def mlp_logits(w: dict[str, Any], x: Any) -> Any:
    for layer in (0, 2):
        x = jax.nn.relu(x @ w[f"{layer}.weight"].T + w[f"{layer}.bias"])
    return x @ w["4.weight"].T + w["4.bias"]


def gpt_logits(config: Any, w: dict[str, Any], ids: Any) -> Any:
    def norm(x: Any, name: str) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"]

    x = w["wte.weight"][ids] + w["wpe.weight"]
    for n in range(config.layers):
        parts = jnp.split(norm(x, f"h.{n}.ln_1") @ w[f"h.{n}.attn.c_attn.weight"].T, 3, -1)
        q, k, v = (part.reshape(*ids.shape, config.heads, -1) for part in parts)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x = x + mixed @ w[f"h.{n}.attn.c_proj.weight"].T
        hidden = norm(x, f"h.{n}.ln_2") @ w[f"h.{n}.mlp.c_fc.weight"].T
        x = x + jax.nn.gelu(hidden, approximate=False) @ w[f"h.{n}.mlp.c_proj.weight"].T
    return norm(x, "ln_f") @ w["wte.weight"].T


def make_run(
    contender: str, config: Any, weights: dict[str, Any], inputs: Any, targets: Any, rate: float
) -> Run:
    logits_of = partial(gpt_logits, config) if config else mlp_logits
    beta2, decay = (0.99, 0.1) if config else (0.999, 0.0)

    def loss_of(w: dict[str, Any], inputs: Any, targets: Any) -> Any:
        scores = jax.nn.log_softmax(logits_of(w, inputs))
        return -jnp.take_along_axis(scores, targets[..., None], -1).mean()

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, inputs: Any, targets: Any) -> Any:
        w, means, squares, count = state
        loss, grads = jax.value_and_grad(loss_of)(w, inputs, targets)
        if config:
            norm = jnp.sqrt(sum((g * g).sum() for g in grads.values()))
            grads = {name: g * jnp.minimum(1, 1 / (norm + 1e-6)) for name, g in grads.items()}
        count += 1
        for name, g in grads.items():
            means[name] = 0.9 * means[name] + 0.1 * g
            squares[name] = beta2 * squares[name] + (1 - beta2) * g * g
            size = jnp.sqrt(squares[name] / (1 - beta2**count)) + 1e-8
            kept = 1 - rate * decay * (g.ndim >= 2)
            w[name] = kept * w[name] - rate / (1 - 0.9**count) * means[name] / size
        return (w, means, squares, count), loss

    w = jax.tree.map(jnp.array, weights)
    state = (w, jax.tree.map(jnp.zeros_like, w), jax.tree.map(jnp.zeros_like, w), jnp.zeros(()))
    data = jax.block_until_ready(jax.device_put((inputs, targets)))

    def run() -> list[Any]:
        nonlocal state
        state, loss = jax.block_until_ready(step(state, *data))
        return [loss]

    return run
