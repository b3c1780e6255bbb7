"""`vjp`, `jvp`, `jacobian` and `hessian`, against `torch.func`."""

import numpy as np
import pytest
import torch
from helpers import assert_close, f32, normal

import opwright as ow

X, W = normal(2, 3, dtype=float), normal(3, 4, dtype=float, seed=1)
DX, DW = normal(2, 3, dtype=float, seed=2), normal(3, 4, dtype=float, seed=3)


def model(xp, x, w):
    return xp.sin(x @ w).T, (x**3).sum()


USES = {
    "vjp": lambda t, f, x, w, dx, dw: t.vjp(f, x, w)[1]((dw.T[:, :2], dx[0, 0])),
    "jvp": lambda t, f, x, w, dx, dw: t.jvp(f, (x, w), (dx, dw)),
    "jacobian": lambda t, f, x, w, dx, dw: t.jacobian(f, (0, 1))(x, w),
    "hessian": lambda t, f, x, w, dx, dw: t.hessian(lambda *a: f(*a)[0].prod(), (1, 0))(x, w),
    "hessian of an array": lambda t, f, x, w, dx, dw: t.hessian(lambda x: f(x, w)[0][0])(x),
    "jvp of grad": lambda t, f, x, w, dx, dw: t.jvp(
        t.grad(lambda x: f(x, w)[0].sum()), (x,), (dx,)
    ),
    "grad of jvp": lambda t, f, x, w, dx, dw: t.grad(
        lambda x, dx: (t.jvp(lambda x: f(x, w)[0], (x,), (dx,))[1] ** 2).sum(), (0, 1)
    )(x, dx),
    "jvp of jvp": lambda t, f, x, w, dx, dw: t.jvp(
        lambda w: t.jvp(lambda x: f(x, w), (x,), (dx,))[1], (w,), (dw,)
    ),
    "grad of jacobian": lambda t, f, x, w, dx, dw: t.grad(
        lambda w: (t.jacobian(lambda x: f(x, w)[0])(x) ** 2).sum()
    )(w),
}


class Theirs:
    grad, vjp, jvp, jacobian = torch.func.grad, torch.func.vjp, torch.func.jvp, torch.func.jacrev
    hessian = torch.func.hessian


def flat(tree):
    return [x for item in tree for x in flat(item)] if isinstance(tree, tuple | list) else [tree]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("how", ["numpy", "tensor", "torch", "jit"])
def test_against_torch_func(use, how):
    def ours(*arrays):
        return use(ow, lambda *a: model(ow, *a), *arrays)

    make = {"tensor": ow.tensor, "torch": torch.tensor}.get(how, np.asarray)
    found = (ow.jit(ours) if how == "jit" else ours)(*map(make, (X, W, DX, DW)))
    expected = use(Theirs, lambda *a: model(torch, *a), *map(torch.tensor, (X, W, DX, DW)))
    for a, b in zip(flat(found), flat(expected), strict=True):
        assert type(a) is type(make(X)) and not getattr(a, "requires_grad", False)
        assert_close(a, b, 1e-12)


def test_python_may_branch_on_values_outside_a_trace():
    def piecewise(x):
        return x**2 if x.sum() > 0 else -x

    assert ow.jacobian(piecewise)(f32(1, 2)).tolist() == [[2, 0], [0, 4]]
    assert ow.jvp(piecewise, (-3.0,), (2.0,))[1].item() == -2


def test_trees_unused_arguments_and_integer_results():
    def f(p):
        return {"n": p["a"].argmax(), "y": p["a"] * 2}

    point = {"a": f32(1, 5), "b": f32(7)}
    _, slopes = ow.jvp(f, (point,), ({"b": f32(1), "a": f32(1, 3)},))
    assert slopes["n"] == 0 and slopes["y"].tolist() == [2, 6]
    (pulled,) = ow.vjp(f, point)[1]({"y": f32(1, 3), "n": None})
    assert pulled["a"].tolist() == [2, 6] and pulled["b"].tolist() == [0]


@pytest.mark.parametrize("make", [ow.tensor, torch.tensor])
def test_a_pullback_sees_the_draws_of_its_forward_pass(make):
    ones = make(np.ones(200, np.float32))
    y, pullback = ow.vjp(ow.dropout, ones)
    for _ in range(2):
        assert_close(pullback(ones)[0], y)


def test_a_compiled_jacobian_does_not_grow_with_its_rows():
    op = ow.jit(ow.jacobian(ow.softmax))
    assert len(ow.explain(op, normal(2000)).kernels) == len(ow.explain(op, normal(40)).kernels)
    p = ow.softmax(normal(2000)).astype(float)
    np.testing.assert_allclose(op(normal(2000)), np.diag(p) - np.outer(p, p), 1e-4)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"tangent of shape \(2,\), not \(1,\)", lambda: ow.jvp(ow.sin, (f32(1, 2),), (f32(1),))),
        ("as tuples", lambda: ow.jvp(ow.sin, f32(1), f32(1))),
        ("needs cotangents like", lambda: ow.vjp(ow.sin, f32(1))[1]((f32(1), f32(1)))),
        ("returns floats", lambda: ow.jacobian(ow.argmax)(f32(1))),
        ("against floats", lambda: ow.vjp(ow.sin, np.arange(2))),
        ("made outside", lambda: ow.jit(ow.vjp(ow.sin, ow.ones(1))[1])(f32(1))),
    ],
)
def test_mistakes(message, call):
    with pytest.raises(ow.Error, match=message):
        call()


@pytest.mark.parametrize("make", [np.array, ow.tensor, torch.tensor])
def test_a_pullback_belongs_to_the_moment_of_its_vjp(make):
    x, pullbacks = make([3.0]), []
    for w in (make([2.0]), make([5.0])):
        pullbacks.append(ow.vjp(lambda a: a * a * w, x)[1])  # noqa: B023
    assert [pullback(make([1.0]))[0].item() for pullback in pullbacks] == [12, 30]
    x[0] = 10
    if make is np.array:
        assert pullbacks[0](make([1.0]))[0] == 12
    else:
        with pytest.raises(RuntimeError, match="changed in place"):
            pullbacks[0](make([1.0]))
