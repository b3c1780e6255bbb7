"""Ops from recent papers, each written as its formula reads. The compiler knows none of them."""

import math
from typing import Any

from bench.ops import OpWorkload


def _rms_normed(xp: Any, x: Any) -> Any:
    return x * xp.rsqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)


def _gated_rms_norm(xp: Any, x: Any, gate: Any, weight: Any) -> Any:
    return _rms_normed(xp, x * xp.silu(gate)) * weight


def _capped_cross_entropy(xp: Any, logits: Any) -> Any:
    labels = xp.arange(len(logits)) * 31 % logits.shape[1]
    return xp.cross_entropy(30 * xp.tanh(logits / 30), labels)


def _jensen_shannon(xp: Any, student: Any, teacher: Any) -> Any:
    log_p, log_q = xp.log_softmax(student), xp.log_softmax(teacher)
    p, q = xp.exp(log_p), xp.exp(log_q)
    log_mean = xp.log((p + q) / 2)
    return (p * (log_p - log_mean) + q * (log_q - log_mean)).sum(axis=-1) / 2


def _dynamic_tanh(xp: Any, x: Any, alpha: Any, weight: Any, bias: Any) -> Any:
    return xp.tanh(alpha * x) * weight + bias


def _selective_scan(xp: Any, x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    """Time is the first axis."""
    decay = -xp.exp(a)

    def step(state: Any, inputs: Any) -> Any:
        x, delta, b, c = inputs
        state = xp.exp(delta[..., None] * decay) * state + (delta * x)[..., None] * b[:, None]
        return state, (state * c[:, None]).sum(axis=-1)

    first = xp.zeros((*x.shape[1:], a.shape[1]))
    return xp.scan(step, first, (x, xp.softplus(delta), b, c))[1]


def _radial_basis(xp: Any, distances: Any, centres: Any, widths: Any) -> Any:
    envelope = (xp.cos(distances * (math.pi / 5)) + 1) / 2
    return xp.exp(-(((distances[:, None] - centres) * widths) ** 2)) * envelope[:, None]


def _group_norm_silu(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    return xp.silu(xp.group_norm(x, 32, weight, bias))


def _normed_rotary(xp: Any, x: Any, weight: Any, cos: Any, sin: Any) -> Any:
    x, half = _rms_normed(xp, x) * weight, x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return xp.concat([a * cos - b * sin, a * sin + b * cos], axis=-1)


def _response_norm(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    energy = xp.sqrt((x * x).sum(axis=(1, 2), keepdims=True))
    return weight * (x * energy / (energy.mean(axis=-1, keepdims=True) + 1e-6)) + bias + x


def _poly_norm(xp: Any, x: Any, weights: Any) -> Any:
    return sum(weights[n] * _rms_normed(xp, x**n) for n in (1, 2, 3)) + weights[0]


def _rational(xp: Any, x: Any, above: Any, below: Any) -> Any:
    """Each group of features has its own coefficients."""
    groups = x.reshape(len(x), len(above), -1)

    def polynomial(coefficients: Any) -> Any:
        total = coefficients[:, :1]
        for n in range(1, coefficients.shape[1]):
            total = total * groups + coefficients[:, n : n + 1]
        return total

    return (polynomial(above) / (1 + (polynomial(below) * groups) ** 2)).reshape(x.shape)


def _token_shift(xp: Any, x: Any, mix: Any) -> Any:
    return x + (xp.pad_time(x, 1)[:, :-1] - x) * xp.sigmoid(mix)


WORKLOADS = {
    "gated-norm": OpWorkload(
        "Gated RMS norm, (4096, 1024)", [(4096, 1024)] * 2 + [(1024,)], _gated_rms_norm
    ),
    "capped-loss": OpWorkload(
        "Soft-capped cross-entropy, (512, 8192)",
        [(512, 8192)],
        _capped_cross_entropy,
        output=(512,),
    ),
    "jensen-shannon": OpWorkload(
        "Jensen-Shannon loss, (512, 8192)", [(512, 8192)] * 2, _jensen_shannon, output=(512,)
    ),
    "dynamic-tanh": OpWorkload(
        "Dynamic tanh, (4096, 768)", [(4096, 768), (1,), (768,), (768,)], _dynamic_tanh
    ),
    "selective-scan": OpWorkload(
        "Selective scan, 64 steps of (8, 256, 16)",
        [(64, 8, 256)] * 2 + [(256, 16)] + [(64, 8, 16)] * 2,
        _selective_scan,
    ),
    "radial-basis": OpWorkload(
        "Radial basis expansion, (65536, 64)",
        [(65536,), (64,), (64,)],
        _radial_basis,
        output=(65536, 64),
    ),
    "group-norm": OpWorkload(
        "Group norm and SiLU, (16, 256, 32, 32)",
        [(16, 256, 32, 32), (256,), (256,)],
        _group_norm_silu,
    ),
    "normed-rotary": OpWorkload(
        "Query norm and rotary positions, (8, 16, 512, 64)",
        [(8, 16, 512, 64), (64,), (512, 32), (512, 32)],
        _normed_rotary,
    ),
    "response-norm": OpWorkload(
        "Global response norm, (16, 28, 28, 256)",
        [(16, 28, 28, 256), (256,), (256,)],
        _response_norm,
    ),
    "poly-norm": OpWorkload("PolyNorm, (4096, 1024)", [(4096, 1024), (4,)], _poly_norm),
    "rational": OpWorkload(
        "Grouped rational activation, (4096, 768)", [(4096, 768), (8, 6), (8, 4)], _rational
    ),
    "token-shift": OpWorkload(
        "Token shift, (16, 512, 512)", [(16, 512, 512), (512,)], _token_shift
    ),
}
