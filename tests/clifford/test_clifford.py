"""The Clifford ops, against Pauli matrices and against `kingdon`."""

import itertools
from functools import reduce

import kingdon
import numpy as np
import pytest
import torch
from helpers import assert_close, derivatives, normal

import opwright as ow
from examples import n_body
from opwright import clifford, optim
from opwright.clifford import Algebra, Layer, fused_gelu_sgp_norm_3d
from opwright.clifford import torch as clifford_torch

PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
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
        terms = torch.einsum("pikj,ibf,jbf->pkbf", table, x, y)
        out = torch.einsum("fp,pkbf->kbf" if weight.ndim == 2 else "pfo,pkbf->kbo", weight, terms)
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
@pytest.mark.parametrize("kind", ["sgp", "fcgp"])
def test_values_and_two_derivatives(kind, dims, normalize, dtype, tolerance):
    x, y = normal(2, 2**dims, 70 if kind == "sgp" else 256, 19)
    arrays = [x, y, normal(19, PATHS[dims]) if kind == "sgp" else normal(PATHS[dims], 19, 21)]
    fused = getattr(clifford, f"fused_gelu_{kind}_norm_{dims}d")
    found = derivatives(lambda *args: fused(*args, normalize), arrays, dtype)
    expected = derivatives(reference(dims, normalize), arrays, torch.float64)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, tolerance)


def test_the_wrong_layout_is_named():
    x = normal(4, 3, 5)
    with pytest.raises(ow.ShapeError, match=r"\(8, batch, features\).*got \(4, 3, 5\)"):
        fused_gelu_sgp_norm_3d(x, x, normal(5, 20))


def test_the_fully_connected_product_never_stores_its_terms():
    x = np.ones((8, 4096, 64), np.float32)
    report = ow.explain(Algebra(3).gelu_fcgp_norm, x, x, normal(20, 64, 64), backward=True)
    assert sum(k.flops for k in report.kernels if "matmul" in k.kind) == pytest.approx(
        3 * 2 * 44 * 4096 * 64 * 64, rel=0.01
    )
    assert report.arena_bytes < 4 * x.nbytes < 44 / 8 * x.nbytes


@pytest.mark.parametrize(
    ("signature", "paths"),
    [
        ((1,), 4),
        ((2,), 10),
        ((3,), 20),
        ((3, 0, 1), 34),
        ((1, 3), 35),
        ((2, 1, 2), None),
        ((4, 2), 84),
    ],
)
def test_tables_match_kingdon(signature, paths):
    ours, (theirs, as_theirs, as_array) = Algebra(*signature), counterpart(*signature)
    x, y = normal(2, ours.dim, dtype=float)
    assert_close(
        np.einsum("ijk,i,j", ours.cayley, x, y), as_array(as_theirs(x) * as_theirs(y)), 1e-12
    )
    assert (ours.dim, ours.num_paths) == (len(theirs), paths or ours.num_paths)


def counterpart(p, q=0, r=0):
    algebra = kingdon.Algebra(signature=[0] * r + [1] * p + [-1] * q, start_index=1)
    vectors = "123456"[: p + q + r]
    names = [
        "e" + "".join(c)
        for n in range(len(vectors) + 1)
        for c in itertools.combinations(vectors, n)
    ]
    return (
        algebra,
        lambda x: algebra.multivector(dict(zip(names, x, strict=True))),
        lambda x: np.array([getattr(x, name) for name in names], float),
    )


@pytest.mark.parametrize("signature", [(3,), (3, 0, 1), (1, 3), (0, 2)])
@pytest.mark.parametrize("axis", [0, -1])
def test_operations_match_kingdon(signature, axis):
    algebra, (_, as_theirs, as_array) = Algebra(*signature), counterpart(*signature)

    @ow.primitive
    def everything(x, y):
        binary = (algebra.geometric_product, algebra.wedge, algebra.join, algebra.sandwich)
        unary = (algebra.reverse(x, axis), algebra.dual(x, axis), algebra.grade(x, 1, axis=axis))
        return *(op(x, y, axis=axis) for op in binary), *unary

    xs, y = normal(3, algebra.dim, dtype=float), normal(1, algebra.dim, dtype=float, seed=1)
    found = everything(*(np.moveaxis(v, -1, axis) for v in (xs, y)))
    for n, x in enumerate(xs):
        a, b = as_theirs(x), as_theirs(y[0])
        for ours, theirs in zip(
            found, (a * b, a ^ b, a & b, a * b * ~a, ~a, a.hodge(), a.grade(1)), strict=True
        ):
            assert_close(np.moveaxis(ours, axis, -1)[n], as_array(theirs), 1e-12)


