"""PyTorch code as researchers write it, against itself."""

import copy
import math

import pytest
import torch
import transformers
from helpers import assert_close, derivatives, normal
from torch.nn import functional

import opwright as ow
from opwright.errors import TraceError


def rms_norm(x, weight):
    hidden = x.to(torch.float64)
    return weight * (hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def straight_through(x):
    scale = x.abs().amax(-1, keepdim=True).detach() / 7
    return x + ((x / scale).round().clamp(-8, 7) * scale - x).detach()


def rotary(x):
    angles = torch.outer(
        torch.arange(x.shape[-2], dtype=x.dtype), 100 ** -torch.linspace(0, 1, 4, dtype=x.dtype)
    )
    first, second = x.chunk(2, -1)
    angles = angles.repeat(1, 2)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def complex_rotary(x):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    angles = torch.arange(4, dtype=x.dtype)
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


def in_place(x, w):
    y = x * 2
    y[:, 0] += w
    view = y.transpose(0, 1)
    view[1:3].mul_(0.5).sub_(w)
    y.view(-1)[::7] = 1
    copied = view.reshape(-1)
    copied.zero_()
    y.masked_fill_(x > 1, 0).unsqueeze_(0)
    return y, view


def with_no_grad(x):
    with torch.no_grad():
        scale = x.std() + x.data.mean()
    return x.sin() * scale + x.data


def attention_by_hand(q, k):
    scores = torch.einsum("btd,bsd->bts", q, k) / math.sqrt(q.size(-1))
    hidden = torch.triu(torch.ones(q.size(1), k.size(1), dtype=torch.bool), 1)
    return functional.softmax(scores.masked_fill(hidden, float("-inf")), dim=-1) @ k


def router(x):
    values, chosen = x.softmax(-1).topk(2)
    return torch.zeros_like(x).scatter(-1, chosen, values / values.sum(-1, keepdim=True))


def jensen_shannon(a, b):
    p, q = a.log_softmax(-1), b.log_softmax(-1)
    middle = torch.logaddexp(p, q) - math.log(2)
    return sum(functional.kl_div(middle, x, reduction="batchmean", log_target=True) for x in (p, q))


def spectral(x, w):
    return (
        torch.fft.irfft(torch.fft.rfft(x, 16) * torch.fft.rfft(w, 16), 16)[..., :8]
        + torch.fft.fft2(x).real
    )


def convolutions(x, w):
    y = functional.conv2d(
        functional.pad(x[None], (1, 1, 2, 0), "reflect"),
        w.expand(2, 3, 2, 8)[..., :3],
        stride=(1, 2),
    )
    return functional.max_pool2d(y, 2), functional.avg_pool2d(functional.group_norm(y, 1), 2)


LABELS = torch.tensor([[0, 7, -100, 2, 3]] * 3)
X, PAIR, SCALED = [(3, 5, 8)], [(3, 5, 8)] * 2, [(3, 5, 8), (8,)]
FUNCTIONS = {
    "rms norm": (rms_norm, SCALED),
    "snake": (lambda x, a: x + (1.0 / (a * a + 1)) * torch.sin(a * x) ** 2, SCALED),
    "swiglu": (lambda x: functional.silu(x.chunk(2, -1)[0]) * x.split(4, -1)[1], X),
    "uneven split": (lambda x: [part.sum(1) for part in (*x.split(2, 1), *x.split([1, 4], 1))], X),
    "variances": (lambda x: (x.var(-1), x.var((0, 1), unbiased=False), *torch.std_mean(x, 1)), X),
    "layer norm": (
        lambda x, w: functional.layer_norm(x, (8,), w) + functional.rms_norm(x, (5, 8), eps=1e-6),
        SCALED,
    ),
    "dynamic tanh": (lambda x, w: torch.addcmul(w, w, torch.tanh(0.5 * x), value=2), SCALED),
    "activations": (
        lambda x: [
            f(x)
            for f in (
                functional.mish,
                functional.elu,
                functional.hardswish,
                functional.glu,
                functional.logsigmoid,
                torch.nn.GELU("tanh"),
            )
        ],
        X,
    ),
    "straight through": (straight_through, X),
    "casts": (
        lambda x: (
            x.bfloat16().to(x.dtype).detach() * x,
            (x * 3).long() / 2 * x,
            (x * 9).int() // 4,
        ),
        X,
    ),
    "rotary": (rotary, X),
    "complex rotary": (complex_rotary, X),
    "in place": (in_place, SCALED),
    "no_grad": (with_no_grad, X),
    "tied maximum": (
        lambda x: [
            f(x - x.detach() + x.detach().round())
            for f in (lambda y: y.max(-1).values, lambda y: y.amax(-1), torch.max)
        ],
        X,
    ),
    "attention by hand": (attention_by_hand, PAIR),
    "router": (router, X),
    "jensen-shannon": (jensen_shannon, PAIR),
    "capped cross-entropy": (
        lambda x: functional.cross_entropy((3 * torch.tanh(x / 3)).mT, LABELS, label_smoothing=0.1),
        X,
    ),
    "cosine": (
        lambda a, b: functional.cosine_similarity(a, b, -1) + functional.normalize(a, p=1).sum(-1),
        PAIR,
    ),
    "radial basis": (
        lambda x, c: torch.exp(-((x[..., None] - c) / torch.tensor([0.5])).square()).cumsum(1),
        SCALED,
    ),
    "spectral": (spectral, SCALED),
    "convolutions": (convolutions, SCALED),
    "look-ups": (
        lambda x: (
            functional.embedding(LABELS % 5, x[0], padding_idx=2),
            x[[2, 0], :, 1],
            x.sort(1, True)[0].roll(1),
        ),
        X,
    ),
    "our own op": (lambda x, w: ow.rms_norm(x.exp(), w, 0.1).cos(), SCALED),
}


@pytest.mark.parametrize(("function", "shapes"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_two_derivatives(function, shapes):
    arrays = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    found, expected = (
        derivatives(f, arrays, torch.float64) for f in (ow.from_torch(function), function)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, 1e-10)


def test_it_fuses_and_takes_any_librarys_arrays():
    op = ow.from_torch(lambda x, power: functional.gelu(x) / math.sqrt(power) * x.sum(-1, True))
    x = normal(40, 50)
    assert len(ow.explain(op, x, 4.0, backward=True).kernels) == 2
    assert_close(op(x, 4.0), ow.gelu(x) / 2 * x.sum(-1, keepdims=True))


def test_dropout_and_autocast():
    x = torch.ones(50, 50, requires_grad=True)
    y = ow.from_torch(lambda x: functional.dropout(x, 0.2))(x)
    y.sum().backward()
    assert (
        set(y.flatten().tolist()) == {0, 1.25} and torch.equal(x.grad, y) and 0.95 < y.mean() < 1.05
    )
    square = ow.from_torch(lambda x: x @ x)
    with torch.autocast("cpu"):
        assert square(x).dtype == torch.bfloat16
    assert square(x).dtype == torch.float32


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: g.clamp(-1, 1))


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("aten.igamma", lambda x: torch.igamma(x, x).detach()),
        ("aten.linalg_inv_ex", lambda x: x.outer(x).inverse()),
        ("_local_scalar_dense", lambda x: x * x.sum().item()),
        ("boolean mask", lambda x: x[x > 0]),
        ("custom gradient ClippedBackward", Clipped.apply),
        ("changes an argument", lambda x: x.add_(1)),
    ],
)
def test_what_cannot_be_translated_is_named(message, function):
    with pytest.raises(ow.Error, match=message):
        ow.from_torch(lambda x: function(x))(normal(3))


