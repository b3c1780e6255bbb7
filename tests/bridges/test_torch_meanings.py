"""Where an ATen op's checks or edges differ from our own op's, `from_torch` has PyTorch's."""

from functools import partial
from math import inf, nan

import pytest
import torch
from torch import tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import opwright as ow

aten = torch.ops.aten
BIG = 2**24 + 1


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).double().sin().reshape(shape)


def first(function):
    """Returns something else, so that nothing reads what `function` computes."""
    return lambda x, *rest: (function(x, *rest), x + 1)[1]


X, INTEGERS = ramp(2, 3), tensor([7, -7])
CHECKED = {  # The function, its first argument, a good second one, and bad ones.
    "cross_entropy": (functional.cross_entropy, X, [-100, 2], [0, -1], [3, 0]),
    "select out": (lambda x, n: torch.index_select(x, 0, n, out=0 * x), X, [1, 0], [0, -1]),
    "add out": (lambda x, n: torch.index_add(x, 0, n, x, out=0 * x), X, [1, 0], [0, -1]),
    "copy out": (lambda x, n: torch.index_copy(x, 0, n, x, out=0 * x), X, [1, 0], [0, -1]),
    "gather out": (lambda x, n: torch.gather(x, 1, n[None], out=0 * x[:1, :2]), X, [1, 0], [0, -1]),
    "scatter out": (lambda x, n: torch.scatter(x, 1, n[None], x, out=0 * x), X, [1, 0], [0, -1]),
    "gather": (lambda x, n: x.gather(1, n[None]), X, [0, 2], [0, -1]),
    "scatter": (lambda x, n: x.scatter(1, n[None], 5), X, [0, 2], [0, -1]),
    "scatter_add": (lambda x, n: x.scatter_add(1, n[None], x), X, [2, 2], [0, -1]),
    "index_select": (lambda x, n: x.index_select(1, n), X, [0, 2], [0, -1]),
    "index_add": (lambda x, n: x.index_add(0, n, x, alpha=2), X, [1, 1], [0, -1]),
    "index_copy": (lambda x, n: x.index_copy(0, n, x), X, [1, 0], [0, -1]),
    "index_fill": (lambda x, n: x.index_fill(1, n, 5), X, [0, -1], [0, -4]),
    "one_hot": (lambda x, n: functional.one_hot(n, 3) * x, X, [0, 2], [0, 7], [-1, 0]),
    "unpool": (lambda x, n: functional.max_unpool1d(x[:1], n[None], 2), X, [0, 2, 5], [0, 2, -1]),
    "multi_margin": (functional.multi_margin_loss, X, [0, 2], [0, -1]),
    "multilabel": (functional.multilabel_margin_loss, X[0], [2, -1, 1], [-2, 0, 0]),
    "floor_divide": (lambda x, n: x // n, INTEGERS, [2, -2], [1, 0]),
    "truncating": (lambda x, n: x.div(n, rounding_mode="trunc"), INTEGERS, [2, 2], [1, 0]),
    "remainder": (lambda x, n: 7 % n, INTEGERS, [2, -2], [1, 0]),
    "bce input": (
        lambda x, p: functional.binary_cross_entropy(p, x),
        *(tensor([0.0, 1]), [0.0, 0.5], [0.5, 1.5], [nan, 0.5]),
    ),
    "bce target": (functional.binary_cross_entropy, tensor([0.2, 0.7]), [0.0, 1], [0.5, -0.1]),
    "bernoulli": (lambda x, p: p.bernoulli(), X, [0.0, 1], [0.5, 1.5]),
    "normal": (lambda x, std: torch.normal(x, std), tensor([1.0]), [0.0], [-1.0]),
    "quantile": (lambda x, q: x[0].quantile(q.double()), X, [0.5], [1.5]),
    "fill value": (lambda x, v: x.half().masked_fill(x > 0, v), X, -inf, -1e9),
    "unread index": (first(lambda x, n: x[n]), X, [0, -2], [0, 2]),
    "unread id": (first(lambda x, n: functional.embedding(n, x)), X, [0, 1], [0, -1]),
    "unread quotient": (first(torch.floor_divide), INTEGERS, [1, 2], [1, 0]),
    "partly read": (lambda x, n: x[0][n][0], X, [0, 1], [0, 3]),
}


@pytest.mark.parametrize("row", CHECKED.values(), ids=CHECKED)
def test_a_value_that_pytorch_refuses_is_refused(row):
    function, x, good, *bad = row
    fused = ow.from_torch(function)
    for values in bad:
        with pytest.raises((IndexError, RuntimeError)) as expected:
            function(x, tensor(values))
        with pytest.raises(expected.type) as found:
            fused(x, tensor(values))
        assert isinstance(found.value, ow.Error)
    torch.testing.assert_close(fused(x, tensor(good)), function(x, tensor(good)))


UNREAD = ow.from_torch(first(torch.floor_divide))


def portably(x, n):
    with ow.portable():
        return UNREAD(x, n)


@pytest.mark.parametrize(
    "function",
    [
        portably,
        torch.vmap(UNREAD),
        ow.primitive(lambda x, n: ow.checkpoint(UNREAD)(x, n)),
        ow.primitive(lambda x, n: ow.scan(lambda c, m: (UNREAD(c, m), c), x[0], n)[1] + 1),
    ],
    ids=["portable", "vmap", "checkpoint", "scan"],
)
def test_a_check_survives_transforms(function):
    assert function(tensor([3, 4]), tensor([1, 2])).tolist() == [4, 5]
    with pytest.raises(RuntimeError, match="divided by zero"):
        function(tensor([3, 4]), tensor([1, 0]))


def test_a_failed_check_leaves_state_alone():
    total = ow.tensor([3, 4])

    @ow.jit
    def step(n):
        total[...] = UNREAD(total, n)

    step(ow.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="divided by zero"):
        step(ow.tensor([1, 0]))
    assert total.tolist() == [4, 5]


def test_a_check_costs_no_kernel_and_no_memory():
    x = torch.ones(1000, dtype=torch.int64)
    found, plain = (
        ow.explain(f, x, x + 1).kernels for f in (ow.from_torch(torch.remainder), ow.remainder)
    )
    assert [kernel.bytes for kernel in found] == [kernel.bytes for kernel in plain]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x // 0, INTEGERS),
        (lambda x: x % 0, INTEGERS),
        (lambda x: x.masked_fill(x > 0, -1e9), X.half()),
        (lambda x: x.masked_fill(x > 0, -1e9), torch.ones(600, 600).half()),
        (lambda x: torch.full_like(x, 1e9), X.half()),
        (lambda x: functional.pad(x, (1, 1), value=1e40), X.float()),
        (lambda x: x.clamp(min=1e40), X.float()),
        (lambda x: x.clone().bernoulli_(1.5), X),
        (lambda x: x.index_add(0, tensor([0, 1]), x[:, 0]), ramp(2, 2)),
        (lambda x: x @ x.float(), torch.ones(600, 600).double()),
        (lambda x: x.softmax(0), INTEGERS),
    ],
)
def test_a_call_that_pytorch_refuses_is_refused(function, x):
    for f in (function, ow.from_torch(function)):
        with pytest.raises(RuntimeError):
            f(x)


