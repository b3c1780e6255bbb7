import torch

import opwright as ow
from cases.row import Case, either

RECURRENT = [(11, 3, 5), (3, 7), (7, 5), (7, 7)]


def python_scan(step, carry, xs, axis=0, reverse=False, checkpoint_every=None):
    slices = list(zip(*(x.unbind(axis) for x in xs), strict=True))
    ys = [None] * len(slices)
    for n in range(len(slices))[:: -1 if reverse else 1]:
        carry, ys[n] = step(carry, slices[n])
    return carry, torch.stack(ys, axis)


def cell(x, state, w, u):
    following = torch.tanh(x @ w.T + state @ u.T)
    return following, following


def recurrence(**options):
    def both(xp, xs, state, w, u):
        scan, update = (python_scan, cell) if xp is torch else (ow.scan, ow.stateful_update)
        return scan(lambda s, x: update(x[0], s, w, u * 0.3), state, (xs,), **options)

    return either(f"scan {options}", both, RECURRENT)


def selective(xp, x, rate, b, c, a):
    """The state-space recurrence of Mamba, with two carried values and time on axis 1."""

    def step(carry, given):
        (state, total), (x, rate, b, c) = carry, given
        state = xp.exp(-abs(rate[..., None] * a)) * state + x[..., None] * b[:, None]
        return (state, total + x.sum()), (state * c[:, None]).sum(-1)

    start = xp.zeros((2, 19, 4), dtype=x.dtype), xp.zeros((), dtype=x.dtype)
    scan = python_scan if xp is torch else ow.scan
    last, y = scan(step, start, (x, rate, b, c), axis=1, checkpoint_every=3)
    return *last, y


def nested(xp, x, w):
    scan = python_scan if xp is torch else ow.scan

    def row(total, xs):
        return scan(lambda t, x: (xp.sin(t * xp.tanh(w) + x[0]), t), total, xs, reverse=True)

    return scan(row, w, (x,))


def block(xp, x, w):
    return xp.sin(x @ w).sum(1), xp.tanh(x)


def in_chunks(size):
    def ours(x, w):
        return ow.chunked(lambda x: block(ow, x, w), size=size)(x)

    return Case(f"chunked by {size}", lambda x, w: block(torch, x, w), [(12, 5), (5, 19)], ours)


CASES = [
    Case(
        "stateful_update",
        cell,
        [(3, 5), *RECURRENT[1:]],
        rejects=[[(3, 5), (3, 7), (5, 7), (7, 7)]],
    ),
    recurrence(),
    recurrence(reverse=True, checkpoint_every=4),
    either("scan selective", selective, [(2, 9, 19), (2, 9, 19), (2, 9, 4), (2, 9, 4), (19, 4)]),
    either("scan nested", nested, [(4, 3, 5), (5,)]),
    *map(in_chunks, (4, 5, 20)),
    Case(
        "chunked by axes",
        lambda x, w: (x * w).cumsum(0),
        [(3, 37), (3, 1)],
        ow.chunked(lambda x, w: (x * w).cumsum(0), axis=(-1, None), size=16),
    ),
    Case(
        "checkpoint",
        lambda x, w: block(torch, x, w),
        [(12, 5), (5, 19)],
        ow.checkpoint(lambda x, w: block(ow, x, w)),
    ),
]