def test_six_dimensions_run_and_seven_are_refused():
    algebra, (x, y) = Algebra(3, 0, 3), normal(2, 64, 20)
    assert_close(algebra.geometric_product(x, y), np.einsum("ijk,in,jn->kn", algebra.cayley, x, y))
    for signature in ((7,), (3, 3, 1), (0,), (2, -1)):
        with pytest.raises(ValueError, match="1 to 6 basis vectors"):
            Algebra(*signature)


def action(matrix):
    """What a linear map of vectors does to multivectors: a matrix of its minors."""
    blades = [
        c for n in range(len(matrix) + 1) for c in itertools.combinations(range(len(matrix)), n)
    ]
    return np.array(
        [
            [np.linalg.det(matrix[np.ix_(a, b)]) if len(a) == len(b) else 0 for b in blades]
            for a in blades
        ],
        np.float32,
    )


def isometry(name, dims):
    if name == "boost":
        matrix = np.eye(dims)
        matrix[:2, :2] = [[np.cosh(0.7), np.sinh(0.7)], [np.sinh(0.7), np.cosh(0.7)]]
        return matrix
    matrix = np.linalg.qr(normal(dims, dims, dtype=float))[0]
    matrix[0] *= np.linalg.det(matrix) * (-1 if name == "reflection" else 1)
    return matrix


@pytest.mark.parametrize(
    ("algebra", "use_fc", "normalize", "moves"),
    [
        (Algebra(2), True, True, ["rotation", "reflection"]),
        (Algebra(3), False, True, ["rotation", "reflection"]),
        (Algebra(1, 3), False, "form", ["boost"]),
    ],
)
def test_a_layer_is_equivariant_before_and_after_training(algebra, use_fc, normalize, moves):
    ow.seed(0)
    layer = Layer(17, algebra, normalize, use_fc)
    x, target = normal(2, algebra.dim, 20, 17)
    optimizer, losses = optim.Adam(layer.parameters(), 0.02), []
    for step in range(11):
        for name in moves if step % 10 == 0 else ():
            moved = action(isometry(name, algebra.dim.bit_length() - 1))
            assert_close(layer(np.tensordot(moved, x, 1)), np.tensordot(moved, layer(x), 1), 1e-4)
        losses.append(ow.mse_loss(layer(x), target))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] and layer.linear_bias.any()


def test_summed_squares_are_not_invariant_under_a_boost():
    algebra, x, moved = Algebra(1, 3), normal(16, 2, 30), action(isometry("boost", 4))
    for form in (True, False):
        after, before = algebra.rms_norm(np.tensordot(moved, x, 1), form), algebra.rms_norm(x, form)
        assert np.allclose(after, np.tensordot(moved, before, 1), atol=1e-4) == form


def test_the_pytorch_layer_trains_on_forces():
    torch.manual_seed(0)
    layer, x = (
        clifford_torch.Layer(17, 2).double(),
        torch.tensor(normal(4, 5, 17, dtype=float), requires_grad=True),
    )
    torch.manual_seed(0)
    assert torch.equal(clifford_torch.Layer(17, 2).product_weight.double(), layer.product_weight)

    def by_hand(x):
        y = torch.einsum("kbf,kfo->kbo", x, layer.linear_weight[[0, 1, 1, 2]])
        return reference(2, True)(
            x, y + torch.eye(4)[0, :, None, None] * layer.linear_bias, layer.product_weight
        )

    found = []
    for energy in (layer, by_hand):
        (force,) = torch.autograd.grad(energy(x)[0].sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(force.square().sum(), list(layer.parameters())))
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs, 1e-10)


def test_the_n_body_example_beats_an_mlp_of_its_size(tmp_path):
    equivariant, plain = n_body.main(tmp_path / "plot.png", steps=600)
    assert equivariant.parameters == pytest.approx(plain.parameters, rel=0.05)
    assert equivariant.rotated[-1] == pytest.approx(equivariant.upright[-1], rel=1e-3)
    assert equivariant.rotated[-1] < min(plain.rotated[-1], equivariant.rotated[0] / 10)
    assert (tmp_path / "plot.png").stat().st_size > 10_000
