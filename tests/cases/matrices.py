import torch

import opwright as ow
from cases.row import CUBE, Case, called


def solved(lower, unit):
    def steady(xp, a):
        return a / 4 + 2 * xp.eye(5, dtype=a.dtype)

    return Case(
        f"solve_triangular {lower} {unit}",
        lambda a, b: torch.linalg.solve_triangular(
            steady(torch, a), b, upper=not lower, unitriangular=unit
        ),
        [(2, 5, 5), (5, 3)],
        lambda a, b: ow.solve_triangular(steady(ow, a), b, lower=lower, unit_diagonal=unit),
        rejects=[[(2, 3), (3, 1)], [(3, 3), (3,)]],
    )


def pivoting(name):
    def steady(xp, a):
        return a / 4 + 2 * xp.roll(xp.eye(4, dtype=a.dtype), 1, 0)

    return Case(
        name,
        lambda a: getattr(torch.linalg, name)(steady(torch, a)),
        [(2, 4, 4)],
        lambda a: getattr(ow, name)(steady(ow, a)),
        rejects=[[(2, 3)], [(3,)]],
    )


CASES = [
    called("diagonal", torch.diagonal, CUBE, -2, 2, 1, rejects=[[(3,)], [(3, 3), 0, 1, 1]]),
    called("unfold", torch.Tensor.unfold, CUBE, 1, 4, 3, rejects=[[(3,), 0, 4], [(3,), 0, 2, 0]]),
    called("flatten", torch.flatten, CUBE, 1, -1, rejects=[[(2, 3), 1, 0], [(2, 3), 2]]),
    pivoting("inv"),
    pivoting("det"),
    solved(lower=True, unit=False),
    solved(lower=False, unit=True),
]
