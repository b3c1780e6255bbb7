"""Any PyTorch code through `torch.compile(backend="opwright")` and `from_torch`, against eager."""

import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import normal, run_python
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opwright as ow
from opwright.errors import TraceError

# Dynamo sets these off itself, and hides them unless warnings are errors.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*should not be instantiated:DeprecationWarning",
    "ignore:The .grad attribute of a Tensor that is not a leaf",
)


def backend(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="opwright", **options)


both_doors = pytest.mark.parametrize(
    "door", [backend, ow.from_torch], ids=["backend", "from_torch"]
)


def two_derivatives(function, *shapes, parameters=()):
    leaves = [
        torch.tensor(normal(*x, seed=n)).double().requires_grad_() for n, x in enumerate(shapes)
    ]
    found, leaves = [y := function(*leaves)], [*leaves, *parameters]
    for _ in range(2):
        slopes = torch.autograd.grad(
            y.sin().sum(), leaves, create_graph=True, materialize_grads=True
        )
        y = sum(x.square().sum() for x in slopes)
        found += slopes
    return found


def kernels_of(function, *args):
    with ow.profile() as profile:
        function(*args)
    return sum(kernel.calls for kernel in profile.kernels)


def test_the_backend_is_found_by_name():
    code = """
        import sys, torch
        compiled = torch.compile(lambda x: x.sin() * 2, backend="opwright")
        print(compiled(torch.zeros(1)).item(), "opwright.bridges.torch.backend" in sys.modules)
    """
    assert run_python(code) == "0.0 True"


def factorised(x, w):
    shifted = torch.tanh(x @ w)
    factor = torch.linalg.cholesky(shifted @ shifted.T + torch.eye(len(x)))
    return torch.linalg.solve(factor.exp(), shifted * 2) + shifted


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return -g


def written_by_pytorch(x, w):
    y = (x * x + 1).clone()
    y[1:].polygamma_(3)
    return y @ w


@torch.no_grad()
def inverse(x):
    return torch.linalg.inv(x)


FUNCTIONS = {
    "linear algebra": factorised,
    "a write by PyTorch": written_by_pytorch,
    "a value": lambda x, w: x.sin() * (w.exp() if x.sum().item() > 0 else -w),
    "a mask": lambda x, w: (x * w)[x > 0].exp(),
    "a checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).tanh(), x.sin(), use_reentrant=False),
    "no_grad": lambda x, w: x * inverse(w) + w,
    "a distribution": lambda x, w: torch.distributions.Normal(x, w.exp()).log_prob(x * w),
}


@both_doors
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_nothing_is_refused_and_the_rest_is_fused(door, function):
    compiled = door(function)
    found, expected = (two_derivatives(f, (6, 6), (6, 6)) for f in (compiled, function))
    torch.testing.assert_close(found, expected)
    assert kernels_of(compiled, *torch.randn(2, 6, 6).double().requires_grad_())


@both_doors
def test_a_custom_gradient_is_kept(door):
    x = torch.ones(3, requires_grad=True)
    door(lambda x: Reversed.apply(x * 3).sin())(x).sum().backward()
    torch.testing.assert_close(x.grad, -3 * torch.full((3,), 6.0).cos())


@torch.library.custom_op("tests::steep", mutates_args=())
def steep(x: torch.Tensor) -> torch.Tensor:
    return x + 1


steep.register_fake(torch.empty_like)
steep.register_autograd(lambda context, grad: grad * 5)


@both_doors
def test_a_custom_op_keeps_its_gradient_between_fused_parts(door):
    x = torch.ones(2, requires_grad=True)
    y = door(lambda x: steep(x * 2) * 3)(x)
    assert y.tolist() == [9, 9] and torch.autograd.grad(y.sum(), x)[0].tolist() == [30, 30]


def written_diagonal(x):
    y = x * 2
    y.diagonal(1).mul_(x[0, 1:])
    return y


