import numpy as np
import torch
from torch.nn import functional

import opwright as ow
from cases.row import IDS, Case, either

LEVI_CIVITA = np.fromfunction(lambda i, j, k: (i - j) * (j - k) * (k - i) / 2, (3, 3, 3))


def einsum(subscripts, *shapes):
    return either(f"einsum {subscripts}", lambda xp, *x: xp.einsum(subscripts, *x), list(shapes))


def with_table(name, function, shapes):
    def both(xp, *x):
        return function(xp, xp.tensor(LEVI_CIVITA, dtype=x[0].dtype), *x)

    return either(name, both, shapes)


CASES = [
    *(
        Case(f"matmul {a}{b}", torch.matmul, [a, b])
        for a, b in [
            ((53, 300), (300, 131)),
            ((7,), (7,)),
            ((7,), (2, 7, 3)),
            ((2, 5, 7), (7,)),
            ((2, 1, 5, 7), (3, 7, 18)),
            ((5, 1), (1, 5)),
            ((3, 150), (150, 131)),
            ((2, 70, 150), (2, 150, 1)),
        ]
    ),
    Case("linear", functional.linear, [(2, 9, 33), (70, 33), (70,)]),
    Case(
        "grouped_matmul",
        lambda x, weights: (x[:, :, None] @ weights[IDS])[:, :, 0],
        [(2, 1, 21), (7, 21, 19)],
        lambda x, weights: ow.grouped_matmul(x, weights, IDS),
        rejects=[[(3, 4), (7, 5, 2), IDS], [(3, 4), (6, 4, 2), IDS], [(3, 4), (7, 4, 2), (3,)]],
    ),
    Case("embedding", lambda table: table[IDS], [(7, 21)], lambda table: ow.embedding(IDS, table)),
    Case("matmul refusals", torch.matmul, [(2, 3), (3,)], rejects=[[(2, 3), (2, 3)], [(), (2,)]]),
    Case("linear refusals", functional.linear, [(3,), (2, 3)], rejects=[[(3,), (3, 2)]]),
    Case("dot", torch.dot, [(70,), (70,)], rejects=[[(3,), (4,)]]),
    Case("dot of stacks", lambda a, b: torch.einsum("abk,ckd->abcd", a, b), [(2, 3, 5), (4, 5, 6)]),
    Case("outer", lambda a, b: torch.outer(a.flatten(), b), [(2, 3), (19,)]),
    Case("cross", torch.linalg.cross, [(20, 1, 3), (1, 4, 3)], rejects=[[(2,), (2,)]]),
    Case(
        "low_rank_matmul",
        lambda x, a, b: x + x @ (a @ b),
        [(2, 9, 33), (33, 4), (4, 33)],
        rejects=[[(9, 33), (33, 4), (4, 32)]],
    ),
    einsum("ij,jk", (9, 20), (20, 7)),
    einsum("bhqd,bhkd->bhqk", (2, 3, 9, 8), (2, 3, 11, 8)),
    einsum("...ij,...j->...i", (30, 1, 3, 4), (2, 4)),
    einsum("ab,cd,bc,d->a", (4, 5), (6, 7), (5, 6), (7,)),
    einsum("iji->j", (5, 3, 5)),
    einsum("ii", (6, 6)),
    einsum("i,ii->i", (1,), (3, 3)),
    einsum("Ba", (6, 5)),
    einsum("ij,ij->", (6, 1), (1, 20)),
    einsum("i,j,->ji", (6,), (5,), ()),
    either(
        "einsum refusals",
        lambda xp, x: xp.einsum(" i j -> j ", x),
        rejects=[
            ["ij,jk", (2, 3), (4, 5)],
            ["ijk", (2, 3)],
            ["ij,jk", (2, 3)],
            ["ij->ik", (2, 3)],
            ["ij->ii", (2, 3)],
            ["i1", (2, 3)],
            ["ii", (1, 3)],
        ],
    ),
    with_table(
        "einsum with a table",
        lambda xp, t, a, b: xp.einsum("ijk,in,jmn->mkn", t, a, b),
        [(3, 19), (3, 2, 19)],
    ),
    with_table(
        "sum with a table",
        lambda xp, t, a, b: (t[..., None] * a[:, None, None] * b[:, None]).sum((0, 1)),
        [(3, 19), (3, 19)],
    ),
    with_table("matmul with a table", lambda xp, t, x: x @ t.reshape(9, 3), [(2, 19, 9)]),
]
