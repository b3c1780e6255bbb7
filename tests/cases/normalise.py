from torch.nn import functional

import opwright as ow
from cases.row import CUBE, MISMATCHED, ONE, Case

CHANNELS = [(5, 6, 3, 7), (6,), (6,)]

CASES = [
    Case(
        "layer_norm",
        lambda x, w, b: functional.layer_norm(x, (83,), w, b),
        [(70, 83), (83,), (83,)],
    ),
    Case(
        "layer_norm two axes", lambda x, w: functional.layer_norm(x, w.shape, w), [*CUBE, (18, 21)]
    ),
    Case("rms_norm", lambda x, w: functional.rms_norm(x, (21,), w, 1e-6), [*CUBE, (21,)]),
    Case("fused_add_norm", lambda x, r: functional.layer_norm(x + r, (21,)), CUBE * 2),
    Case(
        "layer_norm refusals", lambda x: functional.layer_norm(x, (37,)), ONE, rejects=[MISMATCHED]
    ),
    Case(
        "group_norm",
        lambda x, w, b: functional.group_norm(x, 3, w, b),
        CHANNELS,
        lambda x, w, b: ow.group_norm(x, 3, w, b),
        rejects=[[(5, 6), 4], [(6,), 3], [(5, 6), 0], [(5, 6), 3, (5,)]],
    ),
    Case(
        "batch_norm training",
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, True),
        CHANNELS,
        lambda x, w, b: ow.batch_norm(x, None, None, w, b, True),
        rejects=[[(5, 6)], [(1, 6), None, None, None, None, True], [(5, 6), (6,), (5,)]],
    ),
    Case(
        "batch_norm running",
        lambda x, m, v: functional.batch_norm(x, m.detach(), v.detach()),
        [(5, 6), (6,), (6,)],
        lambda x, m, v: ow.batch_norm(x, m.detach(), v.detach()),
        positive=True,
    ),
]
