"""The host's side of a GPU: on the interpreter and on mocks, or in `gpu-check` on a real one."""

import contextlib
import copy
import gc
import tomllib
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from helpers import assert_close, assert_equal, normal
from on_device import DEVICE
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import opwright as ow
from opwright.bridges.torch.aten import places
from opwright.bridges.torch.eager import TORCH, memory, routes
from opwright.cache import Cache
from opwright.errors import DeviceError
from opwright.runtime import devices
from opwright.targets.triton import graphs, launching, toolchain
from opwright.targets.triton.device import Cuda

NAME = devices.named(DEVICE)
IS_REAL = NAME.startswith("cuda")
needs_a_gpu = pytest.mark.skipif(not IS_REAL, reason="needs a GPU")
aten = torch.ops.aten


@pytest.fixture
def device(monkeypatch):
    """The interpreter's memory is the CPU's, so there CPU tensors take the route of a GPU's."""
    if not IS_REAL:
        monkeypatch.setattr(routes, "gpu_of", lambda tensors: NAME)
        monkeypatch.setattr(memory, "is_plain", lambda x: False)
    monkeypatch.setattr(devices.opened(NAME), "_numbers", Cache(4))
    return devices.opened(NAME)


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: calls.append(x) or function(*x, **y))
    return calls


# Repeated calls


def test_repeated_calls_take_a_short_way_that_heeds_strides_and_alignment(device, monkeypatch):
    op = ow.primitive(lambda x, scale: ow.sin(x) * scale)
    store = torch.randn(65, device=device.memory)

    for _ in range(2):
        op(store[:64].view(8, 8), 2.0)
    long_ways = calls_of(monkeypatch, routes, "on_device")
    assert_close(op(store[1:].view(8, 8), 3.0), store[1:].view(8, 8).sin() * 3)
    assert not long_ways
    assert_close(op(x := store[:64].view(8, 8).T, 4.0), x.sin() * 4)
    assert long_ways
    op = ow.primitive(lambda x, scale: ow.sin(x) * scale)
    x = store[:64].requires_grad_()
    for scale in (1.0, 2.0, 3.0):
        long_ways.clear()
        (found,) = torch.autograd.grad(op(x, scale), x, torch.ones_like(x))
        assert_close(found, x.cos() * scale)
    assert not long_ways


def test_our_tensors_short_way_heeds_devices_strides_and_gradients():
    op, values = ow.primitive(lambda x: x + 1), normal(4, 4)
    x = ow.tensor(values, device=DEVICE)
    for given in (x, x, x, x.T, x.to("cpu")):
        assert op(given).device == given.device
        assert_equal(op(given), given.numpy() + 1)
    x.requires_grad_()
    assert op(x).requires_grad
    op = ow.primitive(lambda x, scale: x * x * scale)
    for scale in (1.0, 2.0, 3.0):
        op(x, scale).sum().backward()
    assert_close(x.grad, 12 * values)


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize("is_ours", [False, True])
def test_a_scalar_goes_to_the_device_once(device, monkeypatch, is_ours, is_tracked):
    make, place = (ow.ones, DEVICE) if is_ours else (torch.ones, device.memory)
    x, op = make(3, device=place).requires_grad_(is_tracked), ow.primitive(lambda x, y: x * y)
    op(x, 1.0)
    fills, writes = (calls_of(monkeypatch, device, name) for name in ("filled", "write"))
    for scale in (2.0, 0.0, -0.0) * 2:
        assert str(op(x, scale).tolist()) == str([scale] * 3)
    assert (len(fills), writes) == (3, [])


def test_streams_and_graphs_share_no_scalar_and_a_graph_keeps_its_program(device, monkeypatch):
    first = device.number(b"\1")
    assert device.number(b"\1") is first
    with monkeypatch.context() as patch:
        patch.setattr(device, "stream", lambda: -1)
        assert device.number(b"\1").address != first.address
    op, x = ow.primitive(lambda x: x * np.float32([1, 2])), torch.ones(2, device=device.memory)
    monkeypatch.setattr(device, "in_graphs", set())
    op(x)
    assert not device.in_graphs
    monkeypatch.setattr(device, "is_capturing", lambda: True)
    assert device.number(b"\1").address != first.address
    assert op(x).tolist() == [1, 2] and len(device.in_graphs) == 1
    bits = np.complex128(1 - 2j).tobytes()
    assert device.read(device.number(bits), 16).tobytes() == bits


# Triton's driver


@pytest.fixture
def source():
    kernels, device = [], devices.opened(NAME)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "launcher", lambda x: kernels.append(x) or (lambda *_: None))
        ow.primitive(lambda x: x * 17.5)(ow.tensor([1.0], device=DEVICE))
    return kernels[0]


