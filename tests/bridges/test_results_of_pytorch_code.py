"""What a caller can see of compiled PyTorch code, beyond the values that it returns."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opwright as ow

DOORS = {"from_torch": ow.from_torch, "backend": lambda f: torch.compile(f, backend="opwright")}
both = pytest.mark.parametrize("door", DOORS)


def same(case, door):
    got = []
    for wrap in (lambda f: f, DOORS[door]):
        torch.manual_seed(0)
        torch.compiler.reset()
        got.append(case(wrap))
    torch.testing.assert_close(got[1], got[0], atol=1e-4, rtol=1e-4)


def leaf():
    return torch.tensor([1.0, 2.0], requires_grad=True)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


@both
@pytest.mark.filterwarnings("ignore:.*should not be instantiated", "ignore:The .grad attribute")
def test_a_second_derivative_through_a_custom_function_is_refused_or_right(door):
    def curvature(square):
        torch.compiler.reset()
        x = leaf()
        y = DOORS[door](lambda x: square(x) * x)(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0].tolist()

    with pytest.raises(ow.Error, match="create_graph"):
        curvature(Square.apply)
    assert curvature(torch.compiler.disable(lambda x: Square.apply(x))) == [6, 12]


def two(x):
    y = x * 2
    return y, y.sin()


@both
def test_gradient_with_respect_to_a_returned_intermediate(door):
    def case(wrap):
        y, z = wrap(two)(leaf())
        return torch.autograd.grad((y + z).sum(), y)

    same(case, door)


@both
def test_hook_on_a_returned_intermediate(door):
    def case(wrap):
        x = leaf()
        y, z = wrap(two)(x)
        y.register_hook(lambda g: g * 0)
        (y + z).sum().backward()
        return x.grad

    same(case, door)


def test_gradcam_by_forward_hook():
    def case(wrap):
        m, kept = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []
        m[0].register_forward_hook(lambda m, i, o: kept.append(o))
        return torch.autograd.grad(wrap(m)(leaf()).sum(), kept[0])

    same(case, "backend")


@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_transpose_in_place_of_a_square_argument():
    def f(x):
        x.t_()
        return x + 1

    def case(wrap):
        x = torch.tensor([[0.0, 1.0], [2.0, 3.0]])
        wrap(f)(x)
        return x

    same(case, "from_torch")


def test_detached_state_shares_memory_with_the_result():
    class M(nn.Module):
        def forward(self, x):
            y = x * 2
            self.h = y.detach()
            return y

    def case(wrap):
        m = wrap(M())
        m(torch.ones(2)).zero_()
        return m.h

    same(case, "from_torch")


@both
def test_returned_unfold_overlaps(door):
    def case(wrap):
        y = wrap(lambda x: (x * 2).unfold(0, 2, 1))(torch.ones(3))
        y[0, 1] = 0
        return y

    same(case, door)


@both
def test_batchnorm_in_checkpoint(door):
    def case(wrap):
        bn, x = nn.BatchNorm1d(2), torch.randn(3, 2, requires_grad=True)
        wrap(lambda x: checkpoint(lambda y: bn(y).sin(), x * 2, use_reentrant=False))(
            x
        ).sum().backward()
        return x.grad, bn.weight.grad, bn.running_mean != 0

    same(case, door)


@both
@pytest.mark.parametrize(
    "code",
    [
        lambda x: x.roll((1, -3), (1, 2)),
        lambda x: x.roll(5),
        lambda x: nn.functional.adaptive_avg_pool2d(x, (4, 3)),
        lambda x: nn.functional.channel_shuffle(x, 2),
        lambda x: nn.functional.max_unpool2d(*nn.functional.max_pool2d_with_indices(x, 2), 2),
    ],
)
def test_channels_last_survives_where_it_does_in_eager(door, code):
    def case(wrap):
        y = wrap(code)(torch.randn(2, 4, 6, 8).contiguous(memory_format=torch.channels_last))
        return y, y.stride()

    same(case, door)


def test_an_observer_that_resizes_its_state_keeps_it():
    def case(wrap):
        observer = wrap(torch.ao.quantization.get_default_qat_qconfig("x86").weight())
        return [observer(torch.randn(3, 2) * n) for n in range(1, 4)], observer.state_dict()

    with warnings.catch_warnings(action="ignore"):
        same(case, "from_torch")


def _gradients(code, x, order):
    found = [code(x := x.clone().requires_grad_())]
    for _ in range(order):
        found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
    return found


@pytest.mark.parametrize(
    ("code", "x", "order"),
    [
        (lambda x: torch.cdist(x, x), torch.eye(26), 1),
        (
            lambda x: (x * x).to(torch.float8_e4m3fn).float() ** 2 * 0.65,
            torch.tensor([1.3, 0.7]),
            2,
        ),
        (
            lambda x: torch.zeros(1).scatter_reduce(
                0, torch.tensor([0]), x, "amax", include_self=False
            ),
            torch.tensor([-torch.inf]),
            1,
        ),
        (lambda x: torch.copysign(torch.ones(2), x), torch.tensor([-1.0, 2]), 1),
        (
            lambda x: torch.cdist(x, x[:, :1].T * 0, 0).nan_to_num(7),
            torch.tensor([[1, torch.nan], [1, 2]]),
            0,
        ),
        (lambda x: torch.cdist(x, torch.zeros(1, 2), torch.inf), torch.tensor([[torch.nan, 1]]), 0),
    ],
)
def test_kinks_and_ends_of_translated_ops(code, x, order):
    same(lambda wrap: _gradients(wrap(code), x, order), "from_torch")


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_packed_bits_survive_being_moved_as_16_bit_floats(half):
    def code(x):
        y = x.view(half).clone()
        return torch.cat([y, torch.where(x > 0, y, y.flip(0))]).view(torch.int32) + 0

    x = torch.tensor([32767, -1, 32257, 5], dtype=torch.int16)
    assert torch.equal(ow.from_torch(code, fullgraph=True)(x), code(x))


def test_results_are_freed_without_the_cycle_collector():
    function = ow.from_torch(lambda x: {"rows": [x.sin(), x.cos().T]})
    x = torch.randn(4, 3, requires_grad=True)
    function(x)
    gc.disable()
    try:
        result = weakref.ref(function(x)["rows"][0])
        assert result() is None
    finally:
        gc.enable()
