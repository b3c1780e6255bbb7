"""`ow.export` and `torch.export`: files that run without the author's source."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal, run_python
from ops import test_ops
from torch.nn import functional

import opwright as ow
from opwright import nn
from opwright.errors import ArgumentError, BoundsError, DTypeError

FIXTURES = Path(__file__).parent / "fixtures"


def shipped(folder, function, *arrays, **options):
    ow.export(function, folder / "f.safetensors", *arrays, **options)
    return ow.load_exported(folder / "f.safetensors")


def reversed_gradient():
    op = ow.primitive(lambda x: ow.tanh(x))
    op.defvjp(lambda g, y, x: -g * op(x) * x.shape[0])
    return op


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = torch.nn.Embedding(11, 8), torch.nn.Embedding(40, 8)
        self.mix, self.conv = torch.nn.Linear(8, 24), torch.nn.Conv1d(8, 8, 3, 2, 1)

    def forward(self, ids):
        batch, time = ids.shape
        x = self.words(ids) + self.places.weight[:time]
        q, k, v = self.mix(x).view(batch, time, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        y = y.transpose(1, 2).reshape(batch, time, 8)
        return {"pooled": y[:, -4:].mean(1), "rest": (self.conv(y.mT), None)}


def test_a_pytorch_model_runs_at_other_sizes(tmp_path):
    model, ids = Encoder().eval(), torch.randint(11, (3, 41))
    loaded = shipped(tmp_path, model, ids[:2, :9], shapes="batch time")
    for batch, time in [(2, 9), (1, 1), (3, 3), (1, 8), (3, 40)]:
        found, expected = loaded(ids[:batch, :time].numpy()), model(ids[:batch, :time])
        assert_close(found["pooled"], expected["pooled"], 1e-5)
        assert_close(found["rest"][0], expected["rest"][0], 1e-5)
        assert found["rest"][1] is None
    with pytest.raises(ow.ShapeError, match=r"not exported for \[3, 41\]"):
        loaded(ids)
    with pytest.raises(ow.ShapeError, match=r"takes shapes \[batch, time\], not \[41\]"):
        loaded(ids[0])
    with pytest.raises(DTypeError, match="must be int64, not float32"):
        loaded(ids.float())
    with pytest.raises(BoundsError):
        loaded(ids[:2, :9] + 11)


def test_branches_on_a_length_are_all_kept(tmp_path):
    def function(x):
        n = x.shape[0]
        return x.reshape(n // 4, 4).sum(1) if n % 4 == 0 else x[:5] * (2 if n > 300 else n)

    loaded = shipped(tmp_path, function, normal(6), shapes="n")
    for n in (1, 2, 4, 5, 8, 299, 301, 400):
        assert_close(loaded(normal(n)), function(normal(n)), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.shape[0] ** -0.5 + (1 - 1 / x.shape[0]) * 3,
        lambda x: (x * 1j).sum(0) / x.shape[0],
    ],
)
def test_floats_follow_the_length_that_they_come_from(tmp_path, function):
    loaded = shipped(tmp_path, function, normal(4), shapes="n")
    for n in (1, 4, 16):
        assert_close(loaded(normal(n)), function(normal(n)), 1e-6)


def test_pools_take_other_image_sizes(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3, padding=1), torch.nn.MaxPool2d(2))
    loaded = shipped(tmp_path, model, torch.ones(1, 1, 8, 12), shapes="_ _ h _")
    for x in (torch.randn(1, 1, 5, 12), torch.randn(1, 1, 16, 12)):
        assert_close(loaded(x), model(x), 1e-6)


@pytest.mark.parametrize(
    "function",
    [lambda x: (x, x.shape[0]), lambda x: (x[: 2 if x.shape[0] ** 0.5 > 2.5 else 1], 0)],
)
def test_pytorchs_compiler_guards_whatever_follows_from_a_length(function):
    op = ow.primitive(function)
    outer = lambda x: (y := op(x))[0] * y[1] + y[0].shape[0]  # noqa: E731
    torch.compiler.reset()
    compiled = torch.compile(outer, backend="aot_eager", dynamic=True, fullgraph=True)
    for n in (4, 9):
        assert_close(compiled(torch.ones(n)), outer(torch.ones(n)))


def test_our_modules_loops_groups_and_draws(tmp_path):
    layer, experts = nn.Linear(40, 40), normal(3, 40, 40)

    def function(x, groups):
        y = ow.grouped_matmul(layer(x), experts, groups)
        _, states = ow.scan(lambda h, y: (ow.tanh(h + y),) * 2, ow.zeros(40), y)
        return ow.dropout(states, 0.5) + ow.rfft(x).real[:, :1] + ow.sort(y)[0]

    loaded = shipped(tmp_path, function, normal(5, 40), np.zeros(5, int), shapes="t _, t")
    x, groups, results = ow.tensor(normal(7, 40), requires_grad=True), np.arange(7) % 3, []
    for op in (loaded, ow.primitive(function)):
        ow.seed(1)
        x.grad, y = None, op(x, groups)
        y.sum().backward()
        results.append([y.detach(), x.grad])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 1e-5)


def test_a_custom_gradient_is_kept(tmp_path):
    loaded = shipped(tmp_path, reversed_gradient(), normal(3), shapes="n")
    x = torch.tensor(normal(5), requires_grad=True)
    (first,) = torch.autograd.grad(loaded(x).sum(), x, create_graph=True)
    assert_close(first, -5 * x.tanh(), 1e-6)
    assert_close(torch.autograd.grad(first.sum(), x)[0], 25 * x.tanh(), 1e-6)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (lambda x: x / len(x), "n", "a trace for each length of n"),
        (lambda x: print(x) or x, "n", "because it prints"),
        (lambda x: x, "n m", "a name or _ for each axis"),
        (lambda x: (x, range(2)), "", "cannot return a range"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, function, shapes, message):
    with pytest.raises(ow.Error, match=message):
        shipped(tmp_path, function, normal(3), shapes=shapes)
    assert not list(tmp_path.iterdir())


def edited(folder, function, change, *arrays):
    ow.export(function, path := folder / "f.safetensors", *arrays)
    state = ow.load(path)
    change(contents := json.loads(state["opwright.export"]))
    ow.save(state | {"opwright.export": json.dumps(contents)}, path)
    return ow.load_exported(path)


def nodes_of(contents):
    return contents["variants"][0]["graph"]["nodes"]


def test_a_file_cannot_read_outside_an_array(tmp_path):
    def unchecked(contents):
        for node in nodes_of(contents):
            if node[0] == "check_index":
                node[0], node[4] = "alias", None

    x = normal(5)
    loaded = edited(tmp_path, lambda x, i: x[i], unchecked, x, np.arange(3))
    assert_equal(loaded(x, np.array([-(10**12), 2, 10**12])), x[[0, 2, 4]])


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (4, [0, 4, 1], "breaks the rule of its op, slice"),
        (4, [-1, 0, 1], "breaks the rule of its op, slice"),
        (4, [0, "__import__('os')", 1], "not a whole number"),
        (3, [1 << 60], "not a whole number under"),
        (0, "system", "lacks 'system'"),
        (1, [99], "damaged"),
    ],
)
def test_an_edited_graph_is_refused(tmp_path, field, value, message):
    def change(contents):
        next(x for x in nodes_of(contents) if x[0] == "slice")[field] = value

    with pytest.raises(ArgumentError, match=message):
        edited(tmp_path, lambda x: x[1:4] * 2, change, normal(5))


def test_no_edit_of_one_number_gets_past_the_errors(tmp_path):
    def function(x, i):
        return ow.softmax(ow.conv1d(x[None], x[:, None, :2], groups=3)[0, i].T @ x[:2], -1)[::2]

    def places(data):
        for n, item in enumerate(data):
            yield from places(item) if type(item) is list else [(data, n)] * (type(item) is int)

    def change(contents):
        data, n = rng.choice(list(places(nodes_of(contents))))
        data[n] = rng.choice([-1, 0, data[n] + 1, 10**6])

    rng, given, refused = random.Random(0), (normal(3, 6), np.arange(2)), 0
    for _ in range(40):
        try:
            edited(tmp_path, function, change, *given)(*given)
        except ow.Error:
            refused += 1
    assert refused > 20


def test_other_files_are_refused(tmp_path):
    with pytest.raises(ArgumentError, match=r"not written by ow\.export"):
        ow.load_exported(FIXTURES / "state-format-1.safetensors")
    with pytest.raises(ArgumentError, match="has format 2, and this release reads 1"):
        edited(tmp_path, lambda x: x + 1, lambda x: x.update(format=2), normal(2))


def expected_of_fixture(x):
    return np.tanh(x @ np.arange(6).reshape(3, 2) / 8).cumsum(0) / math.sqrt(2)


def test_format_1():
    loaded = ow.load_exported(FIXTURES / "export-format-1.safetensors")
    for x in (normal(1, 3), normal(9, 3)):
        assert_close(loaded(x), expected_of_fixture(x), 1e-6)


def test_format_1_as_the_name_of_our_op_in_a_torch_export():
    name = (FIXTURES / "torch-export-op-format-1.txt").read_text().strip()
    x = torch.tensor(normal(9, 3))
    ow.relu(x)  # It loads the bridge, as `torch.export.load` would.
    assert_close(torch.ops.opwright.call(name, [x])[0], expected_of_fixture(x.numpy()), 1e-6)


class Scaled(torch.nn.Module):
    def forward(self, x):
        if x.shape[0] > 50:
            raise ValueError("too long")
        return x * x.shape[0] ** -0.5


class Shipped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.op, self.encoder = reversed_gradient(), ow.from_torch(Encoder())
        self.scaled = ow.from_torch(torch.nn.Sequential(Scaled()))

    def forward(self, ids, x):
        return self.encoder(ids)["pooled"], self.op(x).reshape(-1, 1) + 1, self.scaled(x)


def test_a_torch_export_runs_in_another_process(tmp_path):
    model, ids, dim = Shipped(), torch.randint(11, (3, 20)), torch.export.Dim
    sizes = [{0: dim("batch", max=64), 1: dim("time", min=3, max=40)}, {0: dim("n", max=50)}]
    program = torch.export.export(model, (ids[:2, :9].clone(), torch.ones(4)), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "model.pt2")
    expected = [(x, Encoder()(x)["pooled"].detach()) for x in (ids, ids[:1, :3].clone())]
    torch.save(expected, tmp_path / "expected.pt")
    code = f"""
        import opwright, torch
        module = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        for ids, expected in torch.load({str(tmp_path / "expected.pt")!r}):
            x = torch.linspace(0, 1, 7, requires_grad=True)
            pooled, y, scaled = module(ids, x)
            torch.testing.assert_close(scaled, x / 7**0.5)
            y.sum().backward()
            torch.testing.assert_close(pooled, expected)
            torch.testing.assert_close(x.grad, -7 * x.tanh())
        print(opwright.stats().compiles + opwright.stats().cache_hits > 0)
    """
    assert run_python(code) == "True"


def test_our_op_is_known_if_pytorchs_loader_was_imported_first():
    code = "import torch._export.serde.serialize, opwright; print(torch.ops.opwright.call)"
    assert run_python(code) == "opwright.call"


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (lambda x: (x, 2 if x.shape[0] == 1 else 3), 1),
        (lambda x: (x, 2 if x.shape[0] == 5000 else 3), 5000),
        (lambda x: (x[:7] if x.shape[0] == 5000 else x, 3), 5000),
    ],
)
def test_an_export_refuses_a_length_at_which_its_recorded_results_are_wrong(function, length):
    op, module = ow.primitive(function), torch.nn.Module()
    module.forward = lambda x: (y := op(x))[0].sum() * y[1] + y[0].shape[0]
    sizes = [{0: torch.export.Dim("n")}]
    exported = torch.export.export(module, (torch.ones(4),), dynamic_shapes=sizes).module()
    assert exported(torch.ones(9)) == 36
    with pytest.raises(ow.ShapeError, match="was not exported for"):
        exported(torch.ones(length))


def test_each_op_comes_back_from_a_file(tmp_path):
    for case in (x for x in test_ops.CASES if x.name != "telemetry_probe"):
        arrays = test_ops.inputs_of(case)
        with ow.portable():
            loaded = shipped(tmp_path, case.ours, *arrays)
            results = (test_ops.as_list(op(*arrays)) for op in (loaded, ow.primitive(case.ours)))
            for found, expected in zip(*results, strict=True):
                assert_close(found, expected, 1e-12)


def test_a_refusal_names_the_line_that_needs_a_plain_length(tmp_path):
    def function(x):
        return x / len(x)

    with pytest.raises(ow.Error, match=r"return x / len\(x\)"):
        shipped(tmp_path, function, normal(3), shapes="n")