def test_a_launch_goes_through_tritons_own_kernel_object(monkeypatch, source):
    launches, target = [], toolchain.target_named("sm_90")
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 99,
        get_current_stream=lambda device: 1000 + device,
        launcher_cls=lambda *_: lambda *arguments: launches.append(arguments),
        utils=SimpleNamespace(
            load_binary=lambda *_: (None, "function", 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    launching.on_gpu(source, 99)(7, [16, 32, 48])
    ((*grid, stream, function),) = [x[:5] for x in launches]
    assert (grid, stream, function, launches[0][9:]) == ([7, 1, 1], 1099, "function", (16, 32, 48))


@pytest.mark.parametrize("compiler", [None, "absent", "/bin/false"])
def test_with_no_c_compiler_pytorchs_tensors_run_unfused(device, monkeypatch, tmp_path, compiler):
    def driver():
        triton.runtime.build._build("utils", "utils.c", str(tmp_path), [], [], [], [])

    if find := getattr(triton.runtime.build, "_find_compiler", None):  # It remembers its answer.
        monkeypatch.setattr(triton.runtime.build, "_find_compiler", find.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(lambda _: driver()))
    op = ow.primitive(lambda x: x * 18.5)
    monkeypatch.setattr(device, "launcher", lambda source: launching.on_gpu(source, 0))
    with pytest.raises(DeviceError, match="needs a C compiler and Python's headers"):
        op(ow.tensor([2.0], device=DEVICE))
    monkeypatch.setattr(routes, "_triton", routes._Triton())
    if not IS_REAL:
        monkeypatch.setattr(routes, "gpu_of", lambda _: routes._triton.works and NAME)
    with pytest.warns(UserWarning, match="run unfused.*C compiler") as warned:
        found = [op(torch.full((2,), 2.0, device=device.memory)).tolist() for _ in range(4)]
    assert found == [[37, 37]] * 4 and len(warned) == 1


def test_tf32_only_where_the_device_has_it(monkeypatch):
    def precision(major, name=""):
        found = SimpleNamespace(major=major, gcnArchName=f"{name}:sramecc+:xnack-")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        monkeypatch.setattr(torch.version, "hip", "7.0" if name else None)
        return Cuda("cuda:0", torch.device("cuda:0")).matmul_precision()

    assert precision(9) == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert [precision(n) for n in (7, 8, 9, 12)] == ["ieee", "tf32", "tf32", "tf32"]
        names = ("gfx942", "gfx90a", "gfx950", "gfx1100")
        assert [precision(9, x) for x in names] == ["tf32", "ieee", "ieee", "ieee"]
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("count", "expected"), [(1, 0), (4, 3)])
def test_a_process_takes_its_ranks_gpu_or_the_only_one(monkeypatch, count, expected):
    chosen = []
    cuda = SimpleNamespace(device_count=lambda: count, current_device=int, set_device=chosen.append)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert devices._present_gpu(SimpleNamespace(cuda=cuda), "cuda", None) == f"cuda:{expected}"
    assert chosen == [expected]


def test_the_extra_leaves_triton_to_pytorch():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert "triton" not in str([project["dependencies"], project["optional-dependencies"]["gpu"]])


# Our own CUDA graphs


@pytest.fixture
def capturer(monkeypatch):
    """On graphs that treat the generator's tensors as those of PyTorch 2.11 do."""
    shared, captures = [], []

    class Graph:
        def register_generator_state(self, generator):
            shared[:] = shared or [torch.empty(1)]

        def replay(self):
            shared[0].fill_(0)

        def pool(self):
            return id(self)

    @contextlib.contextmanager
    def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
        graph.register_generator_state(None)
        graph.replay()
        captures.append(SimpleNamespace(graph=weakref.ref(graph), pool=pool, stream=stream))
        yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "default_generators", [None])
    monkeypatch.setattr(graphs, "_new_stream", lambda device: object())
    monkeypatch.delattr(torch._C, "_cuda_clearCublasWorkspaces", raising=False)
    return graphs.Capturer(torch.device("cuda:0")).capture, shared, captures


def test_graphs_are_captured_and_replayed_in_and_out_of_inference_mode(capturer):
    capture, shared, _ = capturer
    with torch.inference_mode():
        start = capture(list)
    start()
    assert not shared[0].is_inference()  # A later graph of the user's must be able to write to it.
    with torch.inference_mode():
        shared[0] = torch.ones(1)  # As an earlier graph of the user's may have left it.
    capture(list)()
    assert shared[0].item() == 0


