"""16-bit floats and complex numbers."""

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, f32, normal

import opwright as ow
from opwright import nn, optim

each_half = pytest.mark.parametrize("half", [ow.float16, ow.bfloat16], ids=str)


def bits(x):
    x = np.asarray(x)
    return np.where(np.isnan(x), -1, x.view(f"i{x.itemsize}"))


@each_half
def test_conversions_are_exact_for_every_value_and_every_tie(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        assert_equal(bits(ow.tensor(every).astype(ow.float32)), bits(wide))
        ties = ((wide[:-1].astype(float) + wide[1:]) / 2).astype(np.float32)
        patterns = np.frombuffer(np.random.default_rng(0).bytes(1 << 20), np.float32)
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        x = np.concatenate([wide, ties, *near, patterns, f32(65519.996, 65520, 3.4e38)])
        assert_equal(bits(ow.tensor(x).astype(half)), bits(x.astype(half)))


@each_half
def test_only_a_cast_or_a_store_rounds(half):
    x = np.array([1, 3], half)
    assert_equal(ow.primitive(lambda x: (x + 4096) - 4096)(x), x)
    assert_equal(ow.primitive(lambda x: (x + 8192).astype(half) - 8192)(x), x * 0)
    state = ow.tensor(x)
    assert_equal(ow.jit(lambda: state.copy_(state + 8192) - 8192)(), x * 0)
    assert_close(ow.multiply(np.array([4096], half), 1e-7).astype(float) * 1e4, [4.096], 0.01)


@each_half
@pytest.mark.parametrize(
    "op",
    [lambda x: x.cumsum(0), lambda x: x.cumsum(1), ow.cumprod, nn.SinusoidalPositions(20)],
    ids=["cumsum by a loop", "cumsum of rows", "cumprod", "positions"],
)
def test_ops_that_work_in_float64_round_no_sooner_than_others(half, op):
    x = (1 + normal(5, 20) / 20).astype(half)
    exact = np.asarray(op(x.astype(float)))
    near = exact.astype(half)
    rest = (exact - near.astype(float)).astype(half)
    # The digits that 16 bits cannot hold show once two such numbers are taken off.
    found = ow.primitive(lambda x, near, rest: op(x) - near - rest)(x, near, rest)
    assert_close(sum(y.astype(float) for y in (found, rest, near)), exact, 1e-6)


@each_half
def test_sums_do_not_overflow_or_stall_forward_or_backward(half):
    assert ow.mean(np.full(100_000, 3, half)) == 3
    x = (normal(4, 3000) * 200).astype(half)
    weights = normal(3000, seed=1).astype(half)
    found, expected = (
        ow.grad(lambda x: (ow.rms_norm(x) * weights).sum())(given) for given in (x, x.astype(float))
    )
    assert found.dtype == half
    assert_close(found.astype(float) * 200, expected * 200, 0.01)
    ones = np.ones(5000, half)
    slope = ow.grad(lambda w: ow.scan(lambda _, x: (None, x * w), None, ones)[1].sum())(ones[:1])
    assert slope == np.array(5000, half)


@each_half
def test_a_table_is_looked_up_without_converting_all_of_it(half):
    report = ow.explain(ow.embedding, np.arange(4), np.ones((50_000, 64), half))
    assert sum(kernel.bytes for kernel in report.kernels) < 2000


@each_half
def test_draws_stay_below_one_and_large_results_reach_pytorch(half):
    draws = ow.rand(100_000, dtype=half).numpy().astype(float)
    assert draws.max() < 1 and abs(draws.mean() - 0.5) < 0.01
    x = torch.ones(100_000, dtype=getattr(torch, half.name), requires_grad=True)
    y = ow.multiply(x, 3)
    y += 1
    y.backward(y.detach())
    assert y.dtype == x.dtype and x.grad.tolist() == [12] * 100_000


NAMES = ["bool", "int32", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("first", NAMES[2:])
def test_promotion_follows_pytorch(first):
    a = torch.ones(2, dtype=getattr(torch, first))
    others = [
        torch.ones(shape, dtype=getattr(torch, name)) for name in NAMES for shape in ((2,), ())
    ]
    for b in (*others, 2, 2.5, 2j):
        expected = a * b
        expected = expected.to(torch.complex64) if expected.dtype == torch.complex32 else expected
        assert torch.equal(found := ow.multiply(a, b), expected) and found.dtype == expected.dtype


Z = normal(4, 6, dtype=float) + 1j * normal(4, 6, dtype=float, seed=1)


def spectral(xp, z, w):
    fft = torch.fft if xp is torch else ow
    mixed = xp.where(z.real > 0, z * w, 1j)[::2].T @ xp.concat([z[[3]], -z[1:2]])
    return fft.ifft(mixed).mean(0) + fft.irfft(z, 6)[0]


@pytest.mark.parametrize("make", [ow.tensor, torch.tensor])
@pytest.mark.parametrize("way", [lambda f: f, ow.jit, ow.primitive, ow.checkpoint])
def test_complex_leaves_get_pytorchs_gradients(make, way):
    def run(make, function):
        z, w = make(Z, requires_grad=True), make(Z[0].real.copy(), requires_grad=True)
        y = function(z, w)
        (abs(y) ** 3).sum().backward()
        return y, z.grad, w.grad

    found = run(make, way(lambda *x: spectral(ow, *x)))
    for ours, theirs in zip(found, run(torch.tensor, lambda *x: spectral(torch, *x)), strict=True):
        assert_close(ours, theirs, 1e-12)


def test_complex_values_of_any_strides_in_loops_and_in_state():
    assert_equal(ow.negative(Z[::-1, ::2].T), -Z[::-1, ::2].T)
    assert_equal(ow.add(torch.tensor(Z).conj(), 1), Z.conj() + 1)
    assert_close(ow.cumprod(Z, 1), Z.cumprod(1), 1e-12)
    assert_close(ow.var(Z, 0), Z.var(0), 1e-12)
    assert_close(ow.norm(Z), np.linalg.norm(Z), 1e-12)
    assert ow.gradcheck(lambda z: ow.cumprod(ow.fft(z), 0), Z, order=2)
    state = ow.tensor(Z)
    ow.jit(lambda: state[1:].copy_(state[:-1] * 2j))()
    assert_equal(state, np.concatenate([Z[:1], Z[:-1] * 2j]))
    assert ow.tensor([1j]).dtype == ow.complex64


def test_complex_sizes_and_quotients_do_not_overflow():
    z = np.complex64([3e30 + 4e30j, 3e-30 + 4e-30j, 0])
    np.testing.assert_allclose(ow.abs(z), [5e30, 5e-30, 0], 1e-6)
    assert_close(ow.divide(z[:2], z[:2]), [1, 1])
    assert_close(ow.grad(lambda z: abs(z).sum())(z), [0.6 + 0.8j, 0.6 + 0.8j, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [2, 6, 64, 360, 1000, 8192])
def test_many_short_transforms_run_in_our_own_kernel(monkeypatch, dtype, length):
    x, y = normal(2, 3, 13, length, dtype=dtype)
    x[1, 5, 0] = np.nan  # It must not reach the rows in the other lanes.
    z = x + 1j * y
    given = {"fft": z, "ifft": z, "rfft": x, "irfft": z[..., : length // 2 + 1]}
    expected = {name: getattr(np.fft, name)(v + np.float64(0)) for name, v in given.items()}
    others = np.arange(39).reshape(3, 13) != 18
    for name, values in given.items():
        monkeypatch.delattr(np.fft, name)
        found = getattr(ow, name)(values)
        assert np.isnan(found[1, 5]).all()
        assert_close(found[others], expected[name][others], 10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("length", [1, 2, 3, 17, 64, 1000, 10_007])
def test_transforms_of_any_length(length):
    x = normal(2, length)
    for name in ("fft", "ifft", "rfft"):
        assert_close(getattr(ow, name)(x), getattr(np.fft, name)(x.astype(float)), 2e-6)
    assert_close(ow.irfft(ow.rfft(x), length), x, 2e-6)


def test_an_error_or_interrupt_in_a_library_routine_reaches_the_caller(monkeypatch):
    for error in (MemoryError, KeyboardInterrupt):

        def fail(*args, error=error):
            raise error

        monkeypatch.setattr(np.fft, "rfft", fail)
        with pytest.raises(error):
            ow.rfft(f32(1, 2))
    monkeypatch.undo()
    assert_equal(ow.rfft(f32(1, 2)), [3, -1])


@each_half
@pytest.mark.parametrize("compiled", [lambda f: f, ow.jit])
def test_a_number_equals_the_element_that_was_made_from_it(half, compiled):
    x = ow.tensor([0.1, 0.9], half)
    found = compiled(lambda x: (x == 0.1, ow.where(x > 0.5, -1e4 - 1, x) == -1e4 - 1))(x)
    assert [y.tolist() for y in found] == [[True, False], [False, True]]
    assert compiled(ow.grad(lambda x: ow.clip(x, 0.1, 0.9).sum()))(x).tolist() == [1, 1]


def test_float16_training_sees_overflow_and_keeps_small_gradients():
    w = ow.zeros(1, ow.float16, requires_grad=True)
    optimizer = optim.Adam([w])

    @ow.jit
    def step(a):
        optimizer.zero_grad()
        (w * a * a).sum().backward()
        optimizer.step()
        return ow.isfinite(w.grad)

    assert all(step(np.float16([0.03])) for _ in range(100))
    assert w.item() == pytest.approx(-0.1, rel=0.02)
    assert not step(np.float16([300]))


def test_results_keep_the_dtype_that_users_expect():
    x, w = ow.ones((2, 4), ow.bfloat16), ow.ones(4)
    norms = (
        ow.layer_norm(x, w, w),
        ow.rms_norm(x, w),
        ow.group_norm(x, 2, w),
        ow.batch_norm(x, w, w),
    )
    assert {y.dtype for y in norms} == {ow.bfloat16}
    assert {op([1.0, 2]).dtype for op in (ow.sum, ow.mean, ow.max, ow.softmax)} == {ow.float32}
    assert ow.exp(np.float64(100)).item() == pytest.approx(np.exp(100))
    assert ow.arange(np.array(3)).dtype == ow.int64


def test_no_imaginary_part_is_lost_in_silence():
    z, x = ow.tensor([1 + 2j]), ow.zeros(1)
    for write in (lambda: z.real.copy_(5), lambda: x.copy_(z), lambda: ow.scatter_add(x, [0], z)):
        with pytest.raises(TypeError, match=r"\.real"):
            write()
