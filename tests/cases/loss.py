import numpy as np
import torch
from torch.nn import functional

import opwright as ow
from cases.row import ONE, Case

LABELS = np.array([3, -100, 0, 20, 20])
YES = np.random.default_rng(0).random((3, 37)) < 0.5
bce_with_logits = functional.binary_cross_entropy_with_logits


def binary_focal(x):
    target = torch.tensor(YES).to(x.dtype)
    right = torch.where(target > 0, x.sigmoid(), 1 - x.sigmoid())
    return -(torch.where(target > 0, 0.25, 0.75) * (1 - right) ** 2 * right.log()).mean()


def focal(x, alpha):
    kept = LABELS >= 0
    right = x.softmax(-1)[kept, LABELS[kept]]
    return -(alpha[LABELS[kept]] * (1 - right) ** 1.5 * right.log()).mean()


def multi_margin(x, weight):
    """PyTorch's own has no second derivative. The layer's tests compare with that one."""
    kept = LABELS >= 0
    x, labels = x[kept], LABELS[kept]
    right = x[np.arange(len(labels)), labels, None]
    return (weight[labels] * ((0.5 - right + x).relu().square().sum(-1) - 0.25) / 21).mean()


def contrastive(a, b):
    distance = (a - b).norm(dim=-1)
    return torch.where(torch.tensor(YES[0]), distance**2, (2.5 - distance).relu() ** 2).mean()


CASES = [
    Case("mse_loss", functional.mse_loss, ONE * 2),
    *(
        Case(
            f"cross_entropy {how}",
            lambda x, how=how: functional.cross_entropy(x, torch.tensor(LABELS), reduction=how),
            [(5, 21)],
            lambda x, how=how: ow.cross_entropy(x, LABELS, reduction=how),
        )
        for how in ("mean", "sum", "none")
    ),
    Case("cross_entropy soft", functional.cross_entropy, [(5, 21)] * 2, positive=True),
    Case(
        "nll_loss",
        lambda x, w: functional.nll_loss(x.log(), torch.tensor(LABELS), w.detach()),
        [(5, 21), (21,)],
        lambda x, w: ow.nll_loss(ow.log(x), LABELS, w.detach()),
        positive=True,
        rejects=[[(5, 20), LABELS], [(4, 21), LABELS], [(5, 21), LABELS, (20,)]],
    ),
    Case("l1_loss", functional.l1_loss, ONE * 2, rejects=[[(3, 1), (3,)]]),
    Case(
        "cross_entropy weighted and smoothed",
        lambda x, w: functional.cross_entropy(
            x, torch.tensor(LABELS), w.detach(), label_smoothing=0.2
        ),
        [(5, 21), (21,)],
        lambda x, w: ow.cross_entropy(x, LABELS, w.detach(), label_smoothing=0.2),
        positive=True,
        rejects=[[(5, 20), LABELS], [(4, 21), LABELS], [(5, 21), LABELS, (20,)]],
    ),
    Case(
        "cross_entropy soft, weighted and smoothed",
        lambda x, p, w: functional.cross_entropy(x, p, w.detach(), label_smoothing=0.2),
        [(5, 21), (5, 21), (21,)],
        lambda x, p, w: ow.cross_entropy(x, p, w.detach(), label_smoothing=0.2),
        positive=True,
    ),
    Case(
        "binary_cross_entropy",
        lambda x, w: functional.binary_cross_entropy(
            x.sigmoid(), torch.tensor(YES).double(), w.detach()
        ),
        [*ONE, (37,)],
        lambda x, w: ow.binary_cross_entropy(ow.sigmoid(x), YES, w.detach()),
        rejects=[[(3, 1), (3,)], [(3,), (3,), (2, 3)]],
    ),
    Case(
        "binary_cross_entropy_with_logits",
        lambda x, y, w: bce_with_logits(
            x, y.sigmoid().detach(), pos_weight=w.detach(), reduction="sum"
        ),
        [*ONE, *ONE, (37,)],
        lambda x, y, w: ow.binary_cross_entropy_with_logits(
            x, ow.sigmoid(y).detach(), pos_weight=w.detach(), reduction="sum"
        ),
    ),
    Case(
        "hinge_loss",
        lambda x: functional.margin_ranking_loss(x, x * 0, torch.tensor(YES * 2 - 1), 1),
        ONE,
        lambda x: ow.hinge_loss(x, YES * 2 - 1),
        rejects=[[(3, 1), (3,)]],
    ),
    Case(
        "multi_margin_loss",
        lambda x, w: multi_margin(x, w.detach()),
        [(5, 21), (21,)],
        lambda x, w: ow.multi_margin_loss(x, LABELS, 2, 0.5, w.detach()),
        rejects=[[(5, 20), LABELS], [(4, 21), LABELS], [(5, 21), (5,)]],
    ),
    Case("focal_loss binary", binary_focal, ONE, lambda x: ow.focal_loss(x, YES, alpha=0.25)),
    Case(
        "focal_loss",
        focal,
        [(5, 21), (21,)],
        lambda x, alpha: ow.focal_loss(x, LABELS, gamma=1.5, alpha=alpha),
        rejects=[[(5, 20), LABELS], [(5, 21), (5,)]],
    ),
    Case(
        "contrastive_loss",
        contrastive,
        [(37, 4)] * 2,
        lambda a, b: ow.contrastive_loss(a, b, YES[0], 2.5),
        rejects=[[(5, 4), (5, 4), (4,)]],
    ),
]