@pytest.mark.parametrize(
    "function",
    [
        written_diagonal,
        lambda x: x.unfold(1, 2, 1) * 2,
        lambda x: (x.T * 2).as_strided((3, 2), (1, 5), 2) + 1,
        lambda x: functional.adaptive_avg_pool1d(x[None].transpose(1, 2), 1),
        lambda x: torch.cat(x.round().cummax(1)),
        lambda x: x.scatter_reduce(1, (x > 0).long(), x, "mean", include_self=False),
        lambda x: torch.linalg.solve_triangular(x.exp(), x, upper=True, left=False),
        lambda x: x * ((x * 9).long() << 2 >> 1),
        lambda x: torch.fill(x, 2),
        lambda x: x.masked_scatter(x > 0, x.T).put(torch.tensor([3, -1]), x[0, :2]),
        lambda x: x.hypot(x.T) * torch.searchsorted(x.detach(), x.detach() / 2),
        lambda x: functional.bilinear(x, x, x.expand(2, 4, 4)),
    ],
)
def test_rarer_ops_run_wholly_on_our_kernels(function):
    x = torch.randn(4, 4, generator=torch.manual_seed(0), requires_grad=True)
    found, expected = (
        (f(x), torch.autograd.grad(f(x).sin().sum(), x))
        for f in (ow.from_torch(function, fullgraph=True), function)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_explain_lists_what_is_left_and_fullgraph_refuses_it():
    x = torch.randn(6, 6)
    report = ow.explain(ow.from_torch(factorised), x, x, backward=True)
    assert "linalg_cholesky_ex" in report.left_to_pytorch[0].name and report.kernels
    assert "is left to PyTorch, because it has no translation" in str(report)
    assert "factor = " in report.left_to_pytorch[0].line
    for strict in (
        ow.from_torch(factorised, fullgraph=True),
        backend(factorised, options={"fullgraph": True}),
    ):
        with pytest.raises(TraceError, match=r"cannot translate aten\.linalg_cholesky_ex"):
            strict(x, x)
    with pytest.raises(TraceError, match="cannot translate"):
        ow.from_torch(factorised)(x.numpy(), x.numpy())


def test_a_value_crosses_a_cut_once():
    def function(x):
        y = x.exp().T
        return torch.linalg.inv(y) + y + torch.ones(6, 6).tril()

    op, x = ow.from_torch(function), torch.randn(6, 6).double()
    torch.testing.assert_close(op(x), function(x))
    first, *_, last = op.bound(op.sorted((x,), {}))[0].stages.stages
    assert (len(first.writes), len(last.reads)) == (1, 2)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(4, 4, 3, padding=1), nn.ConvTranspose2d(4, 2, 2, 2)
        self.norm, self.loop = nn.BatchNorm2d(4), nn.LSTM(6, 3, batch_first=True)

    def forward(self, x):
        y = self.up(functional.silu(self.norm(self.down(x))) + x)
        return self.loop(y.flatten(1, 2))[0]


@both_doors
def test_a_model_of_many_kinds_of_layer(door):
    torch.manual_seed(0)
    model, found = Mixed().double(), []
    for compiled in (door, lambda x: x):
        twin = copy.deepcopy(model)
        found.append(two_derivatives(compiled(twin), (2, 4, 3, 3), parameters=twin.parameters()))
        found[-1].append(twin.state_dict())
    torch.testing.assert_close(*found)


LAYOUTS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
}


@both_doors
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_results_have_pytorchs_strides_and_aliases(door, layout):
    def function(x):
        y = x.sin()
        return y, y[1], x.cos().mT, x.transpose(0, 1)

    x = layout(torch.randn(2, 3, 4, 5))
    found, expected = door(function)(x), function(x)
    torch.testing.assert_close(found, expected, check_stride=True)
    assert found[1].data_ptr() == found[0][1].data_ptr() and found[3].data_ptr() == x.data_ptr()


@both_doors
def test_writes_to_arguments(door):
    def function(x, total):
        total[1:] += x[1:]
        return functional.relu(x.mul_(2), inplace=True) + total

    found = []
    for f in (door(function), function):
        leaf, total = torch.tensor([1.0, -2, 3], requires_grad=True), torch.ones(3)
        y = f(x := leaf * 1, total)
        found.append((y, x, total, *torch.autograd.grad((y + x * total).sum(), leaf)))
    torch.testing.assert_close(*found)


def test_arguments_that_overlap_a_write_run_unfused():
    op, x = ow.from_torch(lambda a, b: a.add_(1) * b), torch.ones(3)
    assert op(x.clone(), x).tolist() == [2, 2, 2]
    assert op(*[x.clone()] * 2).tolist() == [4, 4, 4]
    with pytest.warns(RuntimeWarning, match="also reaches"):
        assert op(x, x[:]).tolist() == [4, 4, 4]


