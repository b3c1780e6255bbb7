"""The fused products, against an algebra built from Pauli matrices."""

import itertools
from functools import reduce

import numpy as np
import pytest
import torch
from helpers import assert_close, derivatives, normal

import opwright as ow
from opwright.clifford import fused_gelu_sgp_norm_2d, fused_gelu_sgp_norm_3d

PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
FUSED = {2: fused_gelu_sgp_norm_2d, 3: fused_gelu_sgp_norm_3d}
PATHS = {2: 10, 3: 20}


def reference(dims, normalize):
    blades = [c for grade in range(dims + 1) for c in itertools.combinations(range(dims), grade)]
    grades = np.array([len(blade) for blade in blades])
    basis = np.array([reduce(np.matmul, PAULI[list(blade)], np.eye(2)) for blade in blades])
    cayley = np.einsum("iab,jbc,kac->ikj", basis, basis, basis.conj()).real / 2
    parts = [
        cayley * np.einsum("i,k,j->ikj", *(grades == grade for grade in path))
        for path in itertools.product(range(dims + 1), repeat=3)
    ]
    table = torch.tensor(np.array([part for part in parts if part.any()]))
    same_grade = torch.tensor(grades[:, None] == grades).double()

    def product(x, y, weight):
        x, y = (v * torch.special.ndtr(v[0]) for v in (x, y))
        out = torch.einsum("fp,pikj,ibf,jbf->kbf", weight, table, x, y)
        squares = torch.einsum("kl,lbf->kbf", same_grade, out**2).mean(-1, keepdim=True)
        return out / (squares + 1e-6).sqrt() if normalize else out

    return product


@pytest.mark.parametrize(
    ("dims", "normalize", "dtype", "tolerance"),
    [
        (2, True, torch.float64, 1e-12),
        (2, False, torch.float32, 1e-5),
        (3, True, torch.float64, 1e-12),
        (3, True, torch.float32, 1e-5),
    ],
)
def test_values_and_two_derivatives(dims, normalize, dtype, tolerance):
    x, y = normal(2, 2**dims, 70, 19)
    arrays = [x, y, normal(19, PATHS[dims])]
    found = derivatives(lambda *args: FUSED[dims](*args, normalize), arrays, dtype)
    expected = derivatives(reference(dims, normalize), arrays, torch.float64)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, tolerance)


def test_the_wrong_layout_is_named():
    x = normal(4, 3, 5)
    with pytest.raises(ow.ShapeError, match=r"\(8, batch, features\).*got \(4, 3, 5\)"):
        fused_gelu_sgp_norm_3d(x, x, normal(5, 20))
