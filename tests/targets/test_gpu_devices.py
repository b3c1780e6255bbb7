"""Tensors, models and PyTorch's tensors on a device: the interpreter, or in `gpu-check` a GPU."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trainees
from cli.test_command import SMALL, TEXT, loss_in, opwright  # noqa: F401
from helpers import assert_close, assert_equal, both_modes, normal
from on_device import DEVICE

import opwright as ow
from bench.steps import make_step
from opwright import clifford, nn, optim
from opwright.bridges.torch.eager import routes
from opwright.gpt import GPT, GPTConfig
from opwright.runtime import devices
from opwright.targets import steps

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAME = devices.named(DEVICE)
needs_a_gpu = pytest.mark.skipif(not NAME.startswith("cuda"), reason="needs a GPU")


def there(array, **options):
    return ow.tensor(array, device=DEVICE, **options)


def on_both(function, *arrays, tolerance=1e-5):
    """Values and gradients on the device, against those of the CPU target."""
    results = []
    for device in ("cpu", DEVICE):
        ow.seed(0)
        leaves = [ow.tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in arrays]
        y = function(*leaves)
        (y * normal(*y.shape, seed=9)).sum().backward()
        results.append([y, *(x.grad for x in leaves if x.requires_grad)])
    for expected, found in zip(*results, strict=True):
        assert found.device == NAME
        assert_close(found, expected, tolerance)


def test_views_writes_and_copies():
    expected = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = there(expected)
    assert (x.device, x[1].device, (x + 1).device, x.to("cpu").device) == (NAME, NAME, NAME, "cpu")
    assert f"device='{NAME}'" in repr(x)
    twin = copy.deepcopy(x[::-1, 1::2])
    assert_equal(twin, before := expected[::-1, 1::2].copy())
    for array in (x, expected):
        array[1:] = array[:-1]
        array.T[::-2] += array.T[::2]
        array[[0, 2], 1] = -1
        array[array > 9] = 0
    assert_equal(x, expected)
    assert twin.device == NAME and (twin.numpy() == before).all()
    assert_equal(torch.from_dlpack(x[::-1]), expected[::-1])
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 1


def test_tensors_of_two_devices_do_not_mix_but_numbers_and_numpy_do():
    x, scale, far = (
        there([1.0, 2], requires_grad=True),
        ow.tensor(3.0, requires_grad=True),
        ow.ones(2, requires_grad=True),
    )
    with pytest.raises(RuntimeError, match=f"devices \\['cpu', '{NAME}'\\]"):
        x + far
    (x * scale * np.float32([1, 10]) * far.to(DEVICE)).sum().backward()
    assert [(t.grad.device, t.grad.tolist()) for t in (x, scale, far)] == [
        (NAME, [3, 30]),
        ("cpu", 21),
        ("cpu", [3, 60]),
    ]


@pytest.mark.parametrize(
    ("name", "message"), [("cuda:99", "no device 'cuda:99'"), ("gpu", "They are 'cpu', 'cuda'")]
)
def test_a_device_that_is_not_there_is_named(name, message):
    with pytest.raises(ow.Error, match=message):
        ow.ones(1, device=name)


@both_modes
def test_a_seed_gives_the_cpus_draws(compiled):
    def draws(device):
        uniform = ow.rand(3, 50, device=device)
        whole = ow.randint(-5, 10**12, (70,), device=device)
        return (
            uniform,
            ow.randn(70, device=device),
            whole,
            ow.dropout(ow.ones(90, device=uniform.device)),
        )

    found = [(ow.seed(3), compiled(draws)(device))[1] for device in ("cpu", DEVICE)]
    for expected, drawn in zip(*found, strict=True):
        assert drawn.device == NAME
        assert_equal(drawn, expected)


def test_rows_too_long_to_hold():
    x, weight = normal(18, 4500), normal(4500, seed=1)
    kernels = ow.explain(ow.rms_norm, x, weight, backward=True, target="triton").kernels
    assert "for column" in kernels[1].source and "column reduction" in kernels[1].kind
    on_both(ow.rms_norm, x, weight)
    running, x = (
        ow.primitive(lambda x: ow.cumsum(x, 1) / 100 - x.min(1, keepdims=True)),
        normal(2, 9000),
    )
    assert "for column" in ow.explain(running, x, target="triton").kernels[0].source
    on_both(running, x)


def test_attention_has_its_products_in_one_launch_each_way(small_tiles):
    q, k, v = normal(2, 32, 5), normal(1, 32, 5, seed=1), normal(1, 32, 3, seed=2)
    attend = ow.primitive(lambda q, k, v: ow.attention(q, k, v, causal=True, dropout=0.1))
    on_both(attend, q, k, v)
    kernels = ow.explain(attend, q, k, v, backward=True, target="triton")
    products = [x for x in kernels.kernels if "matmul" in x.kind]
    assert [(x.phase, x.repeats) for x in products] == [("forward", 1), ("backward", 1)]
    assert all("tl.dot" in x.source for x in products)


def test_tiles_that_fit_no_kernel_go_in_groups_of_heads(monkeypatch, small_tiles):
    monkeypatch.setattr(steps, "_MOST_SIDE_BY_SIDE", 2)
    q, k, v = normal(4, 16, 2), normal(1, 16, 2, seed=1), normal(1, 16, 2, seed=2)
    attend = ow.primitive(lambda q, k, v: ow.cumsum(q @ k.swapaxes(-1, -2), -1) @ v)
    kernels = ow.explain(attend, q, k, v, target="triton").kernels
    assert any("table" in x.source and "tl.dot" in x.source and x.repeats > 1 for x in kernels)
    on_both(attend, q, k, v)


def test_sorts_transforms_scans_and_sparse_products_never_come_to_the_host(monkeypatch):
    def mixed(x, values, indices):
        y = ow.irfft(ow.rfft(ow.sort(x)) * 2) + ow.sparse(indices, values, (6, 6)) @ x
        return ow.scan(lambda total, row: (ow.tanh(total + row),) * 2, y[0], y, reverse=True)[1]

    arrays = normal(6, 10), normal(5), np.array([[0, 3, 3, 5, 1], [2, 2, 2, 0, 4]])
    on_both(mixed, *arrays)
    x, values = (there(x, requires_grad=True) for x in arrays[:2])
    monkeypatch.delattr("opwright.targets.device.DeviceArray.to_numpy")
    monkeypatch.delattr("opwright.targets.llvm.team.run")
    mixed(x, values, arrays[2]).sum().backward()


@both_modes
def test_a_bad_index_raises_at_the_next_read_and_no_weight_changes(compiled):
    table = nn.Embedding(4, 2).to(DEVICE)
    optimizer, before = optim.Adam(table.parameters(), 0.5), table.weight.numpy()

    @compiled
    def step(ids):
        table(ids).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(there([0, 4]))
    step(there([0, 1]))
    with pytest.raises(IndexError, match="The id 4 is out of range"):
        table.weight.numpy()
    assert_equal(table.weight, before)
    step(there([0, 1]))
    assert_close(table.weight, before - [[0.5], [0.5], [0], [0]])


@pytest.fixture
def replays(monkeypatch):
    device, count = devices.opened(NAME), []
    capture = device.capture

    def counted(launches):
        start = capture(launches)
        return lambda: count.append(start())

    monkeypatch.setattr(device, "capture", counted)
    return count


def test_a_gpt_trains_with_the_cpus_losses_and_its_step_is_replayed(replays):
    batches, losses = np.random.default_rng(0).integers(11, size=(3, 2, 2, 8)), []
    for device in ("cpu", DEVICE):
        ow.seed(0)
        model = GPT(GPTConfig(vocab_size=11, context=8, layers=1, heads=2, width=16, dropout=0.1))
        optimizer = optim.AdamW(model.parameters(), 0.05)
        step = make_step(model.to(device), optimizer)
        kept = []
        for inputs, targets in batches:
            kept.append(step(ow.tensor(inputs, device=device), targets))
            optimizer.param_groups[0]["lr"] *= 0.5
        losses.append(list(map(float, kept)))
    assert_close(np.array(losses[1]), np.array(losses[0]), 1e-6)
    assert len(replays) == 2


def test_a_replayed_function_follows_state_that_moves(replays):
    layer, x = nn.Linear(3, 3).to(DEVICE), normal(2, 3)
    function = ow.jit(lambda x: ow.sort(ow.sort(layer(x)).T))

    def check():
        expected = np.sort(np.sort(x @ layer.weight.numpy().T + layer.bias.numpy()).T)
        for _ in range(3):
            with ow.no_grad():
                assert_close(function(there(np.repeat(x[::-1], 2, 1))[::-1, ::2]), expected)

    check()
    assert len(replays) == 2
    layer.to("cpu").load_state_dict({"weight": normal(3, 3), "bias": normal(3)})
    layer.to(DEVICE)
    check()


def test_state_that_keeps_moving_is_not_captured_for_ever(monkeypatch):
    captures, device = [], devices.opened(NAME)
    monkeypatch.setattr(device, "capture", lambda run: captures.append(run) or run)
    update = ow.jit(lambda state: state.copy_(ow.sort(ow.sort(state).T)))
    for state in [there(normal(2, 2)) for _ in range(9)]:
        update(state), update(state)
    assert 1 < len(captures) < 9


def test_a_clifford_layer_trains_with_the_cpus_losses():
    x, target, losses = normal(4, 5, 12), normal(4, 5, 12, seed=1), []
    for device in ("cpu", DEVICE):
        ow.seed(0)
        layer = clifford.Layer(12, 2).to(device)
        optimizer = optim.SGD(layer.parameters(), 0.5, momentum=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := ow.mse_loss(layer(x), target)).backward()
            optimizer.step()
            losses.append(loss.item())
    assert_close(np.array(losses[3:]), np.array(losses[:3]))
    assert losses[2] < losses[0]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(2)),
            (2, 2, 4, 4),
        ),
        (
            lambda: nn.Sequential(
                nn.LearnedPositions(5, 4),
                nn.RotaryPositions(4),
                nn.LayerNorm((3, 4), elementwise_affine=False),
            ),
            (2, 3, 4),
        ),
    ],
)
def test_layers_move_with_their_buffers(make, shape):
    on_both(lambda x: make().to(x.device)(x), normal(*shape))


def test_the_trainer_scales_its_loss_and_resumes_on_another_device(tmp_path):
    def losses(device, folder, steps):
        ow.seed(0)
        trainer = trainees.trainer(0.2, precision=ow.float16, device=device)
        options = {"folder": tmp_path / folder, "resume": True, "progress": False}
        history = trainer.fit(*trainees.loaders(16), steps=steps, **options)
        return np.array([x["loss"] for x in history] + [history[-1]["validation"]["f1"]])

    losses("cpu", "moved", 1)
    assert_close(losses(DEVICE, "moved", 3), losses("cpu", "stayed", 3), 1e-3)


def test_the_command(opwright, tmp_path):  # noqa: F811
    (tmp_path / "text").write_text(TEXT[:230], "utf-8")
    options = ["train", tmp_path / "text", *SMALL, "--steps", 1, "--batch", 1]
    found = [
        loss_in(opwright(*options, "--out", tmp_path / x[:3], "--device", x))
        for x in ("cpu", DEVICE)
    ]
    assert found[0] == pytest.approx(found[1], abs=2e-4)
    options = ["generate", FIXTURES / "model-format-1", "--prompt", "añ ", "--temperature", 0]
    assert opwright(*options, "--tokens", 3, "--device", DEVICE) == TEXT[:6] + "\n"
    assert "no device 'cuda:99'" in opwright(*options, "--device", "cuda:99", fails=True)


def test_profile_debug_probes_and_transforms(tmp_path):
    x = there([4.0, -1])
    with ow.profile() as profile:
        y = ow.telemetry_probe(ow.exp(x), "on a device")
    assert ow.telemetry.read("on a device").max == y.max().item()
    assert len(profile.kernels) == 2 and all(kernel.seconds > 0 for kernel in profile.kernels)
    profile.export_chrome_trace(tmp_path / "trace")
    assert len(json.loads((tmp_path / "trace").read_text())["traceEvents"]) == 2 + 2
    with ow.debug(), pytest.raises(FloatingPointError, match="first NaN"):
        assert_equal(ow.sqrt(x[:1]), [2])
        ow.sqrt(x)
    hessian = ow.hessian(lambda x: (x**3).sum())(x)
    assert hessian.device == NAME and hessian.tolist() == [[24, 0], [0, -6]]
    assert (ow.lazy(x) * 2).eval().device == NAME and ow.gradcheck(ow.tanh, x)


def test_tf32_is_used_only_on_request(monkeypatch):
    device, sources = devices.opened(NAME), []
    launcher = device.launcher
    monkeypatch.setattr(device, "launcher", lambda x: sources.append(x.text) or launcher(x))
    layer, x = ow.primitive(lambda x: ow.relu(x @ x)), there(normal(16, 16))
    layer(x)
    torch.set_float32_matmul_precision("high")
    try:
        layer(x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert ['"tf32"' in text for text in sources] == [False, True]


@pytest.fixture
def torch_device(monkeypatch):
    """The interpreter's memory is the CPU's, so there CPU tensors take the route of a GPU's."""
    if NAME == "triton-cpu":
        monkeypatch.setattr(
            routes, "run", lambda op, tensors, plain=None: routes.on_device(NAME, op, tensors)
        )
    return devices.opened(NAME).memory