def test_a_stream_and_its_workspace_serve_one_graph_at_a_time(capturer):
    capture, _, captures = capturer
    starts = [capture(list), capture(list)]
    del starts[0]
    ended = captures[0].graph().pool()
    starts.append(capture(list))
    first, second, third = captures
    assert first.stream is third.stream is not second.stream
    assert (first.pool, second.pool, third.pool) == (None, None, ended) and not first.graph()


# PyTorch's code


@pytest.fixture
def there(monkeypatch):
    """Moves to the GPU. With none, the code is traced as for one, and its kernels run here."""
    if not IS_REAL:
        monkeypatch.setattr(places, "of", lambda x: torch.device("cuda:0"))
        monkeypatch.setattr(places, "moved", lambda x, place: x)
    return lambda x: x.to(NAME) if IS_REAL else x


@contextlib.contextmanager
def gpu_autocast():
    """`torch.autocast` switches itself off where there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def fused(function):
    return ow.from_torch(function, fullgraph=True)


def test_code_sees_the_gpu_and_makes_tensors_there(there):
    def function(x):
        made = torch.arange(4, device=x.device) + torch.ones(4, device="cuda")
        return x * made if x.is_cuda else x

    assert_equal(fused(function)(there(torch.ones(4))), [1, 2, 3, 4])


def test_a_gpus_autocast_is_followed_and_guarded(there):
    function = fused(lambda x: ((y := x @ x), y.softmax(-1)))
    x = torch.randn(4, 4)
    assert function(there(x))[0].dtype == torch.float32
    with gpu_autocast():
        product, shares = function(there(x))
    assert (product.dtype, shares.dtype) == (torch.float16, torch.float32)
    assert_close(shares, (x @ x).softmax(-1), 1e-2)
    assert (shares != shares.half()).any()
    assert function(there(x))[0].dtype == torch.float32


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_each_of_a_gpus_attention_ops_is_ours(there, kind):
    q, k, v, bias = torch.randn(4, 1, 2, 8, 8)
    op = getattr(aten, f"_scaled_dot_product_{kind}_attention")

    def attend(q, k, v, bias):
        return op(q, k, v, *([] if kind == "flash" else [bias, False]), 0.0, True, scale=0.5)[0]

    mask = torch.full((8, 8), -torch.inf).triu(1) + bias * (kind != "flash")
    expected = functional.scaled_dot_product_attention(q, k, v, mask, scale=0.5)
    assert_close(fused(attend)(*map(there, (q, k, v, bias))), expected, 1e-5)


@pytest.mark.parametrize("name", ["cudnn_batch_norm", "miopen_batch_norm"])
def test_a_gpus_batch_norm_is_ours(there, name, monkeypatch):
    if not torch.backends.cuda.is_built():  # Such a build cannot write to a fake of a GPU's.
        monkeypatch.setattr(places, "of", lambda x: torch.device("meta"))
    x, state = torch.randn(5, 3), torch.rand(4, 3)
    norm = ow.from_torch(lambda *given: getattr(aten, name)(*given, True, 0.1, 1e-5)[0])
    given = [there(y.clone()) for y in (x, *state)]
    assert not ow.explain(norm, *given).left_to_pytorch
    assert_close(norm(*given), functional.batch_norm(x, *state[2:], *state[:2], True), 1e-5)
    assert_close(torch.stack(given[1:]), state)


def test_by_products_may_have_other_sizes_on_a_gpu(there):
    def function(x, mean, var):
        y = aten.native_batch_norm(x, None, None, mean, var, False, 0.1, 1e-5)[0]
        return functional.logsigmoid(y)

    given = torch.randn(5, 3), *torch.rand(2, 3)
    assert_close(fused(function)(*map(there, given)), function(*given), 1e-5)


def test_a_gpus_dropout_keeps_its_rate_in_sixteen_bits(there):
    x = there(torch.ones(1 << 20, dtype=torch.bfloat16))
    y = fused(lambda x: aten.native_dropout(x, 0.001, True)[0])(x)
    assert (y == 0).double().mean().item() == pytest.approx(0.001, rel=0.2)


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_a_gpus_recurrent_cells_are_ours(there, kind):
    cell, (x, h) = kind(3, 3).requires_grad_(False), torch.randn(2, 2, 3)
    is_lstm = kind is torch.nn.LSTMCell
    op = aten._thnn_fused_lstm_cell if is_lstm else aten._thnn_fused_gru_cell
    given = x @ cell.weight_ih.T, h @ cell.weight_hh.T, h, cell.bias_ih, cell.bias_hh
    found = fused(lambda *given: op(*given)[0])(*map(there, given))
    assert_close(found, cell(x, (h, h))[0] if is_lstm else cell(x, h), 1e-5)


def test_inputs_on_two_devices_are_left_to_pytorch(there, monkeypatch):
    x, y = there(torch.ones(2)), torch.ones(3)
    if not IS_REAL:
        monkeypatch.setattr(places, "of", lambda z: torch.device("cuda:0" if z is x else "cpu"))
    with pytest.warns(RuntimeWarning, match="not all of its inputs"):
        found = ow.from_torch(lambda x, y: (x * 2, y * 3))(x, y)
    assert [(z.device, z[0].item()) for z in found] == [(x.device, 2), (y.device, 3)]


def test_overlapping_writes_are_seen_on_any_device():
    x = torch.ones(4, device=NAME if IS_REAL else "meta")
    assert TORCH.overwriting([x[1:]], [x[:2]]) is None


# Only on a GPU


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.norm = torch.nn.Conv2d(3, 32, 3, bias=False), torch.nn.BatchNorm2d(32)
        self.mix = torch.nn.Linear(32, 96)

    def forward(self, x):
        x = self.norm(self.convolve(x)).flatten(2).mT
        x = x + torch.arange(32, device=x.device) / 32
        q, k, v = self.mix(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).softmax(-1)


def by_backend(model):
    torch.compiler.reset()
    return torch.compile(model, backend="opwright", fullgraph=True)


@needs_a_gpu
@pytest.mark.parametrize("compiled", [by_backend, ow.from_torch])
@pytest.mark.parametrize("kernel", [None, "FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_a_model_on_a_gpu_runs_on_our_kernels(compiled, kernel, monkeypatch):
    """The kernels for 16 bits come with autocast."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = Block().to(NAME), torch.randn(2, 3, 10, 10, device=NAME)
    results, allowed = [], [getattr(SDPBackend, kernel or "EFFICIENT_ATTENTION"), SDPBackend.MATH]
    for part, wrap in ((copy.deepcopy(model), compiled), (model, lambda x: x)):
        autocast = torch.autocast("cuda", torch.bfloat16, bool(kernel))
        with ow.profile() as profile, sdpa_kernel(allowed, set_priority=True), autocast:
            y = wrap(part)(x)
        assert {x._device for x in profile.kernels} == ({NAME} if wrap is compiled else set())
        gradient = torch.autograd.grad(y.square().sum(), part.mix.weight)
        results.append([y, *gradient, part.norm.running_var])
    for found, expected in zip(*results, strict=True):
        assert (found.dtype, found.device) == (expected.dtype, expected.device)
        assert_close(found, expected, 5e-2 if kernel else 1e-4)