def test_a_shape_that_fake_tensors_get_wrong_runs_unfused():
    def loss(x):
        return functional.multi_margin_loss(x, tensor(0), reduction="none")

    with pytest.warns(RuntimeWarning, match="wrong shape"):
        torch.testing.assert_close(ow.from_torch(loss)(X[0]), loss(X[0]))


def assigned_twice(x):
    y = x * 2
    y[tensor([1, 1, 0])] = x**2
    return y


def with_default_float64(x):
    return x / 3, x * 0.5, x.sqrt(), x == float(2**24)


def interpolated(mode, scale):
    return lambda x: functional.interpolate(x, scale_factor=scale, mode=mode)


KINKS, MASK = [-1.0, 0, 0.5, 1, 2], tensor([True, False])
SAME = {  # The function, its argument, and how many derivatives to compare.
    "masked_fill": (lambda x: x.masked_fill(MASK, -1e9), tensor([1, BIG]), 0),
    "threshold": (lambda x: functional.threshold(x, 2, -1e9), tensor([1, BIG]), 0),
    "integers meet halves": (lambda x: x == x.half(), tensor([2049, BIG]), 0),
    "integer scales": (lambda x: x.baddbmm(x, x, beta=1.5, alpha=0.5), tensor([[[BIG]]]), 0),
    "integer linspace": (lambda x: x + torch.linspace(-4.3, 0, 7, dtype=x.dtype), tensor(0), 0),
    "empty index": (lambda x: x.gather(0, torch.zeros(2, 0).long()), [1.0], 0),
    "nearest": (interpolated("nearest", 1.2), ramp(1, 1, 4, 4), 1),
    "nearest, doubled": (interpolated("nearest", 2.05), ramp(1, 1, 5), 1),
    "bilinear": (interpolated("bilinear", (1.2, 1.6)), ramp(1, 1, 4, 4), 1),
    "bicubic": (interpolated("bicubic", 1.2), ramp(1, 1, 4, 4), 1),
    "linear at infinity": (interpolated("linear", 2), [[[1.0, inf, 2, 3]]], 0),
    "huber": (lambda x: functional.huber_loss(x, x.detach() * 0), KINKS, 2),
    "smooth l1": (lambda x: functional.smooth_l1_loss(x, x.detach() * 0), KINKS, 2),
    "elu": (lambda x: functional.selu(x) + functional.celu(x, 2), KINKS, 2),
    "logit": (torch.logit, [0.0, 0.3, 1], 1),
    "entropy": (torch.special.entr, [0.0, 0.3], 1),
    "clamp": (lambda x: x.clamp(0, 1) + x.clamp(min=0), [nan, 0, 1, 2], 1),
    "clamp between equals": (lambda x: x[0].clamp(x[1], x[2]), [0.0, 1, 1], 1),
    "hard activations": (lambda x: (functional.hardswish(x), functional.hardsigmoid(x)), [-inf], 0),
    "std of equals": (lambda x: x.std(), [1.0, 1], 2),
    "polar": (lambda x: torch.polar(x, x.detach() + 1).real, KINKS, 1),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(0)), [1.0, inf], 0),
    "repeated index": (assigned_twice, [1.0, 2, 3], 2),
    "repeated scatter": (lambda x: x.scatter(0, tensor([1, 1]), x * 3), [1.0, 2], 1),
    "adaptive ties": (lambda x: functional.adaptive_max_pool1d(x, 1, True), [[1.0, 2, 2]], 1),
    "pooling indices": (
        lambda x: functional.max_pool2d(x, 2, 1, 1, return_indices=True),
        *([[[-inf, 2], [2, nan]]], 0),
    ),
    "multi margin": (lambda x: functional.multi_margin_loss(x, tensor(3)), [*KINKS, nan], 1),
    "multilabel margin": (
        lambda x: functional.multilabel_margin_loss(x, tensor([3, 2, -1, 0, -1])),
        *(KINKS, 1),
    ),
    "normal": (lambda x: torch.normal(x, 0.0) + x, [1.0], 1),
}


