"""Blueprints as JSON: reading, refusing, hashing, costing, drawing and grafting them."""

import copy
import inspect
import json
import pickle
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, both_modes, normal

import opwright as ow
from opwright import blueprint as bp
from opwright import nn
from opwright.blueprint import limits
from opwright.blueprint.format import entries
from opwright.blueprint.shapes import solver
from opwright.frontend.tracing.primitive import Primitive

FIXTURE = Path(__file__).parents[1] / "fixtures" / "blueprint-format-1.json"
PUBLISHED = json.loads((Path(__file__).parents[2] / "docs" / "blueprint.schema.json").read_text())


def node(name, op, *inputs, **options):
    return {"id": name, "op": op, "inputs": [*inputs]} | ({"options": options} if options else {})


def document(*nodes, shape=("batch", "time", 8), outputs=None, **more):
    inputs = {"x": {"shape": [*shape], "dtype": "float32"}}
    outputs = outputs or [nodes[-1]["id"]]
    return {"format": 1, "inputs": inputs, "nodes": [*nodes], "outputs": outputs} | more


GATED = document(
    node("up", "linear", "x", out_features=16),
    node("parts", "split", "up", sections=2, axis=-1),
    node("y", "multiply", "parts.0", "parts.1"),
)


@pytest.fixture
def own_ops():
    before = dict(entries.entries())
    yield
    entries.entries().clear()
    entries.entries().update(before)


def test_a_built_model_is_the_graph_and_is_fused():
    module = bp.load(GATED).build()
    theirs, reference = module.to_torch(), torch.nn.Linear(8, 16)
    reference.load_state_dict(theirs.up.state_dict())
    x = torch.tensor(normal(2, 3, 8))
    module(x.numpy()).sum().backward()
    expected = torch.mul(*reference(x).chunk(2, -1))
    expected.sum().backward()
    assert_close(theirs(x), expected)
    assert_close(module.up.weight.grad, reference.weight.grad)
    assert_close(copy.deepcopy(module)(x.numpy()), expected)
    with pytest.raises(ow.ShapeError, match=r"'x' must have the shape \[batch, time, 8\]"):
        module(ow.ones((3, 8)))
    names = ["sin", "abs", "sqrt", "softmax"]
    long = document(*map(node, "abcd", names, "xabc"))
    assert len(ow.explain(bp.load(long).build(), normal(2, 3, 8)).kernels) == 1


def test_the_catalogue_has_every_primitive_of_the_library_and_is_json():
    found = json.loads(json.dumps(bp.catalogue()))
    assert {name for name in ow.__all__ if isinstance(getattr(ow, name), Primitive)} <= found.keys()
    assert found["swish"]["op"] == "silu"
    assert found["stateful_update"]["outputs"] == 2
    assert [x["kind"] for x in found["attention"]["inputs"]] == ["required"] * 3 + ["optional"]
    for name in found.keys() & set(ow.__all__) - {"split"}:
        own = set(inspect.signature(getattr(ow, name)).parameters)
        listed = {x["name"] for x in found[name]["inputs"]} | found[name]["options"].keys()
        assert own - listed <= {"device", "requires_grad", "key"}


def test_a_registered_op_gets_its_weights_from_its_signature(own_ops):
    @bp.register
    @ow.primitive(shapes="... d, d rank, rank, 2 -> ... rank")
    def mixed(x, basis, bias, gains, *, power=1):
        return gains[0] * (x @ basis + bias) ** power + gains[1]

    module = bp.load(document(node("m", "mixed", "x", rank=3, power=2))).build()
    x = normal(2, 3, 8)
    assert_close(module(x), (x @ module.m.basis.numpy()) ** 2 + 1)
    assert module.m.basis.shape == (8, 3)
    with pytest.raises(ow.Error, match="The library has an op named 'relu'"):
        bp.register(mixed, "relu")


def test_the_published_schema_is_current_and_tells_good_from_bad():
    assert bp.schema() == PUBLISHED
    jsonschema.validate(GATED, PUBLISHED)
    jsonschema.validate(json.loads(FIXTURE.read_text()), PUBLISHED)
    for wrong in (GATED | {"format": 2}, GATED | {"more": 1}, document(node("a", "eval", "x"))):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, PUBLISHED)