def captured(function):
    """A graph of the user's, after the warm-up that PyTorch asks for, and its result."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(3):
            function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        result = function()
    return graph, result


@needs_a_gpu
@pytest.mark.parametrize("compiled", [by_backend, ow.from_torch])
def test_a_users_graph_follows_its_inputs_and_draws_afresh(compiled, device):
    x, ids = torch.randn(64, 64, device=NAME, requires_grad=True), torch.arange(64, device=NAME)
    function = compiled(lambda x: (x[ids].sin(), functional.dropout(x, 0.5)))

    def step():
        y, dropped = function(x)
        y = ow.multiply(y, 2.0)
        return torch.autograd.grad(y.sum(), x)[0], dropped.detach()

    graph, (gradient, dropped) = captured(step)
    draws = []
    for n in range(2):
        for m in range(8):  # More than the cache of scalars holds.
            ow.multiply(x.detach(), n + m / 8)
        x.detach().normal_()
        graph.replay()
        assert_close(gradient, 2 * x.cos(), 1e-5)
        draws.append(dropped == 0)
    assert not torch.equal(*draws)


@needs_a_gpu
def test_our_graphs_live_beside_the_users_and_outlive_inference_mode():
    a, values = torch.randn(64, 1 << 14, device=NAME), normal(64, 64)
    graph, product = captured(lambda: a @ a.T)
    x, expected = ow.tensor(values, device=NAME), np.sort(np.sort(values @ values).T @ values)
    for _ in range(2):  # The second takes over the stream of the first.
        function = ow.jit(lambda x: ow.sort(ow.sort(x @ x).T @ x))
        with torch.inference_mode():
            function(x), function(x)
        assert_close(function(x), expected, 1e-4)
        del function
        gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(1 << 23, device=NAME) for _ in range(8)]
    graph.replay()
    assert_close(product, a @ a.T, 1e-4)
    assert not any(x.any() for x in bystanders)