@both_doors
def test_pytorchs_own_errors_come_through(door):
    # Dynamo would raise this itself, and leave its frame hook on for all later tests.
    with pytest.raises(RuntimeError, match="must match the size"):
        ow.from_torch(lambda a, b: a + b)(torch.ones(2), torch.ones(3))
    with pytest.raises(torch.linalg.LinAlgError):
        door(lambda x: torch.linalg.inv(x * 2) + 1)(torch.zeros(2, 2))


@both_doors
def test_sparse_gradients_and_generators(door):
    table = nn.Embedding(10, 2, sparse=True)
    door(lambda ids: table(ids).sin())(torch.tensor([1, 2])).sum().backward()
    assert table.weight.grad.is_sparse
    own = torch.Generator()
    noisy = door(lambda x: x * 2 + torch.randn(3, generator=own))
    own.manual_seed(0)
    torch.testing.assert_close(noisy(torch.zeros(3)), torch.randn(3, generator=own.manual_seed(0)))


def test_a_result_whose_length_stops_following():
    tail = ow.primitive(lambda x: x[:, -16:] * 2)
    compiled = torch.compile(lambda x: tail(x) + 1, backend="aot_eager", fullgraph=True)
    for length in (40, 30, 16, 9, 15, 17):
        x = torch.randn(2, length)
        torch.testing.assert_close(compiled(x), x[:, -16:] * 2 + 1)


def test_sizes_that_each_need_a_trace_are_not_traced_for_ever():
    compiled = torch.compile(lambda x: x + x.prod(0) + 2, backend="opwright", dynamic=True)
    with pytest.warns(RuntimeWarning, match="new sizes on every call"):
        for length in range(2, 14):
            assert compiled(torch.zeros(length)).tolist() == [2] * length


def test_changing_sizes_and_numbers():
    def function(x, scale):
        return ow.rms_norm(x[:, -16:]).reshape(len(x), -1) * scale

    compiled = backend(function)
    for n, length in enumerate([40, 30, 9, 9, 9, 9]):
        x = torch.randn(2, length)
        torch.testing.assert_close(compiled(x, 0.5 + n), function(x, 0.5 + n))


@both_doors
def test_autocast(door):
    def function(x):
        return torch.linalg.matrix_exp((x @ x).float()) @ x

    x = torch.eye(4) / 2
    with torch.autocast("cpu"):
        torch.testing.assert_close(door(function)(x), function(x))


def saved_bytes(function):
    sizes = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (sizes.update({x.data_ptr(): x.nbytes}), x)[1], lambda x: x
    ):
        function()
    return sum(sizes.values())


def test_a_checkpoint_around_a_fused_module():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))
    fused = ow.from_torch(model)
    for rows in (3, 5):
        x = torch.randn(rows, 4, requires_grad=True)
        found = torch.autograd.grad(checkpoint(fused, x, use_reentrant=False).sum(), x)
        torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), x))


def tiny_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=30,
        n_positions=32,
        n_embd=20,
        n_layer=2,
        n_head=1,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config).eval()


def fused_model(door, model):
    if door is ow.from_torch:
        return door(model)
    model.forward = door(model.forward)
    return model


@both_doors
def test_a_transformers_model_generates(door):
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3]])
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "output_logits": True}
    options |= {"return_dict_in_generate": True, "attention_mask": torch.ones_like(ids)}
    expected, signature = model.generate(ids, **options), inspect.signature(model.forward)
    fused = fused_model(door, model)
    torch.testing.assert_close(fused.generate(ids, **options).logits, expected.logits)
    assert inspect.signature(fused.forward) == signature
    assert len(fused(ids, output_hidden_states=True).hidden_states) == 3


@both_doors
def test_a_transformers_model_checkpoints(door):
    ids, found, saved = torch.arange(30).repeat(4, 1), [], []
    for compiled, recomputes in ((door, True), (None, False)):
        model = tiny_gpt2().train()
        for part in model.modules():
            part.p = 0.0
        if recomputes:
            model.activation_checkpointing_enable()
        run = fused_model(door, model) if compiled else model
        run(ids, labels=ids, use_cache=False).loss.backward()
        saved.append(saved_bytes(lambda run=run: run(ids, labels=ids, use_cache=False)))
        found.append([x.grad for x in model.parameters()])
    torch.testing.assert_close(*found)
    assert saved[0] < saved[1] / 4


