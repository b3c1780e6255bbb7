"""The OpenCL target, on PoCL or whichever driver comes first."""

from pathlib import Path

import numpy as np
import pytest
import torch
import trainees
import triton  # noqa: F401  Its LLVM crashes if it is loaded after that of a later PoCL.
from cli.test_command import TEXT, opwright  # noqa: F401
from fuzz import test_fuzzed_graphs, test_fuzzed_layers, test_random_graphs
from fuzz.test_fuzzed_graphs import rng  # noqa: F401
from helpers import assert_close, assert_equal, both_modes, direction, normal, run_python
from on_device import device_of, redirect
from ops import test_edge_cases, test_ops

import opwright as ow
from bench.steps import make_step
from opwright import nn, optim
from opwright.gpt import GPT, GPTConfig

NAME = "opencl:0"
ROWS_TOGETHER = 12


def there(array, **options):
    return ow.tensor(array, device="opencl", **options)


@pytest.fixture
def redirected(monkeypatch):
    redirect(monkeypatch, "opencl")


@pytest.mark.parametrize("first", range(0, len(test_ops.CASES), ROWS_TOGETHER))
def test_the_op_table(first):
    """Values and gradients. Several rows make one program, since each build takes long."""
    cases = test_ops.CASES[first : first + ROWS_TOGETHER]
    dtype, tolerance = ("float64", 1e-12) if first // ROWS_TOGETHER % 4 == 3 else ("float32", 1e-5)

    def outcome(function, leaves, constant):
        results = test_ops.as_list(function(*leaves))
        tracked = [(n, y) for n, y in enumerate(results) if y.requires_grad]
        if tracked:
            sum((y * constant(direction(y.shape, n))).sum() for n, y in tracked).backward()
        return [*results, *(x * 0 if x.grad is None else x.grad for x in leaves)]

    @ow.jit
    def all_rows(inputs):
        pairs = zip(cases, inputs, strict=True)
        return [outcome(case.ours, leaves, lambda x: x.astype(dtype)) for case, leaves in pairs]

    inputs = [test_ops.inputs_of(case) for case in cases]
    found = all_rows([[there(x.astype(dtype), requires_grad=True) for x in xs] for xs in inputs])
    for case, arrays, ours in zip(cases, inputs, found, strict=True):
        leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
        for x, expected in zip(ours, outcome(case.theirs, leaves, torch.tensor), strict=True):
            assert x.device == NAME, case.name
            assert_close(x, expected, tolerance)


@pytest.mark.parametrize("seed", range(3))
def test_random_program(seed, redirected):
    test_random_graphs.test_random_program(seed)


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_program(seed, rng, redirected):  # noqa: F811
    test_fuzzed_graphs.test_fuzzed_program(seed, rng)


@pytest.mark.parametrize("seed", [3, 21])  # In the last, threads share a value that a loop carries.
def test_fuzzed_layers_there(seed, redirected, small_tiles, request):
    test_fuzzed_layers.test_windows_match_pytorch(seed, request)
    test_fuzzed_layers.test_contractions_match_pytorch(seed, small_tiles)
    test_fuzzed_layers.test_recurrences_match_pytorch(seed, small_tiles)


def test_nan_and_integers(redirected):
    test_edge_cases.test_nan_passes_through()
    test_ops.test_integer_arithmetic(np.int8)


def test_views_writes_and_copies_between_devices():
    expected = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = there(expected)
    assert (x.device, (x + 1).device, x.to("cpu").device) == (NAME, NAME, "cpu")
    for array in (x, expected):
        array.T[::-2] += array.T[::2]
        array[[0, 2], 1] = -1
    assert_equal(x[::-1, 1::2], expected[::-1, 1::2])
    assert_equal(x[::-1].to("triton-cpu").T.to("opencl"), expected[::-1].T)
    assert_equal(x[:0], expected[:0])
    with pytest.raises(BufferError, match="to\\('cpu'\\)"):
        torch.from_dlpack(x)


def test_a_gpt_trains_to_the_cpus_losses():
    batches, losses = np.random.default_rng(0).integers(11, size=(12, 2, 2, 8)), []
    for device in ("cpu", "opencl"):
        ow.seed(0)
        model = GPT(GPTConfig(vocab_size=11, context=8, layers=1, heads=2, width=16, dropout=0.1))
        step = make_step(model.to(device), optim.AdamW(model.parameters(), 0.02))
        losses.append([float(step(ow.tensor(x, device=device), x)) for x, _ in batches])
    assert_close(np.array(losses[1]), np.array(losses[0]), 1e-5)
    assert losses[1][-1] < losses[1][0] / 2