def test_format_1_opens_and_is_written_back_unchanged():
    model = bp.load(FIXTURE)
    assert model.to_dict() == json.loads(FIXTURE.read_text())
    assert bp.load(GATED).to_dict() == GATED
    module, x = model.build(), normal(2, 3, 4)
    h = (x.reshape(6, 4) @ (w := module.w.numpy()).T @ w.T + module.b.bias.numpy())[:, ::2] * [1, 2]
    for calls in (0, 1):
        assert_close(module(x), np.minimum(h, 0.5) + calls)


def doubling(count):
    return document(
        *(node(f"n{n + 1}", "concat", *[f"n{n}" if n else "x"] * 2) for n in range(count)),
        shape=[8],
    )


REFUSED = {
    "another format": ("format", None, GATED | {"format": 2}),
    "true as a format": ("format", None, GATED | {"format": True}),
    "not an object": ("format", None, [GATED]),
    "an unknown key": ("format", "a", document(node("a", "relu", "x") | {"code": "1"})),
    "no outputs": ("format", None, GATED | {"outputs": []}),
    "a line break in a name": ("format", None, document(node("a\nb", "relu", "x"))),
    "an id twice": ("duplicate", "a", document(node("a", "relu", "x"), node("a", "tanh", "x"))),
    "an input's name": ("duplicate", "x", document(node("x", "relu", "x"))),
    "a result's name": (
        "duplicate",
        "a.0",
        document(node("a", "relu", "x"), node("a.0", "abs", "x")),
    ),
    "a weight's name": (
        "duplicate",
        "a.weight",
        document(node("a", "rms_norm", "x"), node("a.weight", "abs", "x")),
    ),
    "no such input": ("dangling", "a", document(node("a", "relu", "z"))),
    "no such output": ("dangling", "z", GATED | {"outputs": ["z"]}),
    "no such result": ("dangling", "parts", GATED | {"outputs": ["parts.2"]}),
    "a loop": ("cycle", "a", document(node("a", "relu", "a"))),
    "an unused cycle": (
        "cycle",
        "a",
        document(node("a", "relu", "b"), node("b", "abs", "a"), outputs=["x"]),
    ),
    "an import": ("unknown_op", "a", document(node("a", "os.system", "x"))),
    "not an op": ("unknown_op", "a", document(node("a", "load", "x"))),
    "too few": ("arity", "a", document(node("a", "add", "x"))),
    "none of many": ("arity", "a", document(node("a", "concat"))),
    "too many": ("arity", "a", document(node("a", "relu", "x", "x"))),
    "which result": ("arity", "parts", GATED | {"outputs": ["parts"]}),
    "an unknown option": ("option", "a", document(node("a", "softmax", "x", dim=1))),
    "a missing option": ("option", "a", document(node("a", "top_k", "x"))),
    "text as a number": ("option", "a", document(node("a", "linear", "x", out_features="8"))),
    "true as a number": ("option", "a", document(node("a", "softmax", "x", axis=True))),
    "a negative width": ("option", "a", document(node("a", "linear", "x", out_features=-1))),
    "a wrong choice": ("option", "a", document(node("a", "gelu", "x", approximate="fast"))),
    "NaN": ("option", "a", document(node("a", "rms_norm", "x", eps=float("nan")))),
    "an unknown size": ("option", "a", document(node("a", "reshape", "x", shape=["rows", -1]))),
    "no such axis": ("shape", "a", document(node("a", "softmax", "x", axis=3))),
    "unequal parts": (
        "shape",
        "a",
        document(node("a", "split", "x", sections=3, axis=-1), outputs=["a.0"]),
    ),
    "two names": (
        "shape",
        "b",
        document(node("a", "permute", "x", axes=[1, 0, 2]), node("b", "add", "x", "a")),
    ),
    "a name and a number": ("shape", "a", document(node("a", "matmul", "x", "x"))),
    "a negative length": ("shape", "x", document(node("a", "relu", "x"), shape=[-1])),
    "floats as ids": (
        "dtype",
        "a",
        document(node("a", "embedding", "x", num_embeddings=3, embedding_dim=2)),
    ),
    "complex": ("dtype", "b", document(node("a", "fft", "x"), node("b", "layer_norm", "a"))),
    "no such dtype": ("dtype", "x", GATED | {"inputs": {"x": {"shape": [8], "dtype": "object"}}}),
    "no width": ("unresolved", "a", document(node("a", "linear", "x"))),
    "any kernel would do": (
        "unresolved",
        "a",
        document(node("a", "conv1d", "x", out_channels=2), shape=[1, 3, 9]),
    ),
    "a named width": ("unresolved", "a", document(node("a", "rms_norm", "x"), shape=["d"])),
    "updating data": (
        "wiring",
        "a",
        document(node("m", "mean", "x", axis=0), node("a", "batch_norm", "x", "m"), shape=[4, 8]),
    ),
    "nodes": ("limit", None, GATED | {"nodes": [{}] * (limits.NODES + 1)}),
    "a width": ("limit", "a", document(node("a", "linear", "x", out_features=10**12))),
    "parameters": (
        "limit",
        None,
        document(node("a", "linear", "x", out_features=2**20), shape=[2**20]),
    ),
    "elements": ("limit", "n38", doubling(50)),
    "results": ("limit", "a", document(node("a", "unstack", "x"), shape=[10**9], outputs=["a.0"])),
    "depth": (
        "limit",
        "a",
        document(node("a", "reshape", "x", shape=json.loads("[" * 99 + "]" * 99))),
    ),
}