def derivatives(function, x, count):
    x = x.clone().requires_grad_(count > 0)
    found = outputs = tree_leaves(function(x))
    for _ in range(count):
        total = sum((y * (2 + ramp(*y.shape))).sum() for y in outputs)
        outputs = torch.autograd.grad(total + (x * 0).sum(), x, create_graph=True)
        found = [*found, *outputs]
    return found


@pytest.mark.parametrize(("function", "x", "count"), SAME.values(), ids=SAME)
def test_values_and_derivatives_are_pytorchs(function, x, count):
    x = tensor(x, dtype=torch.float64) if isinstance(x, list) else x
    found, expected = (derivatives(f, x, count) for f in (ow.from_torch(function), function))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_the_meaning_holds_under_torch_compile():
    x, fused = ramp(1, 1, 4, 4), ow.from_torch(interpolated("nearest", 1.2))
    assert torch.equal(torch.compile(fused, backend="aot_eager", fullgraph=True)(x), x)


def test_integers_turn_into_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        found = [
            f(tensor([BIG])) for f in (ow.from_torch(with_default_float64), with_default_float64)
        ]
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(*found, rtol=1e-14, atol=0)


def layer_norm_backward(x):
    _, mean, scale = aten.native_layer_norm(x, [4], None, None, 0.1)
    return aten.native_layer_norm_backward(x.cos(), x, [4], mean, scale, None, None, ONLY_INPUT)[0]


def group_norm_backward(x):
    _, mean, scale = aten.native_group_norm(x, None, None, 2, 2, 12, 1, 0.1)
    return aten.native_group_norm_backward(x.cos(), x, mean, scale, None, 2, 2, 12, 1, ONLY_INPUT)[
        0
    ]


def batch_norm_backward(x):
    weight = x[0, :, 0, 0]
    _, *saved = aten.native_batch_norm(x, weight, None, None, None, True, 0.1, 0.1)
    return aten.native_batch_norm_backward(
        x.cos(), x, weight, None, None, *saved, True, 0.1, [True] * 3
    )


def max_pool_backward(x):
    y, places = aten.max_pool2d_with_indices(x, [2, 2])
    return aten.max_pool2d_with_indices_backward(y, x, [2, 2], [], [0, 0], [1, 1], False, places)


