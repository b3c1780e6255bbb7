import numpy as np
import torch
from torch.nn import functional

import opwright as ow
from cases.row import COMPLEX, CUBE, IDS, MISMATCHED, ONE, TWO, Case, called, either, operator, same

ALONG = np.random.default_rng(0).integers(0, 18, (5, 7, 21))
MASK = np.random.default_rng(1).random((5, 18)) < 0.4


def assigned(index):
    def function(x, value):
        x = x * 1
        x[index] = value
        return x

    return function


def coarse(xp, x):
    """With many ties."""
    return xp.round(x * 2) + x * 0


def padded(mode):
    rows, columns = (np.pad(np.arange(n), pair, mode) for n, pair in ((3, (4, 1)), (37, (0, 2))))
    return Case(
        f"pad {mode}",
        lambda x: x[rows][:, columns],
        ONE,
        lambda x: ow.pad(x, ((4, 1), (0, 2)), mode),
    )


CASES = [
    Case("reshape", lambda x: x.reshape(-1, 35), CUBE, lambda x: ow.reshape(x, (-1, 35))),
    Case("permute", lambda x: x.permute(2, 0, 1), CUBE, lambda x: ow.permute(x, (2, 0, 1))),
    Case("transpose", lambda x: x.permute(2, 1, 0), CUBE),
    Case("swapaxes", lambda x: x.swapaxes(0, -1), CUBE, lambda x: ow.swapaxes(x, 0, -1)),
    Case("expand_dims", lambda x: x[None, ..., None], ONE, lambda x: ow.expand_dims(x, (0, -1))),
    same("squeeze", shapes=[(1, 4, 1, 5)]),
    Case(
        "broadcast_to",
        lambda x: x.expand(2, 3, 7),
        [(3, 1)],
        lambda x: ow.broadcast_to(x, (2, 3, 7)),
    ),
    Case("flip", lambda x: x.flip(0, 2), CUBE, lambda x: ow.flip(x, (0, 2))),
    Case("split", lambda x: x.chunk(3, 1), CUBE, lambda x: ow.split(x, 3, 1)),
    Case("split at", lambda x: x.tensor_split([2, 20], 2), CUBE, lambda x: ow.split(x, [2, 20], 2)),
    Case("unstack", torch.unbind, CUBE),
    Case(
        "concat", lambda *x: torch.cat(x, 1), [(3, 40), (3, 0), (3, 5)], lambda *x: ow.concat(x, 1)
    ),
    Case("stack", lambda *x: torch.stack(x, -1), ONE * 3, lambda *x: ow.stack(x, -1)),
    Case(
        "pad",
        lambda x: functional.pad(x, (2, 0, 1, 3), value=0.5),
        ONE,
        lambda x: ow.pad(x, ((1, 3), (2, 0)), constant_values=0.5),
    ),
    Case("take", lambda x: x[:, IDS], CUBE, lambda x: ow.take(x, IDS, 1)),
    Case("take flat", lambda x: x.flatten()[-IDS], CUBE, lambda x: ow.take(x, -IDS)),
    Case(
        "take_along_axis",
        lambda x: x.gather(1, torch.tensor(ALONG)),
        CUBE,
        lambda x: ow.take_along_axis(x, ALONG, 1),
    ),
    Case(
        "scatter_add",
        lambda x, new: x.index_add(0, torch.tensor(IDS.ravel()), new),
        [(7, 21), (6, 21)],
        lambda x, new: ow.scatter_add(x, IDS.ravel(), new),
    ),
    Case(
        "scatter_add elements",
        lambda x, new: x.scatter_add(1, torch.tensor(ALONG), new),
        [*CUBE, ALONG.shape],
        lambda x, new: ow.scatter_add(x, ALONG, new, 1),
    ),
    *(
        Case(
            f"scatter_reduce {how}" + " of the updates" * (not with_self),
            lambda x, new, how=how, with_self=with_self: x.scatter_reduce(
                1, torch.tensor(ALONG), new, how, include_self=with_self
            ),
            [*CUBE, ALONG.shape],
            lambda x, new, how=how, with_self=with_self: ow.scatter_reduce(
                x, ALONG, new, 1, reduce=how.removeprefix("a"), include_self=with_self
            ),
        )
        for how, with_self in (("sum", False), ("mean", True), ("amax", True), ("amin", True))
    ),
    Case(
        "topk",
        lambda x: x.sort(dim=1, descending=True, stable=True)[0][:, :3],
        CUBE,
        lambda x: ow.topk(x, 3, 1)[0],
        rejects=[[(3,), 4]],
    ),
    *map(padded, ["edge", "reflect", "symmetric", "wrap"]),
    Case("reshape refusals", torch.flatten, ONE, lambda x: x.reshape(-1), rejects=[[(2, 3), [4]]]),
    either(
        "broadcast_shapes",
        lambda xp, a, b: a.broadcast_to(xp.broadcast_shapes(a.shape, b.shape, (2, 1, 1, 1))),
        TWO,
        rejects=[[[2, 3], [4]]],
    ),
    Case("broadcast_arrays", torch.broadcast_tensors, TWO, rejects=[MISMATCHED]),
    called("repeat", torch.repeat_interleave, CUBE, 3, 1, rejects=[[(2,), -1], [(2,), [1, 2, 3]]]),
    called("repeat flat", torch.repeat_interleave, ONE, 2),
    Case(
        "repeat unevenly",
        lambda x: x.repeat_interleave(torch.tensor([2, 0, 3]), 0),
        ONE,
        lambda x: ow.repeat(x, [2, 0, 3], 0),
    ),
    called("roll", torch.roll, CUBE, (2, -25), (0, 2), rejects=[[(2, 3), [1, 2, 3], [0, 1]]]),
    called("roll flat", torch.roll, ONE, 40),
    Case("sort", lambda x: x.sort(stable=True)[0], CUBE, rejects=[[COMPLEX], [(3,), 1]]),
    Case(
        "sort down",
        lambda x: x.sort(dim=1, descending=True, stable=True)[0],
        CUBE,
        lambda x: ow.sort(x, 1, descending=True),
    ),
    *(
        Case(
            f"argsort descending={down}",
            lambda x, down=down: coarse(torch, x).argsort(dim=0, descending=down, stable=True),
            [(70, 9)],
            lambda x, down=down: ow.argsort(coarse(ow, x), 0, descending=down),
        )
        for down in (False, True)
    ),
    *(
        Case(
            f"searchsorted {side}",
            lambda a, v, s=side: torch.searchsorted(
                coarse(torch, a).sort()[0], coarse(torch, v), side=s
            ),
            [(23,), (3, 37)],
            lambda a, v, s=side: ow.searchsorted(ow.sort(coarse(ow, a)), coarse(ow, v), s),
            rejects=[[(2, 2), (3,)], [(2,), (3,), "middle"]],
        )
        for side in ("left", "right")
    ),
    operator("take by mask", lambda x: x[MASK], CUBE),
    operator("take by an inner mask", lambda x: x[..., MASK[0], 3:], CUBE),
    operator("take and assign rows", assigned((slice(1, 4), [7, -1, 2])), [*CUBE, (3, 21)]),
    operator("take and assign apart", assigned(([0, 4], slice(None), [3, 1])), [*CUBE, (2, 18)]),
    operator("take and assign by mask", assigned(MASK), [*CUBE, (int(MASK.sum()), 21)]),
    operator("take and fill by mask", assigned(MASK), [*CUBE, (21,)]),
]