@pytest.mark.parametrize(("code", "at", "given"), REFUSED.values(), ids=REFUSED)
def test_a_fault_is_refused_with_its_code_and_node(code, at, given):
    bp.load(GATED)
    modules, compiles = set(sys.modules), ow.stats().compiles
    with pytest.raises(bp.BlueprintError) as caught:
        bp.load(given)
    assert (caught.value.code, caught.value.node) == (code, at), caught.value.message
    assert pickle.loads(pickle.dumps(caught.value)).to_dict() == caught.value.to_dict()
    assert (set(sys.modules), ow.stats().compiles) == (modules, compiles)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    given = document(node("añ語", "relu", "x"))
    text = json.dumps(given, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    assert bp.load(tmp_path / "a.json").to_dict() == given


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "format"),
        (b'"\xe9"', "format"),
        (b"[" * 10**5, "limit"),
        (b'{"a":1,"a":2}', "duplicate"),
    ],
    ids=["empty", "latin-1", "deep", "a key twice"],
)
def test_damaged_files(tmp_path, content, code):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(bp.BlueprintError, check=lambda error: error.code == code):
        bp.load(str(tmp_path / "a.json"))


@pytest.mark.parametrize("direction", ["forwards", "backwards"])
def test_a_deep_graph_takes_a_bounded_number_of_visits_for_each_node(direction, monkeypatch):
    visits, visit = [], solver.Solution._visit
    monkeypatch.setattr(solver.Solution, "_visit", lambda *args: visits.append(visit(*args)))
    width = {"out_features": 8} if direction == "forwards" else {}
    nodes = [node("n0", "linear", "x", **width)]
    nodes += [node(f"n{n + 1}", "tanh", f"n{n}") for n in range(2000)]
    model = bp.load(document(node("y", "add", "n2000", "x"), *nodes[::-1], outputs=["y"]))
    assert len(visits) <= 2002 * (1 if direction == "forwards" else 3)
    assert bp.load(model.to_dict()).hash() == model.hash()


def test_the_hash_is_of_what_is_computed():
    def hashed(*nodes, **more):
        return bp.load(document(*nodes, **more)).hash()

    a, b = node("a", "swish", "x"), node("b", "softmax", "x")
    plain = hashed(a, b, node("y", "subtract", "a", "b"))
    respelled = [node("p", "subtract", "q.0", "r"), node("r", "softmax", "x", axis=-1)]
    unused = node("z", "rms_norm", "x")
    assert (
        hashed(*respelled, unused, node("q", "silu", "x"), outputs=["p"], shape=["n", "t", 8])
        == plain
    )
    probes = [node(x, "telemetry_probe", x[0]) | {"options": {"name": "p"}} for x in ("a_", "b_")]
    assert hashed(a, b, *probes, outputs=["x"]) == hashed(*probes[::-1], b, a, outputs=["x"])
    norms = node("a", "rms_norm", "x"), node("b", "rms_norm", "x")
    tied = node("a", "rms_norm", "x", "w"), node("b", "rms_norm", "x", "w")
    different = [
        plain,
        hashed(a, b, node("y", "subtract", "b", "a")),
        hashed(a, b, node("y", "subtract", "a", "b"), shape=["batch", "batch", 8]),
        hashed(a, node("b", "softmax", "x", axis=0), node("y", "subtract", "a", "b")),
        hashed(a, b, *probes, node("y", "subtract", "a", "b")),
        *(hashed(a, b, outputs=[*x]) for x in ("ab", "ba")),
        *(hashed(node("y", "add", "x", x)) for x in (1, 2)),
        *(
            hashed(node("y", "linear", "x", out_features=n, bias=x))
            for n in (2, 3)
            for x in (True, False)
        ),
        *(
            hashed(node("y", "dropout", "x", **x))
            for x in ({}, {"training": True}, {"training": False})
        ),
        *(hashed(*GATED["nodes"][:2], outputs=[f"parts.{n}"]) for n in (0, 1)),
        *(hashed(*norms, node("y", "multiply", "a", x)) for x in "ab"),
        hashed(*tied, node("y", "multiply", "a", "b"), parameters={"w": {}}),
    ]
    assert len(set(different)) == len(different)