ONLY_INPUT = [True, False, False]
BACKWARD = {
    "layer norm": layer_norm_backward,
    "group norm": group_norm_backward,
    "batch norm": batch_norm_backward,
    "max pool": max_pool_backward,
    "adaptive pool": lambda x: aten._adaptive_avg_pool2d_backward(x[..., :2, :3], x),
    "convolution": lambda x: aten.convolution_backward(
        x.cos(), x, x[..., :1, :1], [2], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3
    ),
    "shrink": lambda x: aten.softshrink_backward(x.cos(), x, 0.5),
    "log sigmoid": lambda x: aten.log_sigmoid_backward(x.cos(), x, aten.log_sigmoid_forward(x)[1]),
    "pad": lambda x: aten.replication_pad2d_backward(x, x[..., 1:], [1, 0, 0, 0]),
    "upsample": lambda x: aten.upsample_bilinear2d_backward(x, [3, 4], [2, 2, 2, 3], False),
}


@pytest.mark.parametrize("function", BACKWARD.values(), ids=BACKWARD)
def test_backward_ops_translate(function):
    x = ramp(2, 2, 3, 4)
    count = int(function is not group_norm_backward)  # PyTorch cannot differentiate that one.
    found, expected = (derivatives(f, x, count) for f in (ow.from_torch(function), function))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("size", [3, 1 << 18])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, out: torch.aminmax(x, dim=0, out=(x[0].clone(), out))[1],
        lambda x, out: torch.amax(x, 0, out=out),
        lambda x, out: torch.mv(x.T, x[:, 0], out=out),
        lambda x, out: torch.add(x[0], x[1], out=out),
    ],
)
def test_an_out_of_another_dtype_is_taken_or_refused_as_in_pytorch(function, size):
    x = ramp(2, size)
    for dtype in (torch.float64, torch.float32, torch.int64):
        out = torch.zeros(size, dtype=dtype)
        try:
            expected = function(x, out.clone())
        except RuntimeError:
            with pytest.raises(RuntimeError):
                ow.from_torch(function)(x, out)
        else:
            torch.testing.assert_close(ow.from_torch(function)(x, out), expected)


@pytest.mark.parametrize("name", ["sum", "nansum", "mean", "nanmean", "var", "std", "logsumexp"])
@pytest.mark.parametrize("compiled", [ow.from_torch, partial(torch.compile, backend="opwright")])
def test_a_reduction_computes_in_the_dtype_of_its_out(compiled, name):
    def reduced(x, out):
        return getattr(torch, name)(x, 0, out=out)

    x = tensor([[6e4, 1], [6e4, 1.01], [-6e4, 1], [6e4, 2], [6e4, 0.3]]).half()
    expected = reduced(x, torch.zeros(2))
    assert expected.isfinite().all()
    torch.testing.assert_close(compiled(reduced)(x, torch.zeros(2)), expected)


@pytest.mark.parametrize("compiled", [ow.from_torch, partial(torch.compile, backend="opwright")])
def test_an_elementwise_op_rounds_before_it_fills_a_wider_out(compiled):
    def quotient(x, y, out):
        return torch.div(x, y, rounding_mode="trunc", out=out)

    x, y = torch.arange(100.0, 200).bfloat16(), torch.linspace(0.9, 2, 100).bfloat16()
    assert torch.equal(compiled(quotient)(x, y, torch.zeros(100)), quotient(x, y, torch.zeros(100)))


def test_code_on_which_dynamo_fails_runs_once_in_pytorch():
    calls = []

    @ow.from_torch
    def covariance(x, counts):
        calls.append(x.sum().item())
        return torch.cov(x, fweights=counts)

    for n in (2, 3, 4):  # Dynamo makes the second length symbolic, which `cov` does not take.
        x, counts = ramp(2, n), torch.arange(1, n + 1)
        torch.testing.assert_close(covariance(x, counts), torch.cov(x, fweights=counts))
    assert len(calls) == 3


@pytest.mark.parametrize("compiled", [ow.from_torch, partial(torch.compile, backend="opwright")])
def test_a_rank_is_written_to_its_out(compiled):
    out = torch.zeros(2, dtype=torch.int64)
    matrices = torch.stack([torch.eye(3), torch.ones(3, 3)])
    compiled(lambda x, out: torch.linalg.matrix_rank(x, out=out))(matrices, out)
    assert out.tolist() == [3, 1]
    with pytest.raises(RuntimeError):
        compiled(lambda x, out: torch.linalg.matrix_rank(x, out=out))(matrices, out.bool())
