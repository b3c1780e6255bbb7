import math

import torch

import opwright as ow
from cases.row import COMPLEX, CUBE, ONE, Case, called, operator, same


def with_zeros(x):
    return x * (abs(x) > 0.1)


CASES = [
    *(
        Case(
            f"{name} {axis}",
            lambda x, f=theirs, a=axis: f(x, a),
            CUBE,
            lambda x, n=name, a=axis: getattr(ow, n)(x, a),
        )
        for name, theirs in [
            ("sum", torch.sum),
            ("mean", torch.mean),
            ("max", torch.amax),
            ("logsumexp", torch.logsumexp),
        ]
        for axis in (0, 1, -1, (0, 2), (0, 1, 2))
    ),
    Case("min", lambda x: x.amin(1, True), CUBE, lambda x: ow.min(x, 1, keepdims=True)),
    Case("var", lambda x: x.var(-1, correction=0), CUBE, lambda x: ow.var(x, -1)),
    Case("std", lambda x: x.std((0, 1)), CUBE, lambda x: ow.std(x, (0, 1), ddof=1)),
    Case("any", lambda x: (x > 1.5).any(1), CUBE, lambda x: ow.any(x > 1.5, 1)),
    Case("all", lambda x: (x < 1.5).all(-1), CUBE, lambda x: ow.all(x < 1.5, -1)),
    Case("argmax", lambda x: x.argmax(1), CUBE, lambda x: ow.argmax(x, 1)),
    same("argmin", shapes=CUBE),
    Case("sum of few long rows", lambda x: x.sum(1), [(2, 70_001)], lambda x: ow.sum(x, 1)),
    Case("sum of many short rows", lambda x: x.sum(0), [(9_001, 3)], lambda x: ow.sum(x, 0)),
    Case("max refusals", torch.max, ONE, rejects=[[(0, 3)], [COMPLEX], [(2, 3), 2]]),
    operator("prod", lambda x: with_zeros(x).prod(1), [(30, 11, 3)]),
    Case("prod of all", torch.prod, [(3, 5, 2)], rejects=[[(3,), 1]]),
    Case("prod of none", lambda x: x[:, :0].prod(1), ONE, lambda x: ow.prod(x[:, :0], 1)),
    Case("norm", torch.linalg.norm, CUBE, rejects=[[(3, 4), 2], [(3,), -1], [(3,), "fro"]]),
    *(called(f"norm {p}", torch.linalg.norm, CUBE, p, 1, True) for p in (0, 1, 2, 3.5, math.inf)),
    *(called(f"norm of matrices {p}", torch.linalg.norm, CUBE, p, (2, 0)) for p in (1, math.inf)),
    *(called(f"cumsum {axis}", torch.cumsum, CUBE, axis) for axis in (0, 1, -1)),
    Case("cumsum flat", lambda x: x.flatten().cumsum(0), ONE, rejects=[[(3,), 1]]),
    called("logcumsumexp", torch.logcumsumexp, CUBE, 1, rejects=[[COMPLEX]]),
    called("cummax", lambda x, axis: x.cummax(axis).values, CUBE, -1, rejects=[[(3,), 1]]),
    called("cummin", lambda x, axis: x.cummin(axis).values, CUBE, 0),
    operator("cumprod", lambda x: with_zeros(x).cumprod(1), [(30, 9)]),
]