def test_pytorchs_tensors_run_where_they_lie(torch_device):
    x = torch.randn(9, 41, device=torch_device)[1:, 3:].T.requires_grad_()
    weight = torch.randn(8, device=torch_device, requires_grad=True)
    with ow.profile() as profile:
        found = ow.rms_norm(x, weight, 0.5)
    assert {kernel._device for kernel in profile.kernels} == {NAME} and found.device == x.device
    expected = torch.nn.functional.rms_norm(x, (8,), weight, 0.5)
    gradients = [torch.autograd.grad(y.sin().sum(), (x, weight)) for y in (found, expected)]
    for ours, theirs in zip((found, *gradients[0]), (expected, *gradients[1]), strict=True):
        assert_close(ours, theirs, 1e-5)
    layer = nn.Linear(2, 2).to(DEVICE)
    assert layer.to_torch().weight.data_ptr() == torch.from_dlpack(layer.weight).data_ptr()
    if NAME == "triton-cpu":  # On a GPU, this would end the process's use of it.
        with pytest.raises(RuntimeError, match="out of range"):
            ow.embedding(torch.tensor([38]), x)


@needs_a_gpu
def test_calls_on_two_streams_never_wait_and_never_share_temporaries(torch_device):
    op = ow.primitive(lambda x, scale: ow.softmax(x @ x * scale, 0).sum(0))
    inputs = torch.randn(2, 2048, 2048, device=torch_device)
    expected, streams = [op(x, 0.1) for x in inputs], [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = []
        for stream, x in [*zip(streams, inputs, strict=True)] * 5:
            with torch.cuda.stream(stream):
                found.append(op(x, 0.1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    for ours, alone in zip(found, expected * 5, strict=True):
        assert_close(ours, alone)