def test_the_cost_is_counted():
    cost, rows = bp.load(GATED).cost(batch=2, time=5), 10
    assert (cost.parameters, cost.flops) == (8 * 16 + 16, rows * (2 * 8 * 16 + 16 + 8))
    assert cost.bytes == 4 * (rows * (8 + 16) + 8 * 16 + 16 + rows * 3 * 8)
    with pytest.raises(bp.BlueprintError, match="Give a length for 'time'"):
        bp.load(GATED).cost(batch=2)


def test_a_length_can_be_fixed_for_weights_that_need_it():
    given = document(
        node("t", "swapaxes", "x", axis1=1, axis2=2), node("y", "linear", "t", out_features=2)
    )
    assert bp.load(given, time=5).build().y.weight.shape == (2, 5)


@both_modes
def test_a_module_follows_its_mode_and_keeps_its_statistics(compiled):
    given = document(
        node("forward", "batch_norm", "x"), node("y", "dropout", "forward"), shape=["n", 8]
    )
    module, reference, x = bp.load(given).build(), torch.nn.BatchNorm1d(8), normal(6, 8)
    call = compiled(lambda x: module(x))
    assert (call(x).numpy() == 0).any()
    reference(torch.tensor(x))
    assert_close(module.state_dict()["forward.running_var"], reference.running_var)
    module.eval()
    assert_close(call(x), reference.eval()(torch.tensor(x)))


def test_a_gate_follows_a_probe_that_nothing_uses():
    ow.telemetry.reset()
    module = bp.load(
        document(
            node("probe", "telemetry_probe", "x") | {"options": {"name": "seen"}},
            node("mean", "telemetry_metric") | {"options": {"name": "seen", "field": "mean"}},
            node("y", "gate_by_metric", "x", 0.0, "mean", threshold=0.5),
        )
    ).build()
    assert [module(ow.ones((1, 1, 8))).sum().item() for _ in range(2)] == [0, 8]


def test_names_stay_text_in_a_picture():
    model = bp.load(document(node('a"]; b --> <c> \\', "relu", "x"), shape=[2]))
    assert (
        model.draw("graphviz").splitlines()[2]
        == r'  n1 [label="a\"]; b --> <c> \\\nrelu", shape=box];'
    )
    lines = model.draw().splitlines()
    assert lines[2] == '  n1["a#34;]#59; b --#62; #60;c#62; #92;<br>relu"]'
    assert lines[4:] == [f'  n{n} -->|"float32[2]"| n{n + 1}' for n in (0, 1)]


# Grafting

SEED = document(node("up", "linear", "x"), node("y", "multiply", "up", "x"), shape=["n", 8])


@pytest.mark.parametrize("library", ["eager", "jit", "torch"])
def test_a_graft_starts_as_the_identity_and_is_blended_in(library):
    layers = torch.nn if library == "torch" else nn
    host = layers.Sequential(layers.Linear(4, 8), layers.Tanh())
    x = (torch if library == "torch" else ow).tensor(normal(5, 4))
    call = ow.jit(lambda x: host(x)) if library == "jit" else host
    before, keys = call(x), list(host.state_dict())
    grown = bp.graft(host, "0", bp.load(SEED))
    assert_equal(call(x), before)
    assert host[0].out_features == 8

    compiles, grown.alpha = ow.stats().compiles, 0.25
    found = call(x)
    assert ow.stats().compiles == compiles
    weight, bias = (torch.tensor(w.tolist(), requires_grad=True) for w in grown.parameters())
    h = torch.tensor(host[0].layer(x).tolist())
    expected = (0.75 * h + 0.25 * h * (h @ weight.T + bias)).tanh()
    assert_close(found, expected)
    for y in (found, expected):
        y.sum().backward()
    assert_close(next(grown.parameters()).grad, weight.grad)
    assert len([*host.parameters()]) == 4

    grown.remove()
    assert_equal(call(x), before)
    assert list(host.state_dict()) == keys