def test_captured_tensors_are_written_and_learn():
    outside, learned = torch.zeros(3), torch.ones(3, requires_grad=True)
    op = ow.from_torch(lambda x: outside[:2].add_(x[:2]).sum() * learned)
    for _ in range(2):
        op(torch.ones(3)).sum().backward()
    assert (outside.tolist(), learned.grad.tolist()) == ([2, 2, 0], [6, 6, 6])


def test_a_module_keeps_its_state_and_modes():
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Unflatten(1, (2, 4))
    original = torch.nn.Sequential(
        *layers, torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    )
    twin, fused = copy.deepcopy(original), ow.from_torch(original)
    assert isinstance(fused, torch.nn.Sequential) and fused[0].weight is original[0].weight
    x = torch.tensor(normal(9, 6))
    for module in (fused, twin):
        module(x).sin().sum().backward()
    assert list(fused.state_dict()) == list(twin.state_dict())
    for ours, theirs in zip(fused.state_dict().values(), twin.state_dict().values(), strict=True):
        assert_close(ours, theirs)
    assert_close(fused[0].weight.grad, twin[0].weight.grad, 1e-5)
    assert_close(copy.deepcopy(fused).eval()(x), twin.eval()(x), 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_llama_with_its_norms_and_activations_replaced(compiled):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    original = transformers.LlamaForCausalLM(config)
    fused = copy.deepcopy(original)
    fused.model.norm = ow.from_torch(fused.model.norm)
    for layer in fused.model.layers:
        layer.input_layernorm = ow.from_torch(layer.input_layernorm)
        layer.post_attention_layernorm = ow.from_torch(layer.post_attention_layernorm)
        layer.mlp.act_fn = ow.from_torch(layer.mlp.act_fn)
    assert list(fused.state_dict()) == list(original.state_dict())
    ids, logits = torch.randint(50, (2, 11)), []
    for model in (
        torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused,
        original,
    ):
        output = model(ids, labels=ids, use_cache=False)
        output.loss.backward()
        logits.append(output.logits)
    assert_close(*logits)
    for ours, theirs in zip(fused.parameters(), original.parameters(), strict=True):
        torch.testing.assert_close(
            ours.grad, theirs.grad, rtol=0, atol=1e-5 * theirs.grad.abs().max()
        )


def test_dropout_at_its_default_rate():
    kept = ow.from_torch(torch.nn.Dropout())(torch.ones(10_000))
    assert set(kept.tolist()) == {0, 2} and abs(kept.mean() - 1) < 0.05


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda p: functional.binary_cross_entropy(p, torch.tensor([0.0, 1, 0])), [0.0, 1, 1]),
        (functional.hardswish, [-3.0, 1, 3]),
        (lambda x: (x.half() == x[0]) * x, [0.1, 0.2]),
        (lambda x: functional.max_pool1d(x, 2), [[1.0, 3, 2, 0]]),
        (torch.log10, [0.5, 100]),
        (functional.hardsigmoid, [-3.0, 1, 3]),
        (lambda x: x.sign() + x.nan_to_num(), [math.nan, -2]),
        (lambda x: x + x.div(torch.tensor([0.1, 0, 2]), rounding_mode="trunc"), [1.0, -1, -7]),
        (lambda x: x + x.char().div(-3, rounding_mode="trunc"), [-128.0, 7, -6]),
        (lambda x: torch.xlogy(x, torch.tensor([2.0, 0, 3])), [0.0, 0, 2]),
        (lambda x: x.cumsum(0) + x.log_softmax(0) + x.max(0)[0] + x.sort()[0], 2.0),
        (lambda x: x.scatter_add(0, torch.tensor(0), x.gather(0, torch.tensor(0))), 2.0),
    ],
)
def test_edges_agree_with_pytorch(function, values):
    found = []
    for f in (ow.from_torch(function), function):
        x = torch.tensor(values, requires_grad=True)
        found.append((f(x), *torch.autograd.grad(f(x).sum(), x)))
    torch.testing.assert_close(*found)


