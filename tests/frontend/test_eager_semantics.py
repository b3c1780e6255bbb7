"""Flat functions, promotion, 16-bit tests, threads and forks, against PyTorch or plain sums."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_equal, both_modes, normal, run_python

import opwright as ow

FLAT = {
    "floor": lambda xp, x: xp.floor(x),
    "ceil": lambda xp, x: xp.ceil(xp.sqrt(x * 0)),
    "round": lambda xp, x: xp.round(x[None] @ x[:, None]),
    "sign": lambda xp, x: xp.sign(x),
    "zero_": lambda xp, x: (x * 2).zero_(),
    "fill_": lambda xp, x: (x * 2)[:].fill_(3),
    "copy_": lambda xp, x: x.clone().copy_(x.detach()),
}


@pytest.mark.parametrize("function", FLAT.values(), ids=FLAT)
def test_a_flat_function_has_a_zero_gradient(function):
    for backward in (
        lambda x: function(ow, x).sum().backward(),
        ow.jit(lambda x: function(ow, x).sum().backward()),
        lambda x: ow.primitive(lambda x: function(ow, x))(x).sum().backward(),
    ):
        backward(x := ow.tensor([1.5, -2.5], requires_grad=True))
        assert_equal(x.grad, [0, 0])
    x = torch.tensor([1.5, -2.5], requires_grad=True)
    ow.from_torch(lambda x: function(torch, x))(x).sum().backward()
    assert_equal(x.grad, [0, 0])


def test_a_flat_function_costs_no_backward_product():
    op = ow.primitive(lambda x, w: ow.floor(x @ w))
    report = ow.explain(op, normal(64, 64), normal(64, 64), backward=True)
    assert not any(kernel.flops for kernel in report.kernels if kernel.phase == "backward")


def test_a_tensor_that_is_overwritten_forgets_a_freed_graph():
    w, state = ow.tensor([3.0], requires_grad=True), ow.zeros(1)
    for _ in range(2):
        state.zero_()
        state += w * w
        state.sum().backward()
    assert_equal(w.grad, [12])


@both_modes
@pytest.mark.parametrize("method", ["add_", "sub_"])
@pytest.mark.parametrize(
    ("target", "other", "value"),
    [("float32", "uint8", 130), ("int64", "int8", 100), ("float32", "float16", 60000)],
)
def test_alpha_scales_in_the_dtype_of_the_sum(compiled, method, target, other, value):
    def update(x, y):
        return getattr(x.clone(), method)(y, alpha=2)

    arrays = np.ones(1, target), np.array([value], other)
    expected = update(*map(torch.tensor, arrays))
    assert_equal(compiled(update)(*map(ow.tensor, arrays)), expected)
    assert_equal(ow.from_torch(update)(*map(torch.tensor, arrays)), expected)


def stored_and_compared(xp, s, dtype):
    buffer = xp.zeros(s.shape, dtype=dtype or s.dtype)
    buffer[:] = s
    return buffer == s


TESTS = {
    "finite": lambda xp, s: xp.isfinite(s),
    "infinite": lambda xp, s: s == float("inf"),
    "stored": lambda xp, s: stored_and_compared(xp, s, None),
    "stored wider": lambda xp, s: stored_and_compared(xp, s, xp.float32),
    "ordered": lambda xp, s: s[1:] > s[:-1],
    "floor": lambda xp, s: xp.floor(s),
    "argmax": lambda xp, s: s.argmax(),
    "widened": lambda xp, s: s.to(xp.float32),
    "any": lambda xp, s: s[:1].any(),
}


@pytest.mark.parametrize("test", TESTS.values(), ids=TESTS)
def test_a_16_bit_value_is_tested_as_it_would_be_stored(test):
    x = np.float16([1e-5, *np.linspace(1, 400, 300)])
    expected = test(torch, torch.tensor(x) ** 2)
    assert_equal(ow.jit(lambda x: test(ow, x * x))(x), expected)
    assert_equal(ow.from_torch(lambda x: test(torch, x * x))(torch.tensor(x)), expected)


def test_an_overflow_in_16_bits_is_replaced():
    x = torch.tensor([300.0], dtype=torch.float16)
    assert ow.from_torch(lambda x: torch.nan_to_num(x * x))(x).item() == 65504


@both_modes
def test_threads_add_into_one_gradient(compiled):
    w = ow.ones(20_000, requires_grad=True)
    backward = compiled(lambda: w.sum().backward())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [backward() for _ in range(200)], range(4)))
    assert set(w.grad.tolist()) == {800}


def test_forked_workers_draw_differently_and_repeatably():
    code = """
        import numpy as np, torch, opwright as ow

        class Masks(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, n):
                return ow.dropout(np.ones(64, "f"), 0.5).tobytes()

        def epochs(seed):
            seed(0)
            loader = torch.utils.data.DataLoader(Masks(), None, num_workers=2)
            return [*loader, *loader]

        ow.rand(1)
        for seed in (torch.manual_seed, ow.seed):
            print(len(set(masks := epochs(seed))), masks == epochs(seed))
    """
    assert run_python(code).split() == ["16", "True"] * 2


def test_lengths_may_come_one_by_one():
    assert_equal(ow.zeros(2, 4), np.zeros((2, 4)))
    assert (ow.ones(2, 1, 3, dtype=ow.int8).shape, ow.ones(2, ow.int8).dtype) == ((2, 1, 3), "int8")
    assert ow.jit(lambda: ow.ones(2, 3, ow.int8))().shape == (2, 3)