def test_a_graft_that_is_off_cannot_poison_its_host():
    poison = document(node("a", "log", "x"), node("y", "attention", "a", "a", "a"), shape=["n", 8])
    host, x = torch.nn.Sequential(torch.nn.Linear(4, 8)).double(), torch.randn(5, 4).double()
    (expected,) = torch.autograd.grad(host(x).square().sum(), host[0].weight)
    bp.graft(host, "0", bp.load(poison))
    assert_equal(torch.autograd.grad(host(x).square().sum(), host[0].weight)[0], expected)


def test_a_graft_must_fit():
    host = nn.Sequential(nn.Linear(4, 8))
    with pytest.raises(bp.BlueprintError, match="no layer '1'"):
        bp.graft(host, "1", bp.load(SEED))
    with pytest.raises(ow.ShapeError, match="must give what it takes"):
        bp.graft(host, "0", bp.load(document(node("y", "sum", "x"))))
    assert np.shape(host(ow.ones((1, 4)))) == (1, 8)


@pytest.mark.parametrize("formula", ["time-1", "time/2+1", "time/2+time/2", "batch+time"])
def test_a_formula_is_written_as_it_was_read(formula):
    given = document(node("y", "arange", start=formula), shape=["batch", "time"])
    assert bp.load(given).to_dict()["nodes"][0]["options"] == {"start": formula}


def test_a_length_is_described_by_its_own_name():
    given = document(node("y", "getitem", "x", index=["...", [1, None, None]]), shape=["b", "t"])
    assert bp.load(given).shapes()["y"] == ("b", "t-1")


@pytest.mark.parametrize(
    ("last", "shape", "expected"),
    [
        (node("y", "relu", "x"), [*"abcdef"], (*"abcdef",)),
        (node("y", "attention", "x", "x", "x", causal=True), [*"bht", 64], (*"bht", 64)),
        (node("y", "reshape", "x", shape=[-1, 9, 128]), ["t"], ("t/1152", 9, 128)),
        (node("y", "top_k", "x", k=50_000), ["t"], ("t",)),
    ],
)
def test_named_lengths_may_be_many_long_and_divisible(last, shape, expected):
    assert bp.load(document(last, shape=shape)).shapes()["y"] == expected


def test_a_length_with_no_name_can_be_given():
    model = bp.load(document(node("y", "exp", "x"), shape=[None, "t"]))
    assert model.cost(size=3, t=2).flops == 6
    assert bp.load(model.to_dict()).hash() == model.hash()


def test_first_values_count_in_the_hash_and_are_checked():
    def model(name, role="parameters", **facts):
        given = {role: {name: {"shape": [8], **facts}}}
        return bp.load(document(node("y", "add", "x", name), **given))

    assert model("bias").hash() == model("b", start=0).hash() != model("b").hash()
    assert bp.load(model("b", start="-inf").to_dict()).build().b.tolist() == [-np.inf] * 8
    for code, facts in (
        ("dtype", {"dtype": "int8", "start": 300}),
        ("limit", {"shape": [1 << 36, 1, 1, 8]}),
    ):
        with pytest.raises(bp.BlueprintError, check=lambda error: error.code == code):  # noqa: B023
            model("s", "state", **facts)


def test_odd_text_is_refused_or_works():
    with pytest.raises(bp.BlueprintError):
        bp.load(document(node("y", "gelu", "x", approximate="\ud800")))
    with pytest.raises(bp.BlueprintError, match="cannot also hold"):
        weights = {"w": {"shape": [8]}, "w.b": {"shape": [8]}}
        bp.load(document(node("y", "add", "w", "w.b"), parameters=weights))
    assert not bp.load(document(node("training", "layer_norm", "x"))).build().eval().training


