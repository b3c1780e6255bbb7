"""PyTorch's grouped matmul under `from_torch`, against a product for each group."""

import pytest
import torch
from helpers import assert_close, normal

import opwright as ow


def leaves():
    return [torch.tensor(normal(*x, seed=len(x)), requires_grad=True) for x in ((10, 8), (3, 4, 8))]


def grouped(rows, weights, ends):
    return torch.nn.functional.grouped_mm(rows.sin(), weights.mT, offs=ends).tanh()


@pytest.mark.parametrize("ends", [[2, 5, 10], [4, 4, 10], [0, 3, 7], [5, 6, 12]], ids=str)
def test_each_group_of_rows_meets_its_matrix(ends):
    def by_hand(rows, weights):
        parts = [rows[a:b].sin() @ w.T for a, b, w in zip([0, *ends], ends, weights, strict=False)]
        return torch.cat([*parts, torch.zeros(max(10 - ends[-1], 0), 4)]).tanh()

    fused, ours, theirs = ow.from_torch(grouped, fullgraph=True), leaves(), leaves()
    found, expected = fused(*ours, torch.tensor(ends, dtype=torch.int32)), by_hand(*theirs)
    assert_close(found, expected)
    gradients = (
        torch.autograd.grad(y.square().sum(), x) for y, x in ((found, ours), (expected, theirs))
    )
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


def test_ends_that_go_backwards_are_refused():
    with pytest.raises(IndexError, match="group's size"):
        ow.from_torch(grouped)(*leaves(), torch.tensor([5, 2, 10], dtype=torch.int32))