def test_pytorch_code_as_the_body_of_a_loop():
    cell, xs = nn.GRUCell(3, 4).double(), torch.randn(5, 2, 3).double()
    h = start = torch.zeros(2, 4).double()
    last, _ = ow.scan(lambda h, x: (cell(x, h), None), start, xs)
    for x in xs:
        h = cell(x, h)
    found, expected = ([y, *torch.autograd.grad(y.sum(), [*cell.parameters()])] for y in (last, h))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        ow.chunked(lambda x: torch.sin(x).sum(dim=-1), size=2)(xs), xs.sin().sum(-1)
    )


def test_ops_have_their_own_names():
    @ow.from_torch
    def rooted(x):
        return x.sqrt() * 0 @ x

    x = torch.eye(4, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad):
        with torch.profiler.profile() as profile, mode():
            rooted(x)
        assert any("rooted" in event.name for event in profile.events())
    failure = pytest.raises(RuntimeError, match="rootedBackward")
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly(), failure:
        rooted(-x).sum().backward()
    with FlopCounterMode(display=False) as counter:
        rooted(x)
    assert counter.get_total_flops() == 2 * 4**3
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(ow.from_torch(functional.silu)))(x), functional.silu(x)
    )


def test_a_sample_of_pytorchs_own_tests():
    tool = Path(__file__).parents[2] / "tools" / "check_torch_ops.py"
    command = [sys.executable, tool, "--every", "23", "--samples", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "op backend fused" in done.stdout


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-7), (torch.float64, 2e-13)])
@pytest.mark.parametrize("name", ["i0", "i0e", "i1", "i1e", "erfcx"])
def test_special_functions_of_pytorch(name, dtype, tolerance):
    function, x = getattr(torch.special, name), torch.linspace(-9, 40, 491, dtype=dtype)
    found = ow.from_torch(function, fullgraph=True)(x)
    torch.testing.assert_close(found, function(x.double()).to(dtype), rtol=tolerance, atol=0)


@pytest.mark.parametrize("inner", ["plain", "checkpoint", "primitive"])
@pytest.mark.parametrize("backend", ["opwright", "eager"])
def test_a_whole_training_step_may_be_compiled(backend, inner):
    def layer(x, weight):
        return (x @ weight).tanh()

    ours = {
        "plain": layer,
        "checkpoint": lambda *x: checkpoint(layer, *x, use_reentrant=False),
        "primitive": ow.primitive(lambda x, weight: ow.tanh(x @ weight)),
    }[inner]

    def step(layer, x, weight):
        weight.grad = None
        layer(x, weight).square().sum().backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad

    torch.compiler.reset()
    weights = [torch.tensor(normal(13, 11), requires_grad=True) for _ in range(2)]
    for run, function, weight in zip(
        (torch.compile(step, backend=backend), step), (ours, layer), weights, strict=True
    ):
        for n in range(3):
            run(function, torch.tensor(normal(7, 13, seed=n)), weight)
    torch.testing.assert_close(*weights)


class Masked(torch.nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones(3, 3).tril() / 2
        return super().forward(x)


def test_an_update_of_a_weights_data_is_fused_and_happens_in_every_call():
    torch.compiler.reset()
    eager, x = Masked(3, 3), torch.randn(2, 3, requires_grad=True)
    twin = copy.deepcopy(eager)
    compiled, found = torch.compile(twin, backend="opwright", options={"fullgraph": True}), []
    for model in (compiled, eager):
        for _ in range(3):
            (y := model(model(x))).square().sum().backward()
        found.append([y, model.weight, model.weight.grad])
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore:graph runs unfused")
def test_a_weight_that_is_swapped_for_a_call_comes_back():
    def averaged(x, weight, average):
        own, weight.data = weight.data, average
        y = x * weight
        weight.data = own
        return y

    found = []
    for backend in ("opwright", "eager"):
        torch.compiler.reset()
        weight = torch.nn.Parameter(torch.ones(2))
        y = torch.compile(averaged, backend=backend)(torch.ones(2), weight, torch.full((2,), 3.0))
        found.append([y.tolist(), weight.tolist()])
    assert found == [[[3, 3], [1, 1]]] * 2