def test_a_graft_is_not_skipped_by_pytorchs_fast_path():
    host, x = (
        torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(),
        torch.randn(1, 5, 8),
    )
    bp.graft(host, "linear2", bp.load(document(node("y", "multiply", "x", 3)))).alpha = 1
    expected = host(x)
    with torch.no_grad():
        assert_close(host(x), expected)


TRIPLE = document(node("y", "multiply", "x", 3))


@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
def test_a_graft_on_any_part_of_pytorchs_encoder_has_an_effect_or_is_refused():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    host, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    real = torch.arange(5) < torch.tensor([[5], [3]])
    plain = host(x, src_key_padding_mask=~real)[real]
    with pytest.raises(bp.BlueprintError, match="Name the attention itself"):
        bp.graft(host, "layers.0.self_attn.out_proj", bp.load(TRIPLE))
    for name in ("layers.0", "layers.0.self_attn", "layers.0.norm1", "layers.1.linear2"):
        grown = bp.graft(host, name, bp.load(TRIPLE))
        grown.alpha = 1
        expected = host(x, src_key_padding_mask=~real)[real]
        assert not torch.allclose(expected, plain, atol=1e-3)
        with torch.no_grad():
            assert_close(host(x, src_key_padding_mask=~real)[real], expected, 1e-5)
        grown.remove()


def model_that_uses(layers, use):
    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.first, self.inner = layers.Tanh(), layers.Linear(8, 8)
            self.steps = [self.inner]

        def forward(self, x):
            return use(self, self.first(x))

    return Model()


BYPASSES = {
    "weights": lambda self, x: x @ self.inner.weight,
    "another reference": lambda self, x: self.steps[0](x),
    "in evaluation": lambda self, x: self.inner(x) if self.training else x @ self.inner.weight,
}


@pytest.mark.parametrize("use", BYPASSES.values(), ids=BYPASSES)
@pytest.mark.parametrize(("layers", "xp"), [(nn, ow), (torch.nn, torch)], ids=["ours", "torch"])
def test_a_graft_that_the_model_goes_around_is_refused(layers, xp, use):
    host, x = model_that_uses(layers, use), xp.ones((1, 2, 8))
    before, own = host.eval()(x), set(vars(host))
    grafts = [bp.graft(host, name, bp.load(TRIPLE)) for name in ("inner", "first")]
    if use is BYPASSES["in evaluation"]:
        host.train()(x)
    for model in (host, copy.deepcopy(host)):
        with pytest.raises(bp.BlueprintError, match="uses 'inner' without calling it"):
            model.eval()(x)
    for grown in grafts:
        grown.remove()
        assert_equal(host(x), before)
    assert set(vars(host)) == own


def test_a_grafted_layer_may_be_read_as_well_as_called_and_need_not_always_run():
    host = model_that_uses(
        nn, lambda self, x: self.inner(x @ self.inner.weight) if len(x) > 1 else x
    )
    x = ow.ones((2, 1, 8))
    before = host(x[:1]), host(x)
    bp.graft(host, "inner", bp.load(TRIPLE)).alpha = 1
    assert_close(host(x[:1]), before[0])
    assert_close(host(x), 3 * before[1])


def two_lengths(*nodes):
    inputs = {"x": {"shape": ["batch", 8]}, "y": {"shape": ["time", 8]}}
    return document(*nodes) | {"inputs": inputs}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: ow.concat([x, y]), ("batch+time", 8)),
        (lambda x, y: ow.concat([x, y, y])[1:], ("batch+2*time-1", 8)),
        (lambda x, y: (x @ y.T).reshape(-1, 2), ("batch*time/2", 2)),
        (lambda x, y: x.reshape(len(x), 2, -1), ("batch", 2, 4)),
        (lambda x, y: ow.zeros((len(x) + len(y), len(x) * len(y))), ("batch+time", "batch*time")),
        (lambda x, y: x[: int(len(x) ** 0.5)], (None, 8)),
    ],
)
def test_an_ops_shapes_are_formulas_of_the_named_lengths(own_ops, function, expected):
    bp.register(ow.primitive(function), name="own")
    assert bp.load(two_lengths(node("z", "own", "x", "y"))).shapes()["z"] == expected


def test_a_complaint_speaks_of_named_lengths_by_their_names():
    with pytest.raises(bp.BlueprintError, match=r"the shape \(batch\*time, 3\) from \(batch, 8\)"):
        bp.load(two_lengths(node("z", "reshape", "x", shape=["batch*time", 3])))