def test_the_trainer_resumes_there(tmp_path):
    def losses(device, folder, steps):
        ow.seed(0)
        options = {"folder": tmp_path / folder, "resume": True, "progress": False}
        history = trainees.trainer(0.2, device=device).fit(
            *trainees.loaders(16), steps=steps, **options
        )
        return np.array([x["loss"] for x in history] + [history[-1]["validation"]["f1"]])

    losses("cpu", "moved", 1)
    assert_close(losses("opencl", "moved", 3), losses("cpu", "stayed", 3), 1e-5)


def test_the_command_and_cortex(opwright, tmp_path):  # noqa: F811
    fixture = Path(__file__).parents[1] / "fixtures" / "model-format-1"
    options = ["generate", fixture, "--prompt", "añ ", "--temperature", 0, "--tokens", 3]
    assert opwright(*options, "--device", "opencl") == TEXT[:6] + "\n"
    assert "This machine has opencl:0 (" in opwright(*options, "--device", "opencl:99", fails=True)
    (tmp_path / "main.cx").write_text(
        'let x := tensor[[1, 2], device: "opencl"]\nlet y := x * 2\nprint[y.device]\n'
    )
    assert NAME in opwright("run", tmp_path / "main.cx")


@both_modes
def test_a_bad_index_raises_at_the_next_read_and_no_weight_changes(compiled):
    table = nn.Embedding(4, 2).to("opencl")
    optimizer, before = optim.SGD(table.parameters(), 0.5), table.weight.numpy()

    @compiled
    def step(ids):
        table(ids).sum().backward()
        optimizer.step()

    step(there([0, 4]))
    with pytest.raises(IndexError, match="The id 4 is out of range"):
        table.weight.numpy()
    assert_equal(table.weight, before)


def test_more_arrays_than_a_kernel_may_take():
    rows = [there(normal(3, seed=n)) for n in range(130)]
    assert_equal(ow.stack(rows), np.stack([x.numpy() for x in rows]))
    kernels = ow.explain(ow.stack, rows, target="opencl").kernels
    assert max(x.source.count("__global char*") for x in kernels) < 127


def test_explain_shows_local_memory_and_what_the_host_does():
    op = ow.primitive(lambda x: ow.sort(ow.softmax(x @ x.T)))
    product, softmax, sort, _ = ow.explain(op, normal(64, 40), target="opencl").kernels
    assert all("__local float" in x.source and "barrier(" in x.source for x in (product, softmax))
    assert (sort.kind, sort.source) == ("argsort on the host", "")


def test_a_device_without_float64_says_so(monkeypatch):
    device = device_of("opencl")
    monkeypatch.setattr(device, "extensions", device.extensions - {"cl_khr_fp64"})
    assert_equal(ow.abs(there([-1.0, 2, 3, 4, 5])), [1, 2, 3, 4, 5])
    with pytest.raises(ow.Error, match=r"opencl:0 \(.+\) has no float64"):
        ow.abs(there(normal(7, 9, dtype=np.float64)).T)


def test_with_no_driver_or_no_pyopencl_the_error_says_so():
    code = """
        import sys
        import numpy as np, opwright as ow

        sys.modules["pyopencl"] = None
        assert "__kernel" in ow.explain(ow.exp, np.ones(3, "f"), target="opencl").kernels[0].source
        for _ in range(2):
            try:
                ow.ones(1, device="opencl")
            except ow.Error as error:
                print(error.message)
            if not sys.modules["pyopencl"]:
                del sys.modules["pyopencl"]
                __import__("pyopencl").get_platforms = list
    """
    missing, driverless = run_python(code).splitlines()
    assert "pip install 'opwright[opencl]'" in missing and "no OpenCL driver" in driverless


def test_threads_that_open_the_device_together_share_its_queue():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import opwright as ow

        for x in ThreadPoolExecutor(2).map(lambda _: ow.ones((100, 100)).to("opencl"), range(2)):
            x += x @ x
            print(x.numpy()[-1, -1])
    """
    assert run_python(code).split() == ["101.0"] * 2


@pytest.mark.parametrize("dtype", ["u1", "u4", "u8"])
def test_a_negative_float_wraps_around_as_on_the_cpu(dtype):
    top = int(np.iinfo(dtype).max)
    assert there([-1.0, -200.0, 7.5]).astype(dtype).tolist() == [top, top - 199, 7]


def test_attention_in_one_kernel_at_lengths_that_no_tile_divides():
    arrays = [normal(2, n, 20, seed=n) for n in (263, 160, 160)]
    ours, theirs = ([make(x, requires_grad=True) for x in arrays] for make in (there, torch.tensor))
    found = ow.attention(*ours, causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True)
    assert "tiles" in str(ow.explain(ow.attention, *arrays, causal=True, target="opencl"))
    for result in (found, expected):
        (result * result).sum().backward()
    for a, b in zip(
        [found, *(x.grad for x in ours)], [expected, *(x.grad for x in theirs)], strict=True
    ):
        assert_close(a.detach().numpy(), b.detach().numpy())
