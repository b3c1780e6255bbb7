"""What the compiler does for a grid alone, on the device, against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_close, derivatives, normal
from on_device import redirect
from torch.nn import functional

import opwright as ow
from opwright.compiler.graph.wide import turns
from opwright.compiler.loops import ir
from opwright.targets.reference.interpreter import _Interpreter


@pytest.fixture(autouse=True)
def on_the_gpu_target(monkeypatch):
    redirect(monkeypatch, "triton")


def agree(formula, *arrays, ours=None):
    expected = derivatives(formula, arrays, torch.float64, order=1)
    found = derivatives(ours or ow.from_torch(formula), arrays, torch.float64, order=1)
    for x, y in zip(found, expected, strict=True):
        assert_close(x, y, 1e-11)


def with_sinks(q, k, v):
    time = torch.arange(q.shape[-2])
    distance = time[:, None] - time
    is_seen = (distance >= 0) & ((distance < 9) | (time < 2))
    return (torch.where(is_seen, q @ k.mT / 2, -math.inf).softmax(-1) @ v).transpose(0, 1) * 3


@pytest.mark.parametrize("most_turns", [512, 2])
def test_a_program_runs_only_the_tiles_that_it_needs(monkeypatch, small_tiles, most_turns):
    """A block of 16 queries sees its own keys, the block before, and the first."""
    monkeypatch.setattr(turns, "MOST_TURNS", most_turns)
    arrays = [normal(2, 96, 4, seed=n) for n in range(3)]
    agree(with_sinks, *arrays)
    redirect(monkeypatch, "interpreter")
    ops, result = [], _Interpreter._result
    monkeypatch.setattr(_Interpreter, "_result", lambda *x: ops.append(x[1].op) or result(*x))
    ow.from_torch(with_sinks)(*arrays)
    assert ops.count(ir.DOT) == 2 * 2 * (1 + 2 + 4 * 3)


def projected(q, k, v, weight):
    """The means of the keys and the values must cancel in the queries' gradient."""
    return (q @ (k + 4).mT / 4).softmax(-1) @ (v + 4) @ weight


def test_a_gate_is_applied_in_attentions_kernel(small_tiles):
    formula = lambda q, k, v, gate: (q @ k.mT).softmax(-1) @ v * functional.silu(gate)  # noqa: E731
    agree(formula, *(arrays := [normal(2, 32, 4, seed=n) for n in range(4)]))
    assert ow.explain(ow.from_torch(formula), *arrays, target="triton").launches == 2


def test_a_sixteen_bit_convolution_is_well_typed(monkeypatch):
    redirect(monkeypatch, "interpreter")
    x, w = torch.ones(1, 8, 4, 4).bfloat16(), torch.ones(8, 8, 3, 3).bfloat16()
    assert torch.equal(
        ow.conv_transpose2d(x, w, padding=1), functional.conv_transpose2d(x, w, padding=1)
    )


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        (with_sinks, [(2, 48, 16)] * 3),
        (projected, [(48, 16)] * 3 + [(16, 16)]),
        (lambda x, up, down: functional.gelu(x @ up / 4) @ down, [(40, 16), (16, 48), (48, 24)]),
        (lambda x, w: functional.conv2d(x.tanh(), w, padding=1), [(2, 6, 5, 7), (8, 6, 3, 3)]),
        (lambda a, b: (a @ b).relu(), [(8, 2100), (2100, 8)]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_tensor_cores_round_no_worse_than_pytorch(small_tiles, formula, shapes, dtype):
    arrays = [torch.tensor(normal(*x, seed=n)).to(dtype) for n, x in enumerate(shapes)]

    def results(function, kind):
        leaves = [x.to(kind, copy=True).requires_grad_() for x in arrays]
        y = function(*leaves)
        return [y, *torch.autograd.grad(y, leaves, torch.tensor(normal(*y.shape)).to(dtype))]

    found = results(op := ow.from_torch(formula), dtype)
    pairs = zip(found, results(formula, dtype), results(formula, torch.float64), strict=True)
    for ours, theirs, exact in pairs:
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
    kernels = ow.explain(op, *arrays, backward=True, target="triton").kernels
    assert any("tl.dot" in x.source for x in kernels)


def test_a_small_float16_gradient_is_not_divided_away(small_tiles):
    """A long row's total would take it far below the smallest normal number."""
    q, v = torch.zeros(128, 16).half(), torch.ones(128, 16).half().requires_grad_()
    ow.attention(q, q, v).backward(given := torch.full((128, 16), 1.1e-4).half())
    assert torch.equal(v.grad, given)


def test_tf32_operands_are_rounded():
    x = np.full((16, 16), 1 + 2**-10 - 2**-20, np.float32)
    torch.set_float32_matmul_precision("high")
    try:
        found = ow.primitive(lambda x, y: ow.relu(x @ y))(x, np.eye(16, dtype=np.float32))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (found == 1 + 2**-10).all()


@pytest.mark.parametrize(("shape", "axis"), [((70, 20), 0), ((2, 65, 17), 1), ((2, 17_001), 1)])
def test_running_sums(shape, axis):
    agree(lambda x: x.cumsum(axis), normal(*shape))


def test_a_scan_that_only_adds_may_run_backwards():
    @ow.primitive
    def ours(x, first):
        total, rows = ow.scan(lambda h, row: (h := h + row * row, h * row), first, x, reverse=True)
        return total * rows

    def formula(x, first):
        totals = first + (x * x).flip(0).cumsum(0).flip(0)
        return totals[0] * totals * x

    agree(formula, normal(70, 5), normal(5), ours=ours)


def test_kernels_that_share_a_launch_read_state_before_it_is_written():
    a, b, c = (ow.tensor(normal(n)) for n in (5, 7, 5))

    @ow.jit
    def step():
        total = a.sum()
        b.add_(1), a.mul_(2), c.add_(total)

    assert any(";" in x.kind for x in ow.explain(step, target="triton").kernels)
    step()
    assert_close(ow.concat([a, b]), np.concatenate([2 * normal(5), normal(7) + 1]), 1e-6)
    assert_close(c, normal(5) + normal(5).sum(), 1e-6)


def test_chunks_for_a_cpu_are_whole_on_a_gpu():
    layer = ow.chunked(lambda x, w: ow.tanh(x @ w), axis=(0, None), size=4, cpu_only=True)
    ours, arrays = ow.primitive(layer), (normal(22, 6), normal(6, 3))
    agree(lambda x, w: (x @ w).tanh(), *arrays, ours=ours)
    for target, repeats in (("triton", 1), ("cpu", 5)):
        kernels = ow.explain(ours, *arrays, backward=True, target=target).kernels
        assert max(x.repeats for x in kernels) == repeats
