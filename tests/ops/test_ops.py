"""Every row of the tables in `cases/`, against PyTorch in float64."""

import random

import numpy as np
import pytest
import torch
from cases import CASES, fourier
from fuzz.random_graphs import strided_array
from helpers import assert_close, assert_equal, derivatives, normal

import opwright as ow

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)

NOT_OPS = {
    *("export", "load_exported", "computation_graph"),
    *("Error", "ShapeError", "Tensor", "telemetry", "compare", "debug", "explain", "gradcheck"),
    *("grad", "value_and_grad", "jacobian", "hessian", "jvp", "vjp", "no_grad", "as_logits"),
    *("from_torch", "portable", "jit", "lazy", "primitive", "seed", "stats", "set_num_threads"),
    *("GradScaler", "autocast", "get_rng_state", "set_rng_state", "load", "save", "profile"),
}


def inputs_of(case):
    arrays = [normal(*shape, seed=n + 1) for n, shape in enumerate(case.shapes)]
    return [np.abs(array) + 0.5 for array in arrays] if case.positive else arrays


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def test_every_public_op_has_a_row():
    public = {name for name in ow.__all__ if not isinstance(getattr(ow, name), np.dtype)}
    assert public - NOT_OPS == {case.name.split()[0] for case in CASES}


@each_case
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_values_and_two_derivatives(case, dtype, tolerance):
    expected = derivatives(case.theirs, inputs_of(case), torch.float64)
    found = derivatives(ow.primitive(case.ours), inputs_of(case), dtype)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == (dtype if theirs.is_floating_point() else theirs.dtype)
        assert_close(ours, theirs, tolerance)


@each_case
def test_numpy_arrays_of_any_strides_and_eager_tensors(case):
    arrays = []
    for n, values in enumerate(inputs_of(case)):
        arrays.append(strided_array(random.Random(2 * n), values.shape, np.float32))
        arrays[-1][...] = values
    expected = as_list(case.theirs(*(torch.tensor(x.copy()).double() for x in arrays)))
    for kind, results in (
        (np.ndarray, ow.primitive(case.ours)(*arrays)),
        (ow.Tensor, case.ours(*map(ow.tensor, arrays))),
    ):
        for ours, theirs in zip(as_list(results), expected, strict=True):
            assert type(ours) is kind
            assert_close(ours, theirs, 1e-5)


@each_case
def test_sixteen_bit_floats_are_computed_in_float32(case):
    """Values and gradients are off by little more than their own rounding."""
    # The conversions differ and the arithmetic does not, so the rows take turns.
    dtype = (torch.bfloat16, torch.float16)[len(case.name) % 2]
    inputs = [torch.tensor(x).to(dtype).double().numpy() for x in inputs_of(case)]
    expected = derivatives(case.theirs, inputs, torch.float64, order=1)
    found = derivatives(ow.primitive(case.ours), inputs, dtype, order=1)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype in (dtype, theirs.dtype) or case in fourier.CASES
        assert_close(ours.double(), theirs, torch.finfo(dtype).eps)


REJECTED = [(case, arguments) for case in CASES for arguments in case.rejects]


@pytest.mark.parametrize(("case", "arguments"), REJECTED, ids=[case.name for case, _ in REJECTED])
def test_bad_arguments_are_refused_at_the_callers_line(case, arguments):
    arguments = [np.ones(x, np.float32) if isinstance(x, tuple) else x for x in arguments]
    with pytest.raises(ow.Error) as caught:
        case.op(*arguments)
    assert isinstance(caught.value, ValueError | TypeError | IndexError)
    assert "case.op(*arguments)" in str(caught.value)


NUMERIC = ["uint8", "int8", "int32", "int64", "float32", "float64"]


@pytest.mark.parametrize("first", ["bool", *NUMERIC])
def test_promotion_and_casts_follow_pytorch(first):
    a = np.array([0, 1, 3, 100]).astype(first)
    others = [np.array([2, 1, 5, 3]).astype(name) for name in NUMERIC]
    others += [np.array(2.5), np.array(2), 2, 2.5]
    for b in others:
        theirs = torch.tensor(b) if isinstance(b, np.ndarray) else b
        for ours, reference in ((ow.multiply, torch.mul), (ow.divide, torch.div)):
            found, expected = ours(a, b), reference(torch.tensor(a), theirs).numpy()
            assert found.dtype == expected.dtype, (b, ours)
            assert_close(found, expected)
    for name in ("bool", *NUMERIC):
        assert_equal(ow.tensor(a).astype(name), a.astype(name))


@pytest.mark.parametrize("dtype", NUMERIC[:4])
def test_integer_arithmetic(dtype):
    a, b = np.random.default_rng(0).integers(-100, 100, (2, 9, 21)).astype(dtype)

    def mixed(xp, a, b):
        return (
            xp.maximum(a, b) - xp.abs(b) * xp.sign(a) + (a & b) + ~a + a**2,
            xp.max(a, 0),
            a @ b.T,
        )

    for found, expected in zip(
        ow.primitive(lambda a, b: mixed(ow, a, b))(a, b), mixed(np, a, b), strict=True
    ):
        assert found.dtype == dtype
        assert_equal(found, expected)
    assert_equal(ow.sum(a, 1), a.sum(1, dtype=np.int64))


