"""Tensors, views, updates in place and the tape."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal

import opwright as ow

both_ways = pytest.mark.parametrize("compiled", [lambda f: f, ow.jit], ids=["eager", "jit"])
PICK = np.array([[1, -1], [0, 2]])


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1],
        np.s_[-1, 2, 3],
        np.s_[::-1, None, 1:],
        np.s_[..., 4:0:-2],
        np.s_[5:, 2:1],
        np.s_[PICK],
        np.s_[:, PICK, 1:3],
        np.s_[:, [0, 1], PICK],
        np.s_[PICK, :, [0, 4]],
        np.s_[1, :, PICK],
        np.s_[None, :, 2, PICK],
        np.s_[:, PICK, ..., 0],
        np.s_[[]],
    ],
    ids=str,
)
def test_indexing_follows_numpy(index):
    x = normal(3, 4, 5)
    assert_equal(ow.tensor(x)[index], x[index])
    assert_equal(ow.primitive(lambda x: x[index])(x), x[index])


@both_ways
def test_views_share_memory_with_their_base(compiled):
    def edit(x):
        row, flat, copied = x[1], x.reshape(-1), x.T.reshape(-1)
        row *= 2
        x.T[::-2] = -1
        flat[::5] += 100
        x[0, 0] = x[2, 2]
        return row + 0, copied + 0

    array, tensor = np.arange(12.0).reshape(3, 4), ow.arange(12.0).reshape(3, 4)
    for found, expected in zip(compiled(edit)(tensor), edit(array), strict=True):
        assert_equal(found, expected)
    assert_equal(tensor, array)


@both_ways
def test_gradients_flow_through_updates_in_place(compiled):
    def loss(x):
        y = x * 2
        row = y[1]
        y *= x
        y[0, 1:] = x[1, :2] ** 2
        row += 1
        total = (y * y).sum() + row.sum()
        total.backward()
        return total

    ours, theirs = (xp.tensor(normal(2, 3), requires_grad=True) for xp in (ow, torch))
    assert_close(compiled(loss)(ours), loss(theirs))
    assert_close(ours.grad, theirs.grad)


def test_an_update_that_would_corrupt_a_gradient_raises():
    x = ow.ones(3, requires_grad=True)
    y = x * 2
    z = ow.sin(y).sum()
    y.detach()[0] = 5
    with pytest.raises(RuntimeError, match="changed in place"):
        z.backward()
    with pytest.raises(RuntimeError, match="no_grad"):
        x[0] += 1


def test_a_primitive_never_changes_its_arguments():
    @ow.primitive
    def bump(x, step):
        twice = step
        twice *= 2
        x += twice + step
        return x

    x = ow.zeros(2)
    for function in (bump, ow.jit(lambda x, step: bump(x, step))):
        assert_equal(function(x, 1.0), [3, 3])
        assert_equal(x, [0, 0])


def test_gradients_accumulate_and_the_graph_is_freed():
    x = ow.tensor([1.0, 2], requires_grad=True)
    y = (x * x).sum()
    y.backward(retain_graph=True)
    y.backward()
    assert_equal(x.grad, [4, 8])
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_the_tape_holds_no_cycles():
    gc.disable()
    try:
        hidden = ow.ones((4, 40), requires_grad=True) * 2
        result, memory = ow.layer_norm(hidden), weakref.ref(hidden.numpy().base)
        kept = result.detach()
        del hidden, result
        assert memory() is None and kept.shape == (4, 40)
    finally:
        gc.enable()


@both_ways
def test_grad_nests_without_confusion(compiled):
    third = ow.grad(ow.grad(ow.grad(lambda x: x**4)))
    assert compiled(third)(ow.tensor(2.0)).item() == 48
    # The inner derivative is 1 whatever x is, so the outer one is 1 and not 2.
    confusing = ow.grad(lambda x: x * ow.grad(lambda y: x + y)(x))
    assert compiled(confusing)(ow.tensor(1.0)).item() == 1


def test_grad_of_trees_floats_and_branches():
    def loss(weights, x):
        return weights["a"] * x**2 if x > 0 else weights["b"][0].sum()

    weights = {"a": ow.tensor(3.0), "b": [ow.ones(2)]}
    value, (by_weights, by_x) = ow.value_and_grad(loss, (0, 1))(weights, 2.0)
    assert (value.item(), by_weights["a"].item(), by_x.item()) == (12, 4, 12)
    assert_equal(by_weights["b"][0], [0, 0])
    assert not by_x.requires_grad


@both_ways
def test_a_gradient_can_be_trained_on(compiled):
    w = ow.tensor(3.0, requires_grad=True)
    compiled(lambda x: (ow.grad(lambda x: w * x**2)(x) ** 2).backward())(ow.tensor(2.0))
    assert w.grad.item() == 96


@both_ways
def test_no_grad_and_detach(compiled):
    def loss(x):
        with ow.no_grad():
            frozen = x * 3
        assert not frozen.requires_grad and (x * frozen).requires_grad
        (x * frozen + x.detach() * x).backward()

    x = ow.tensor(2.0, requires_grad=True)
    compiled(loss)(x)
    assert x.grad.item() == 8


def test_gradcheck_passes_and_fails():
    x = normal(3, 20)
    assert ow.gradcheck(ow.layer_norm, x, x[0], order=3)
    assert ow.gradcheck(ow.dropout, torch.tensor(x))
    with pytest.raises(ow.Error, match="order 1 for 'b'"):
        ow.gradcheck(lambda a, b: a + b + 1e-4 * ow.stop_gradient(b), x, x)

    def wrong_curvature(x):
        frozen = ow.stop_gradient(x)
        return frozen**2 + 2 * frozen * (x - frozen)

    assert ow.gradcheck(wrong_curvature, x)
    with pytest.raises(ow.Error, match="order 2 for 'x'"):
        ow.gradcheck(wrong_curvature, x, order=2)


def test_a_copy_has_its_own_memory():
    x = ow.ones(3, requires_grad=True)
    twin = copy.deepcopy(x)
    with ow.no_grad():
        x *= 5
    assert twin.requires_grad
    assert_equal(twin + 1, [2, 2, 2])


def test_printing_and_exchange():
    x = ow.tensor([[1.5, 2], [3, 4]])
    assert str(x) == str(x.numpy())
    assert repr(x[0]) == "tensor([1.5, 2. ], dtype=float32)"
    assert f"{x[0, 0]:.2f}" == "1.50"
    assert_equal(torch.from_dlpack(x[::-1]), [[3, 4], [1.5, 2]])
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(x[::-1], copy=False)
    assert isinstance(np.ones(2) * x, ow.Tensor)
    assert x.to("cpu") is x and x.to(ow.int32).dtype == ow.int32


@both_ways
def test_unrecorded_writes_leave_gradients_alone(compiled):
    def loss(w):
        y, other = w * 2.2, ow.zeros(2)
        y.detach()[:] = ow.round(y.detach())
        other.detach()[:] = w * 5
        with ow.no_grad():
            y[0] = 1.0
        return (y * y + other).sum()

    w = ow.tensor([1.0, 2], requires_grad=True)
    total = compiled(loss)(w)
    total.backward()
    assert total.item() == 32
    assert_close(w.grad, [4.4, 17.6])


@both_ways
def test_a_numpy_buffer_may_be_reused_before_backward(compiled):
    w, batch = ow.ones(2, requires_grad=True), np.float32([1, 2])
    loss = compiled(lambda batch: (w * batch).sum())(batch)
    batch[:] = 7
    loss.backward()
    assert_equal(w.grad, [1, 2])


def test_a_nested_gradient_survives_numpy_arguments():
    def outer(w):
        return ow.sum(ow.grad(lambda x: (x * x * w).sum())(np.ones(1, np.float32)) * w)

    assert ow.grad(outer)(ow.tensor([2.0])).item() == 8


def test_float64_is_not_rounded_on_the_way():
    exact = np.array([0.1, 0.2])
    assert_equal(ow.tensor([exact, exact]), [exact, exact])
    x = ow.zeros(2, ow.float64)
    x[:] = [0.1, 0.2]
    assert_equal(x, exact)
    assert (x == [0.1, 0.2]).all()
    assert (ow.ones(2) + [0.1, 0.2]).dtype == ow.float32  # noqa: RUF005
