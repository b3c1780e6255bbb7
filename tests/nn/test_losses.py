"""Loss layers and options that PyTorch lacks, against formulas in PyTorch."""

import numpy as np
import pytest
import torch
from helpers import assert_close, normal
from torch.nn import functional

import opwright as ow
from opwright import nn

# The last two axes are equally long, so the wrong one for classes would raise no error.
SCORES, FACTORS = normal(2, 4, 4), np.float32([0.1, 0.3, 0.6, 0.9])
LABELS, YES = np.array([[3, 0, -1, 1], [2, 2, 0, -1]]), normal(2, 4, 4, seed=1) > 0
KEPT = LABELS >= 0


def focal(x):
    surprise = functional.cross_entropy(x, torch.tensor(LABELS), ignore_index=-1, reduction="none")
    return (torch.tensor(FACTORS[LABELS]) * (1 - (-surprise).exp()) ** 3 * surprise)[KEPT].mean()


def binary_focal(x, alpha):
    yes = torch.tensor(YES)
    right = torch.where(yes, x, -x).sigmoid()
    return -(torch.where(yes, alpha, 1 - alpha) * (1 - right) ** 2 * right.log()).sum()


def contrastive(x):
    distance = (x - 1).norm(dim=-1)
    return torch.where(torch.tensor(KEPT), distance, (4 - distance).relu()) ** 2


CASES = {
    "after softmax": (
        lambda x: nn.NLLLoss(ignore_index=-1)(ow.log(nn.Softmax(1)(x)), LABELS),
        lambda x: functional.cross_entropy(x, torch.tensor(LABELS), ignore_index=-1),
    ),
    "hinge": (
        lambda x: nn.HingeLoss(0.5, reduction="sum")(x, YES),
        lambda x: functional.margin_ranking_loss(
            x, x * 0, torch.tensor(YES * 2 - 1), 0.5, reduction="sum"
        ),
    ),
    "multi-class hinge": (
        lambda x: nn.MultiMarginLoss(ignore_index=-1)(x, LABELS),
        lambda x: functional.multi_margin_loss(x.mT[KEPT], torch.tensor(LABELS[KEPT])),
    ),
    "focal": (lambda x: nn.FocalLoss(gamma=3, alpha=FACTORS, ignore_index=-1)(x, LABELS), focal),
    "binary focal": (
        lambda x: nn.FocalLoss(alpha=0.25, reduction="sum")(x, YES),
        lambda x: binary_focal(x, 0.25),
    ),
    "binary focal by class": (
        lambda x: nn.FocalLoss(alpha=FACTORS, reduction="sum")(x, YES),
        lambda x: binary_focal(x, torch.tensor(FACTORS)[:, None]),
    ),
    "contrastive": (
        lambda x: nn.ContrastiveLoss(4.0, reduction="none")(x, np.ones_like(SCORES), KEPT),
        contrastive,
    ),
}


@pytest.mark.parametrize(("ours", "theirs"), CASES.values(), ids=CASES)
def test_values_and_gradients(ours, theirs):
    x, y = ow.tensor(SCORES, requires_grad=True), torch.tensor(SCORES).double().requires_grad_()
    found, expected = ours(x), theirs(y)
    found.sum().backward()
    expected.sum().backward()
    assert_close(found, expected, 1e-5)
    assert_close(x.grad, y.grad, 1e-5)


def test_every_loss_function_has_a_layer():
    functions = [x for x in ow.__all__ if x.endswith("_loss") or "cross_entropy" in x]
    assert len(functions) == len([x for x in nn.__all__ if x.endswith("Loss")])
