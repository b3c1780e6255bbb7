import math

import numpy as np
import torch
from torch.nn import functional

import opwright as ow
from cases.row import CUBE, MISMATCHED, ONE, TWO, Case

MASK = np.random.default_rng(1).random((19, 23)) < 0.7
HEADS = [(2, 3, 19, 8), (2, 3, 23, 8), (2, 3, 23, 5)]
LONG = [(1, 4, 270, 8), (1, 2, 290, 8), (1, 2, 290, 5)]
LONG_MASK = np.random.default_rng(1).random((4, 1, 290)) < 0.7
POSITIONS = np.array([[0, 1, 2, 3, 4], [7, 100, 9, 5000, 100_000]])
ENTRIES = np.random.default_rng(2).integers(0, [[9], [6]], (2, 30))


def sdpa(*args, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*args, **options)


def rotated(x, positions, interleaved):
    pairs = x.unflatten(-1, (-1, 2)) if interleaved else x.unflatten(-1, (2, -1)).mT
    rates = 500.0 ** (-torch.arange(0, x.shape[-1], 2).double() / x.shape[-1])
    turned = torch.view_as_complex(pairs.contiguous()) * torch.exp(
        1j * positions[..., None] * rates
    )
    pairs = torch.view_as_real(turned)
    return (pairs if interleaved else pairs.mT).flatten(-2)


def top_three(x):
    order = x.argsort(dim=1, descending=True, stable=True)
    return torch.where(order.argsort(1) < 3, x, -math.inf).softmax(1)


def sparse_algebra(matrix, x):
    return matrix @ x, x.T @ matrix.T, (2 * matrix - matrix / 4).sum(0), matrix.sum()


CASES = [
    Case("attention", sdpa, HEADS),
    Case(
        "attention causal",
        lambda *x: sdpa(*x, is_causal=True),
        HEADS,
        lambda *x: ow.attention(*x, causal=True),
    ),
    Case(
        "attention masked",
        lambda *x: sdpa(*x, torch.tensor(MASK), scale=0.3),
        HEADS,
        lambda *x: ow.attention(*x, MASK, scale=0.3),
    ),
    Case("attention biased", sdpa, [*HEADS, MASK.shape]),
    Case(
        "attention of one head",
        sdpa,
        [(19, 8), (23, 8), (23, 5)],
        rejects=[
            [(2, 8), (3, 7), (3, 5)],
            [(3, 2, 8), (2, 3, 8), (2, 3, 5)],
            [(1, 8), (3, 8), (3, 5), (2, 3)],
        ],
    ),
    Case(
        "attention tiled, grouped and masked",
        lambda *x: sdpa(*x, torch.tensor(LONG_MASK), enable_gqa=True),
        LONG,
        lambda *x: ow.attention(*x, LONG_MASK),
    ),
    Case(
        "attention tiled and causal",
        lambda *x: sdpa(*x, is_causal=True, enable_gqa=True),
        LONG,
        lambda *x: ow.attention(*x, causal=True),
    ),
    Case(
        "rotary_pos_embedding",
        lambda x: rotated(x, torch.tensor(POSITIONS[1]), False),
        [(2, 3, 5, 12)],
        lambda x: ow.rotary_pos_embedding(x, POSITIONS[1], base=500.0),
        rejects=[[(5, 7), POSITIONS[0]], [(4, 8), POSITIONS[0]], [(5, 8), POSITIONS]],
    ),
    Case(
        "rotary_pos_embedding interleaved",
        lambda x: rotated(x, torch.tensor(POSITIONS)[:, None], True),
        [(2, 2, 5, 12)],
        lambda x: ow.rotary_pos_embedding(x, POSITIONS, base=500.0, interleaved=True),
    ),
    Case(
        "top_k",
        top_three,
        CUBE,
        lambda x: ow.softmax(ow.top_k(x, 3, 1), 1),
        rejects=[[(3,), 4], [(3,), -1], [(3,), 1.5]],
    ),
    Case(
        "telemetry_probe",
        torch.sin,
        ONE,
        lambda x: ow.telemetry_probe(ow.sin(x), "row"),
        rejects=[[(3,), 1]],
    ),
    Case(
        "gate_by_metric",
        lambda a, b: torch.where(a.mean(-1, True) > 0.1, a, b),
        TWO,
        lambda a, b: ow.gate_by_metric(a, b, a.mean(-1, keepdims=True), 0.1),
        rejects=[[*MISMATCHED, 1.0, 0.0]],
    ),
    Case(
        "sparse",
        lambda v, x: sparse_algebra(
            v.new_zeros(9, 6).index_put(tuple(torch.tensor(ENTRIES)), v, True), x
        ),
        [(30,), (6, 19)],
        lambda v, x: sparse_algebra(ow.sparse(ENTRIES, v, (9, 6)), x),
        rejects=[
            [ENTRIES, (30,), [8, 6]],
            [ENTRIES, (29,), [9, 6]],
            [(2, 30), (30,), [9, 6]],
            [ENTRIES],
        ],
    ),
]