def test_creation():
    for found, expected in [
        (ow.tensor([1.5, 2]), np.float32([1.5, 2])),
        (ow.tensor([[1, 2]]), np.int64([[1, 2]])),
        (ow.tensor(0.1, ow.float64), np.float64(0.1)),
        (ow.tensor(np.float64([0.1])), np.float64([0.1])),
        (ow.tensor(torch.ones(2, requires_grad=True)), np.ones(2, np.float32)),
        (ow.zeros((2, 3)), np.zeros((2, 3), np.float32)),
        (ow.ones(2, ow.int8), np.ones(2, np.int8)),
        (ow.full((2,), 7), np.int64([7, 7])),
        (ow.arange(5), np.arange(5)),
        (ow.arange(5, -3, -3), np.arange(5, -3, -3)),
        (ow.arange(0, 1, 0.25), np.float32([0, 0.25, 0.5, 0.75])),
        (ow.arange(0), np.arange(0)),
    ]:
        assert found.dtype == expected.dtype
        assert_equal(found, expected)


def test_creation_inside_a_primitive():
    @ow.primitive
    def made(x, fill):
        return (
            x + ow.full(3, fill) + ow.arange(3) * ow.tensor([1.0, 0, 2]) + ow.ones(3) + ow.zeros(())
        )

    assert_equal(made(np.float32([1, 2, 3]), 0.5), [2.5, 3.5, 8.5])


@pytest.mark.parametrize("dtype", [ow.float32, ow.float64])
def test_random_draws_have_their_distributions(dtype):
    from scipy import stats

    ow.seed(0)
    uniform, again, gauss = (
        draw(300, 400, dtype=dtype).numpy() for draw in (ow.rand, ow.rand, ow.randn)
    )
    assert uniform.dtype == gauss.dtype == dtype
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(gauss.ravel(), "norm").pvalue > 1e-3
    for a, b in ((uniform, again), (uniform[:, 1:], uniform[:, :-1]), (uniform[1:], uniform[:-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.012
    counts = np.bincount(ow.randint(-2, 5, (70_000,)).numpy() + 2)
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 1e-3


def test_a_seed_gives_the_same_draws_compiled_or_not():
    def draws():
        return ow.rand(40), ow.randn(3, 5), ow.randint(9, size=4)

    results = []
    for function in (draws, ow.jit(draws), ow.primitive(draws)):
        ow.seed(3)
        results.append([*function(), *function()])
    for eager, *compiled in zip(*results, strict=True):
        for other in compiled:
            assert_close(other, eager)
    assert not np.array_equal(results[1][0], results[1][3])


def test_dropout():
    ow.seed(0)
    x = np.full(40_000, 3, np.float32)
    y = ow.dropout(x, 0.25)
    assert set(y) == {0, 4} and abs((y == 0).mean() - 0.25) < 0.01
    assert ow.dropout(x, 0.25, training=False) is x
    assert not ow.dropout(x, 1).any()


def test_float_functions_do_not_wrap_small_integers():
    u, v = np.uint8([1, 200]), np.uint8([3, 0])
    for op in (ow.sigmoid, ow.silu, ow.rms_norm, ow.softmax, lambda x: ow.gelu(x, "tanh")):
        assert_close(op(u), op(u.astype(np.float32)))
    assert ow.mse_loss(u, v) == 20002


def test_lengths_may_come_as_numpy_arrays():
    assert ow.reshape(np.ones(4), np.array([2, 2])).shape == (2, 2)


def test_float16_scores_too_large_to_store_still_give_a_softmax():
    q, v = np.float16([[0, 90, 170], [260, 340, 430]]), normal(2, 3, dtype=np.float16)
    wide = torch.tensor(q).double()
    expected = (wide @ wide.T).softmax(-1)
    assert_close(ow.attention(q, q, v), expected.numpy() @ v, 1e-3)
    assert_close(ow.primitive(lambda x: ow.softmax(x * x))(q), (wide * wide).softmax(-1), 1e-3)


@pytest.mark.parametrize("name", ["mean", "var", "std"])
def test_statistics_of_integers_that_float32_cannot_hold(name):
    x = np.int32([2**24 + 1, -(2**24)] if name == "mean" else [1_700_000_000, 1_700_000_010])
    found = getattr(ow, name)(x)
    assert found.dtype == np.float32
    assert_close(found, getattr(np, name)(x))


@pytest.mark.parametrize(
    ("a", "v", "side"),
    [
        (np.array([0.1, 0.2]), [0.1, 0.2], "left"),
        ([0.1, 0.2], np.array([0.1, 0.2]), "right"),
        (np.array([1_700_000_000, 1_700_000_010, 1_700_000_020]), 1_700_000_015.0, "left"),
    ],
)
def test_searchsorted_does_not_round_what_it_compares(a, v, side):
    assert_equal(ow.searchsorted(a, v, side), np.searchsorted(a, v, side))


def test_numbers_are_checked_whoever_made_them():
    with pytest.raises(ow.Error, match="from 0 to 1"):
        ow.dropout(np.ones(3), np.float32(1.5))
    with pytest.raises(ow.Error, match="finite"):
        ow.arange(np.inf)