def test_an_argument_that_pytorch_cannot_differentiate():
    def loss(x, weight):
        return functional.cross_entropy(x, torch.tensor([0, 2]), weight)

    x, weight = torch.tensor(normal(2, 3)), torch.tensor([1.0, 2, 3])
    with pytest.raises(TraceError, match=r"'weight'.*\.detach\(\)"):
        ow.from_torch(loss)(x.numpy(), weight.numpy())
    assert_close(ow.from_torch(loss)(x, weight), loss(x, weight))


def hooked(x):
    y = x * 1
    y.register_hook(torch.neg)
    return y


def given_data(x):
    y = x.clone()
    y.data = x.detach() * 2
    return y + 1


def stale_part(x):
    z = torch.complex(x, x)
    real = z.real
    z.mul_(2)
    return real


class Accumulating(torch.nn.Module):
    total = 0

    def forward(self, x):
        self.total = self.total + x
        return self.total


@pytest.mark.parametrize(
    ("source", "cause"),
    [(hooked, "hook"), (given_data, ".data"), (stale_part, "views")],
)
def test_effects_that_would_be_lost_are_refused(source, cause):
    with pytest.raises(TraceError, match=cause):
        ow.from_torch(source, fullgraph=True)(torch.ones(3, requires_grad=True))


