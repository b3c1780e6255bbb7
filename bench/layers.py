"""Convolutions, recurrences and expert layers, each in its library's usual spelling."""

from typing import Any

from bench.ops import OpWorkload

_WITHOUT_INDUCTOR = ("eager", "jax")
"""It would unroll a thousand steps, or cannot trace shapes that depend on the data."""


def _gated_delta_rule(xp: Any, q: Any, k: Any, v: Any, gates: Any) -> Any:
    """Time is the first axis."""

    def step(state: Any, inputs: Any) -> Any:
        q, k, v, decay, rate = inputs
        state = state * decay[..., None]
        error = v - (k[..., None, :] @ state)[..., 0, :]
        state = state + k[..., None] * (rate * error)[..., None, :]
        return state, (q[..., None, :] @ state)[..., 0, :]

    k, gates = k * xp.rsqrt((k * k).sum(axis=-1, keepdims=True)), xp.sigmoid(gates + 2)
    first = xp.zeros((*k.shape[1:], v.shape[-1]))
    return xp.scan(step, first, (q, k, v, gates[..., :1], gates[..., 1:]))[1]


def _gated_recurrence(xp: Any, x: Any, gate: Any) -> Any:
    def step(state: Any, inputs: Any) -> Any:
        x, keep = inputs
        state = keep * state + (1 - keep) * x
        return state, state

    return xp.scan(step, xp.zeros(x.shape[1:]), (x, xp.sigmoid(gate)))[1]


def _experts(xp: Any, x: Any, logits: Any, up: Any, down: Any) -> Any:
    scores, chosen = xp.topk(logits, 2)
    return xp.experts(x / 16, xp.softmax(scores), chosen, up, down, xp.silu)


def _router(xp: Any, logits: Any) -> Any:
    weights = xp.topk(xp.softmax(logits), 8)[0]
    return weights / weights.sum(axis=-1, keepdims=True)


def _warp(xp: Any, image: Any, flow: Any) -> Any:
    return xp.grid_sample(image, xp.tanh(flow))


WORKLOADS = {
    "conv-strided": OpWorkload(
        "3x3 convolution with stride 2, (16, 64, 56, 56) to 128",
        [(16, 64, 56, 56), (128, 64, 3, 3)],
        lambda xp, x, weight: xp.convolve(x, weight, 2, 1),
        flops=6 * 16 * 28**2 * 128 * 64 * 9,
        output=(16, 128, 28, 28),
    ),
    "conv-transposed": OpWorkload(
        "4x4 transposed convolution with stride 2, (16, 128, 16, 16) to 64",
        [(16, 128, 16, 16), (128, 64, 4, 4)],
        lambda xp, x, weight: xp.convolve_transposed(x, weight, 2, 1),
        flops=6 * 16 * 16**2 * 128 * 64 * 16,
        output=(16, 64, 32, 32),
    ),
    "conv3d": OpWorkload(
        "3x3x3 convolution, (4, 32, 16, 16, 16)",
        [(4, 32, 16, 16, 16), (32, 32, 3, 3, 3)],
        lambda xp, x, weight: xp.convolve(x, weight, 1, 1),
        flops=6 * 4 * 16**3 * 32**2 * 27,
    ),
    "delta-rule": OpWorkload(
        "Gated delta rule, 1,024 steps of (2, 4, 64, 64)",
        [*[(1024, 2, 4, 64)] * 3, (1024, 2, 4, 2)],
        _gated_delta_rule,
        peers=_WITHOUT_INDUCTOR,
    ),
    "recurrence": OpWorkload(
        "Gated recurrence, 2,048 steps of (4, 256)",
        [(2048, 4, 256)] * 2,
        _gated_recurrence,
        peers=_WITHOUT_INDUCTOR,
    ),
    "experts": OpWorkload(
        "Top-2 of 16 experts, 2,048 tokens, 256 to 512",
        [(2048, 256), (2048, 16), (16, 256, 512), (16, 512, 256)],
        _experts,
        flops=12 * 4096 * 256 * 512,
        peers=_WITHOUT_INDUCTOR,
    ),
    "router": OpWorkload("Top-8 router, (8192, 64)", [(8192, 64)], _router, output=(8192, 8)),
    "grid-sample": OpWorkload(
        "Bilinear grid_sample, (8, 32, 64, 64)",
        [(8, 32, 64, 64), (8, 64, 64, 2)],
        _warp,
        peers=("eager", "compiled"),
    ),
}
