import torch
from torch.nn import functional

import opwright as ow
from cases.row import CUBE, IDS, ONE, Case, called, either, same


def drawn(name, draw):
    """A fused draw equals the same draw on its own. Other tests check the distributions."""
    return Case(
        name, lambda x: x * torch.tensor(draw().numpy()), ONE, lambda x: x * draw().astype(x.dtype)
    )


CASES = [
    *map(same, ["zeros_like", "ones_like"]),
    either("zeros", lambda xp, x: x + xp.zeros((3, 1), dtype=x.dtype), rejects=[[-1], [2.5]]),
    either("ones", lambda xp, x: x * xp.ones(37, dtype=x.dtype), rejects=[[2, "no dtype"]]),
    either("full", lambda xp, x: x * xp.full((3, 37), 2.5, dtype=x.dtype), rejects=[[2, [1, 2]]]),
    either("tensor", lambda xp, x: x * xp.tensor([[1], [-2], [3]]), rejects=[[[[1], [1, 2]]]]),
    either("arange", lambda xp, x: x * xp.arange(40, 3, -1), rejects=[[0, 5, 0]]),
    either(
        "linspace", lambda xp, x: x * xp.linspace(-1, 8, 37, dtype=x.dtype), rejects=[[0, 1, -1]]
    ),
    either("eye", lambda xp, x: x * xp.eye(3, 37, dtype=x.dtype), rejects=[[-1]]),
    Case("eye shifted", lambda x: x.tril(2).triu(2), ONE, lambda x: x * ow.eye(3, 37, 2, x.dtype)),
    called("tril", torch.tril, CUBE, 2, rejects=[[(3,)]]),
    same("triu", shapes=CUBE),
    Case(
        "one_hot",
        lambda x: functional.one_hot(x.argmax(1), 37),
        ONE,
        lambda x: ow.one_hot(x.argmax(1), 37),
        rejects=[[IDS, 6], [(2,), 3]],
    ),
    drawn("rand", lambda: ow.rand(3, 37, key=1)),
    drawn("randn", lambda: ow.randn(3, 37, dtype=ow.float64, key=2)),
    drawn("randint", lambda: ow.randint(-4, 9, (3, 37), key=3)),
]