def test_a_module_may_assign_its_attributes():
    fused = ow.from_torch(Accumulating())
    assert [fused(torch.ones(1)).item() for _ in range(4)] == [1, 2, 3, 4] and fused.total == 4


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = 1.0, torch.zeros(6)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.scale + self.shift + self.calls


def test_a_module_follows_what_changes_between_calls():
    shared = torch.nn.Linear(6, 6)
    twin = torch.nn.Sequential(shared, torch.nn.ReLU(), shared, Scaled())
    fused, x = ow.from_torch(copy.deepcopy(twin)), torch.tensor(normal(4, 6))
    for change in (
        lambda m: None,
        lambda m: None,
        lambda m: setattr(m[3], "scale", 2.0),
        lambda m: m[3].shift.fill_(3),
        lambda m: m.__setitem__(1, torch.nn.Tanh()),
        lambda m: m[1].register_forward_hook(lambda _, inputs, y: -y),
    ):
        change(fused), change(twin)
        assert_close(fused(x), twin(x), 1e-5)


def with_own_forward():
    module = torch.nn.Identity()
    module.forward = torch.sin
    return module


@pytest.mark.parametrize(
    "make",
    [
        with_own_forward,
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(6, 3)),
        lambda: torch.nn.GRU(6, 3),
    ],
)
def test_unusual_modules(make):
    module, x = make(), torch.tensor(normal(2, 6))
    fused = ow.from_torch(module)
    for _ in range(2):
        torch.testing.assert_close(fused(x), module(x))


@pytest.mark.parametrize("dynamic", [None, True])
def test_several_modules_with_buffers_compile(dynamic):
    x = torch.tensor(normal(4, 6))
    for _ in range(2):
        twin = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6))
        fused = ow.from_torch(copy.deepcopy(twin))
        compiled = torch.compile(fused, backend="aot_eager", dynamic=dynamic, fullgraph=True)
        for module in (compiled, twin):
            module(x).sin().sum().backward()
        assert_close(fused[0].weight.grad, twin[0].weight.grad, 1e-4)
        assert_close(fused[1].running_var, twin[1].running_var, 1e-5)


@pytest.mark.parametrize(
    "wrap", [ow.from_torch, lambda m: torch.compile(m, backend="opwright", dynamic=False)]
)
def test_a_repeated_call_skips_sorting_and_still_follows_every_change(wrap, monkeypatch):
    from opwright.bridges.torch.aten.function import Translated

    class Scaled(torch.nn.Linear):
        method = "sin"

        def forward(self, x):
            y = getattr(super().forward(x), self.method)()
            return y * getattr(x, "gain", 1) + self.training

    torch.compiler.reset()
    module, x, sorts = Scaled(4, 4), torch.tensor(normal(4, 4)), []
    fused, sort = wrap(module), Translated.sorted
    monkeypatch.setattr(Translated, "sorted", lambda *given: sorts.append(1) or sort(*given))
    changes = [
        lambda: None,
        lambda: module.weight.detach().mul_(2),
        lambda: setattr(module, "bias", torch.nn.Parameter(torch.ones(4))),
        lambda: setattr(module, "method", "cos"),
        lambda: module.eval(),
        lambda: module.requires_grad_(False),
        lambda: x.t_(),
        lambda: x.requires_grad_(),
    ]
    for change in changes:
        change()
        for _ in range(5):
            sorts.clear()
            ours, theirs = fused(x), Scaled.forward(module, x)
            torch.testing.assert_close(ours, theirs)
            assert ours.requires_grad == theirs.requires_grad
        assert not sorts
    with torch.no_grad():
        assert not fused(x).requires_grad
    x.gain = 5
    torch.testing.assert_close(fused(x), Scaled.forward(module, x))
