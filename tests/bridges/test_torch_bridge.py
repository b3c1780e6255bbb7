import os

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal, run_python

import opwright as ow


@ow.primitive
def snake(x, alpha):
    return x + ow.sin(alpha * x) ** 2 / alpha


def leaf(*shape, dtype=torch.float64):
    return (torch.tensor(normal(*shape), dtype=dtype).abs() + 0.5).requires_grad_()


def test_a_saved_tensor_that_comes_back_changed():
    square, x = ow.primitive(lambda x: (x * x).sum()), torch.arange(4.0, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x):
        assert_equal(torch.autograd.grad(square(x), x)[0], [0, 2, 4, 6])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x[:2], lambda x: x):
        y = square(x)
    with pytest.raises(RuntimeError, match=r"shape \(4,\) has the shape \(2,\)"):
        y.backward()


def test_batched_cotangents():
    inputs, jacobian = (leaf(2, 3), leaf(3)), torch.autograd.functional.jacobian
    op = ow.primitive(lambda x, alpha: ow.softmax(ow.sin(x * alpha))[:, 1:].sum(0))
    expected = jacobian(lambda x, alpha: (x * alpha).sin().softmax(-1)[:, 1:].sum(0), inputs)
    for ours, theirs in zip(jacobian(op, inputs, vectorize=True), expected, strict=True):
        assert_close(ours, theirs, 1e-12)


def test_pytorchs_own_gradient_checks():
    def normed(x, alpha):
        return ow.layer_norm(snake(x, alpha), alpha)

    assert torch.autograd.gradcheck(normed, (leaf(3, 5), leaf(5)))
    assert torch.autograd.gradgradcheck(normed, (leaf(3, 5), leaf(5)))


def test_inputs_are_not_copied():
    # A copy of this would take 40 terabytes.
    huge = torch.arange(1000.0).expand(10**10, 1000)
    assert_equal(ow.primitive(lambda x: x[-1] + x[0])(huge), 2 * np.arange(1000))


def test_strided_inputs_and_broadcast_gradients():
    x, alpha = leaf(40, 30), leaf(20)
    found = torch.autograd.grad(snake(x.T[:, ::2], alpha).sum(), (x, alpha))
    expected = torch.autograd.grad(
        (x.T[:, ::2] + (alpha * x.T[:, ::2]).sin() ** 2 / alpha).sum(), (x, alpha)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-12)


def test_a_pending_negation_is_honoured():
    x = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert x.is_neg()
    assert_equal(ow.add(x, 1), [-1, 5])


def test_unused_outputs_and_inputs():
    several = ow.primitive(lambda x, y: (x * 2, ow.sqrt(-y), x.argmax()))
    x, y = leaf(4), leaf(4)
    double, _, position = several(x, y)
    double.sum().backward()
    assert not position.requires_grad and y.grad is None
    assert_equal(x.grad, [2] * 4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    with mode():
        assert not snake(leaf(3), leaf(3)).requires_grad


def test_results_may_be_changed_in_place_but_saved_inputs_may_not():
    x = leaf(300, 300)
    y = snake(x, 2.0)
    y *= 2
    y.sum().backward()
    assert_close(x.grad, 2 + 2 * (4 * x).sin(), 1e-12)
    changed = x * 1
    y = snake(changed, 2.0)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_pooled_memory_outlives_every_view():
    rows = [ow.add(torch.zeros(200, 200), float(n))[n] for n in range(5)]
    assert [row[0].item() for row in rows] == list(range(5))


def test_numpy_arrays_and_numbers_serve_as_constants():
    result = snake(torch.ones(3), np.float32([4, 2, 1])[::-1])
    assert isinstance(result, torch.Tensor)
    assert_close(result, 1 + np.sin([1, 2, 4]) ** 2 / [1, 2, 4])


def test_grad_and_jit_take_part_in_autograd():
    x = leaf(4)
    ow.jit(lambda x: ow.grad(lambda x: (x**3).sum())(x).sum())(x).backward()
    ow.grad(lambda x: (x**3).sum())(x).sum().backward()
    assert_close(x.grad, 12 * x, 1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.uint16), "uint16 is not supported"),
        (lambda: torch.ones(2, device="meta"), "on the devices"),
        (lambda: torch.ones(2).to_sparse(), "dense"),
        (lambda: ow.ones(2), "both Opwright and PyTorch"),
    ],
)
def test_what_cannot_be_read_is_refused(make, message):
    with pytest.raises(TypeError, match=message):
        snake(make(), torch.ones(2))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_kernels_run_on_pytorchs_threads():
    code = """
        import os, numpy, torch, opwright as ow
        torch.set_num_threads(3)
        x = torch.empty(2000, 2000).numpy()
        threads = lambda: len(os.listdir("/proc/self/task"))
        before = threads()
        ow.exp(torch.from_numpy(x))
        after_ours = threads()
        torch.from_numpy(x).exp()
        print(after_ours > before, threads() == after_ours, __import__("threading").active_count())
    """
    assert run_python(code) == "True True 1"


@pytest.mark.parametrize("compiled", [ow.primitive, ow.jit])
def test_random_draws_follow_pytorch_and_survive_checkpointing(compiled):
    from torch.utils.checkpoint import checkpoint

    drop, x = compiled(lambda x: ow.dropout(x)), leaf(100)
    torch.manual_seed(1)
    y = checkpoint(drop, x, use_reentrant=False)
    y.sum().backward()
    assert_close(x.grad, y / x)
    assert not torch.equal(drop(x), y)
    torch.manual_seed(1)
    assert_equal(drop(x), y)
