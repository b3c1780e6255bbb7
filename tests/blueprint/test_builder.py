"""The model builder, on every backend, against PyTorch."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal, run_python
from torch.nn import functional

import opwright as ow
from opwright import blueprint as bp
from opwright.blueprint import IOKey, Model, Operator, PrimitiveModel, models
from opwright.blueprint.run.backends import REGISTERED
from opwright.blueprint.run.running import Run

BACKENDS = [bp.NumpyBackend, bp.TorchBackend, bp.JaxBackend, bp.MlxBackend]


@pytest.fixture(params=BACKENDS, ids=lambda kind: kind.name)
def backend(request):
    return request.param()


@pytest.fixture(autouse=True)
def no_functions_are_left_registered():
    yield
    REGISTERED.clear()


class Keyed(PrimitiveModel):
    def __init__(self, key, name=None, **ports):
        ports = {"input": IOKey("input"), **ports}
        super().__init__(
            key, name=name, **ports, **({} if "output" in ports else {"output": IOKey()})
        )


def chain(*layers):
    model = Model()
    for layer in layers:
        model += layer
    return model


def refused(code, *words):
    def check(error):
        return error.code == code and all(word in error.message for word in words)

    return pytest.raises(bp.BlueprintError, check=check)


def check_against_torch(compiled, data, reference):
    """`reference` takes all the arrays by key, in float64, and gives the output."""
    backend, params = compiled.backend, compiled.randomize_params()
    leaves = {
        key: torch.tensor(np.float64(backend.to_numpy(x)), requires_grad=True)
        for key, x in params.items()
    }
    expected = reference(leaves | {key: torch.tensor(np.float64(x)) for key, x in data.items()})
    seed = normal(*expected.shape, seed=5)
    expected.backward(torch.tensor(np.float64(seed)))
    data = {key: backend.array(x) for key, x in data.items()}
    outputs, gradients = compiled.evaluate(params, data, {"output": backend.array(seed)})
    for found in (outputs["output"], compiled.evaluate(params, data)["output"]):
        assert type(found) is type(backend.array(seed))
        assert_close(backend.to_numpy(found), expected, 1e-5)
    assert gradients.keys() == leaves.keys()
    for key, leaf in leaves.items():
        assert_close(backend.to_numpy(gradients[key]), leaf.grad, 1e-5)


def register_cube():
    for kind in BACKENDS[1:]:
        kind.register_primitive("cube", lambda x: x * x * x)
    bp.NumpyBackend.register_primitive("cube", lambda x: x**3, lambda g, y, x: 3 * x * x * g)


# Backends


def test_built_in_layers_are_fused_on_both_sides_of_a_foreign_one(backend):
    register_cube()
    model = chain(models.Linear(6, name="up")(input="x"), models.Tanh()(output="h"))
    model += Keyed("cube")(output="cubed")
    model |= models.Sigmoid()(input="h", output="gate")
    model += models.Multiply()(right="cubed")
    model += models.Add()(right="h")
    model += models.Linear(3, name="down")(output="output")
    compiled = bp.compile(model=model, backend=backend, shapes={"x": [4, 5]}, data_keys={"x"})

    def reference(t):
        h = functional.linear(t["x"], t["up.weight"], t["up.bias"]).tanh()
        return functional.linear(h.sigmoid() * h**3 + h, t["down.weight"], t["down.bias"])

    check_against_torch(compiled, {"x": normal(4, 5)}, reference)
    assert [isinstance(stage, Run) for stage in compiled._stages] == [True, False, True]
    first = compiled._stages[0]
    arrays = [np.ones(compiled.shapes[key], "f") for key in first.inputs]
    assert len(ow.explain(first.op, *arrays, training=True).kernels) == 1


@ow.primitive(shapes="... d, d -> ... d")
def snake(x, alpha, *, power=2):
    return x + ow.sin(alpha * x) ** power / alpha


def test_a_primitive_is_a_node_with_no_further_code(backend):
    model = chain(snake, PrimitiveModel(snake, name="odd", power=3)(alpha=IOKey("a", start=0.5)))
    compiled = bp.compile(model, backend, shapes={"input": ["batch", 5]})
    assert_equal(backend.to_numpy(compiled.randomize_params()["a"]), np.full(5, 0.5))

    def reference(t):
        h = t["input"] + (t["snake_0.alpha"] * t["input"]).sin() ** 2 / t["snake_0.alpha"]
        return h + (t["a"] * h).sin() ** 3 / t["a"]

    check_against_torch(compiled, {"input": normal(4, 5)}, reference)


class TorchDoubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_each_library_keeps_its_own_custom_gradient(backend):
    in_mlx = mx.custom_function(lambda x: x + 0)
    in_mlx.vjp(lambda x, grad, output: 2 * grad)
    bp.MlxBackend.register_primitive("doubled", in_mlx)
    bp.TorchBackend.register_primitive("doubled", TorchDoubled.apply)
    bp.JaxBackend.register_primitive("doubled", jax.custom_gradient(lambda x: (x, lambda g: 2 * g)))
    bp.NumpyBackend.register_primitive("doubled", np.copy, lambda grad, output, x: 2 * grad)
    model = chain(models.Linear(3, bias=False)(weight="w"), Keyed("doubled"), models.Sin())
    compiled = bp.compile(model, backend, shapes={"input": [4, 5]})
    check_against_torch(
        compiled, {"input": normal(4, 5)}, lambda t: TorchDoubled.apply(t["input"] @ t["w"].T).sin()
    )


def test_numpy_needs_a_gradient_only_where_one_passes():
    bp.NumpyBackend.register_primitive("cube", lambda x: x**3)
    data, seed = {"input": normal(2, 3)}, {"output": np.ones((2, 3), "f")}
    before, after = (
        bp.compile(chain(*layers), bp.NumpyBackend(), shapes={"input": [2, 3]})
        for layers in ([Keyed("cube"), models.Linear(3)], [models.Linear(3), Keyed("cube")])
    )
    _, gradients = before.evaluate(before.randomize_params(), data, seed)
    assert_close(gradients["linear_0.weight"], np.tile((data["input"] ** 3).sum(0), (3, 1)))
    with pytest.raises(ow.Error, match="NumPy cannot differentiate 'cube'"):
        after.evaluate(after.randomize_params(), data, seed)


def test_complex_gradients_agree_on_all_backends(backend):
    model = chain(models.Multiply()(left="x", right=IOKey("w", shape=[4], differentiable=True)))
    model += models.FourierTransform()
    compiled = bp.compile(model, backend, shapes={"x": [4]})
    x, seed = normal(4), (normal(4, seed=1) + 1j * normal(4, seed=2)).astype(np.complex64)
    w = torch.ones(4, requires_grad=True)
    torch.fft.fft(torch.tensor(x) * w).backward(torch.tensor(seed))
    _, gradients = compiled.evaluate(compiled.randomize_params(), {"x": x}, {"output": seed})
    assert_close(backend.to_numpy(gradients["w"]), w.grad, 1e-5)


def test_a_seed_gives_the_same_weights_everywhere_and_they_start_as_in_pytorch():
    model, found = chain(models.Linear(300), models.LayerNorm()), []
    for kind in BACKENDS:
        ow.seed(1)
        params = bp.compile(model, kind(), shapes={"input": [2, 100]}).randomize_params()
        found.append({key: kind().to_numpy(x) for key, x in params.items()})
        np.testing.assert_equal(found[-1], found[0])
    for key in ("linear_0.weight", "linear_0.bias"):
        assert 0.095 < np.abs(found[0][key]).max() <= 0.1
    assert_equal(found[0]["layer_norm_0.weight"], np.ones(300))
    assert_equal(found[0]["layer_norm_0.bias"], np.zeros(300))


def test_dropout_differs_between_runs_and_calls_and_is_off_for_inference(backend):
    register_cube()
    model = chain(models.Dropout(0.5)(output=IOKey("a")), Keyed("cube"), models.Dropout(0.5))
    compiled = bp.compile(model, backend, shapes={"input": [400]})
    ones = {"input": np.ones(400, "f")}
    outputs, gradients = compiled.evaluate(ones, {}, {"a": ones["input"]})
    assert_equal(backend.to_numpy(gradients["input"]), backend.to_numpy(outputs["a"]))
    fixed, again, free = (
        backend.to_numpy(compiled.evaluate({}, ones, key=key)["output"]) for key in (1, 1, None)
    )
    assert_equal(fixed, again)
    assert 0.15 < (fixed > 0).mean() < 0.35
    assert (fixed != free).any()
    calm = bp.compile(model, backend, shapes={"input": [400]}, inference=True).evaluate({}, ones)
    assert_equal(backend.to_numpy(calm["output"]), ones["input"])


def test_evaluate_is_a_plain_function_for_jax():
    register_cube()
    model = chain(models.Linear(3), Keyed("cube"), models.Sum())
    compiled = bp.compile(model, bp.JaxBackend(), shapes={"input": [2, 4]})
    params, data = compiled.randomize_params(), {"input": jnp.array(normal(2, 4))}
    found = jax.jit(jax.grad(lambda p: compiled.evaluate(p, data)["output"]))(params)
    _, expected = compiled.evaluate(params, data, {"output": 1.0})
    assert_close(found["linear_0.weight"], expected["linear_0.weight"])


def test_importing_loads_no_backend():
    code = "import sys, opwright.blueprint as b; b.TorchBackend.register_primitive('a', abs)"
    assert run_python(code + "; print({'torch', 'jax', 'mlx'} & {*sys.modules})") == "set()"


# Layers of one's own


def test_values_reach_the_function_and_its_result_is_measured():
    bp.TorchBackend.register_primitive("reshape", lambda x, shape: x.flip(0).reshape(shape))
    model = chain(Keyed("reshape", shape=IOKey("shape", value=(3, 8))), models.Linear(2))
    model += models.Reshape((-1,))
    compiled = bp.compile(model, bp.TorchBackend(), shapes={"input": [4, 6]})

    def reference(t):
        h = t["input"].flip(0).reshape(3, 8)
        return functional.linear(h, t["linear_0.weight"], t["linear_0.bias"]).flatten()

    check_against_torch(compiled, {"input": normal(4, 6)}, reference)
    with refused("backend", "JaxBackend", "It has one on TorchBackend"):
        bp.compile(model, bp.JaxBackend(), shapes={"input": [4, 6]})


class Strided(Keyed):
    def __init__(self, channels, error=0):
        self.channels, self.error, self.stride = channels, error, 2
        weight = IOKey("weight", shape=(channels, None, 3), differentiable=True)
        super().__init__("strided", weight=weight, stride=IOKey("stride", value=2))

    def set_constraints(self, updates):
        if (shape := self.input.shape) is not None:
            updates |= self.weight.set_shape((self.channels, shape[1], 3))
            length = (shape[2] - 3) // self.stride + 1 + self.error
            updates |= self.output.set_shape((shape[0], self.channels, length))


@pytest.mark.parametrize("batch", [2, None, "batch"])
def test_constraints_shape_the_weights_and_what_follows(batch):
    bp.TorchBackend.register_primitive("strided", lambda x, w, n: functional.conv1d(x, w, stride=n))
    model = chain(Strided(4), models.Linear(2, bias=False)(weight="w"))
    compiled = bp.compile(model, bp.TorchBackend(), shapes={"input": [batch, 3, 11]})
    assert (compiled.shapes["strided_0.weight"], compiled.shapes["w"]) == ((4, 3, 3), (2, 5))
    check_against_torch(
        compiled,
        {"input": normal(2, 3, 11)},
        lambda t: functional.conv1d(t["input"], t["strided_0.weight"], stride=2) @ t["w"].T,
    )
    with refused("shape", "strided_0"):
        bp.compile(chain(Strided(4, error=1)), bp.TorchBackend(), shapes={"input": [batch, 3, 11]})


def test_a_function_that_random_values_do_not_suit_declares_its_shape():
    bp.NumpyBackend.register_primitive("cholesky", lambda x: np.linalg.cholesky(x - 1))
    with refused("shape", "LinAlgError"):
        bp.compile(chain(Keyed("cholesky")), bp.NumpyBackend(), shapes={"input": [2, 2]})
    square = IOKey(shape=("n", "n"))
    model = chain(Keyed("cholesky", input=square, output=square), models.Sum())
    compiled = bp.compile(model, bp.NumpyBackend(), shapes={"input": [2, None]})
    assert compiled.evaluate({}, {"input": 1 + 4 * np.eye(2, dtype="f")})["output"] == 4


class Softsign(Operator):
    def __init__(self, scale):
        self.scale = scale
        ports = {"input": IOKey("input"), "scale": IOKey(value=scale), "output": IOKey("output")}
        super().__init__("softsign", name="Softsign", **ports)

    def create_model(self):
        model, x = Model(), IOKey("input")
        model |= models.Power(exponent=2)(input=x, output="squared")
        model |= models.Add()(left="squared", right=self.scale, output="shifted")
        model |= models.Divide()(left=x, right="shifted", output=IOKey("output"))
        return model


def test_a_composite_runs_anywhere_and_a_backend_may_replace_it(backend):
    bp.TorchBackend.register_primitive("softsign", lambda x, scale: x + scale)
    model = chain(Softsign(1.0), Softsign(2.0))
    x = normal(5)
    h = x / (x * x + 1)
    found = bp.compile(model, backend).evaluate({}, {"input": x})["output"]
    expected = x + 3 if isinstance(backend, bp.TorchBackend) else h / (h * h + 2)
    assert_close(backend.to_numpy(found), expected)
    assert_close(bp.load(model.to_dict()).build()(x), h / (h * h + 2))


def batch_norm_layer(key):
    statistic = IOKey(shape=(3,), differentiable=False)
    weight = IOKey(shape=(3,), differentiable=True)
    ports = {"running_mean": statistic, "running_var": statistic, "weight": weight, "bias": weight}
    return Keyed(key, "norm", **ports, training=IOKey(value=True))


@pytest.mark.parametrize("kind", ["function", "key", "built-in"])
def test_state_is_returned_and_no_argument_changes(kind):
    bp.TorchBackend.register_primitive("mine", functional.batch_norm)
    layer = {"function": batch_norm_layer("mine"), "key": batch_norm_layer("batch_norm")}
    model = chain(layer.get(kind) or models.BatchNorm(name="norm"))
    backend = bp.TorchBackend() if kind == "function" else bp.JaxBackend()
    compiled = bp.compile(model, backend, shapes={"input": [6, 3]})
    assert compiled.state_keys == ["norm.running_mean", "norm.running_var"]
    params, state = compiled.randomize_params(), compiled.initial_state()
    reference = torch.nn.BatchNorm1d(3)
    for seed in range(2):
        x, before = normal(6, 3, seed=seed), backend.to_numpy(state["norm.running_var"]).copy()
        outputs, _ = compiled.evaluate(params, {"input": x, **state}, {"output": x})
        assert_equal(state["norm.running_var"], before)
        assert_close(outputs["output"], reference(torch.tensor(x)), 1e-5)
        state = {key: outputs[key] for key in compiled.state_keys}
    assert_close(state["norm.running_var"], reference.running_var)
    frozen = bp.compile(model, backend, shapes={"input": [6, 3]}, inference=True)
    found = frozen.evaluate(params, {"input": x, **state})["output"]
    assert_close(found, reference.eval()(torch.tensor(x)), 1e-5)


def test_a_function_may_not_change_its_weight():
    bp.NumpyBackend.register_primitive("decay", lambda x, w: x * np.multiply(w, 0.5, out=w))
    layer = Keyed("decay", w=IOKey(shape=[2], differentiable=True))
    with refused("wiring", "changes 'w'"):
        bp.compile(chain(layer), bp.NumpyBackend(), shapes={"input": [2]})


def test_bound_state_is_carried(backend):
    model = chain(models.StatefulUpdate()(x="x", state="h", w="w", u="u", output=["output", "new"]))
    model.bind_state("h", "new", start=0.5)
    compiled = bp.compile(model, backend, shapes={"x": [2, 3], "h": [2, 4]})
    params, x = compiled.randomize_params(), normal(2, 3)
    w, u = (backend.to_numpy(params[key]) for key in "wu")
    first = compiled.evaluate(params, {"x": x})
    second = compiled.evaluate(params, {"x": x, "h": first["h"]})
    expected = np.tanh(x @ w.T + np.tanh(x @ w.T + np.full((2, 4), 0.5) @ u.T) @ u.T)
    assert second.keys() == {"output", "h"}
    assert_close(backend.to_numpy(second["output"]), expected)


# Wiring


def test_only_plus_feeds_a_layer_from_the_one_before():
    model = chain(models.Exp()(input="a", output="e"))
    model |= models.Negative()(output="alone")
    model += models.Subtract()(right="e", output="output")
    model += models.Abs()(input="b", output="apart")
    compiled = bp.compile(model, bp.NumpyBackend())
    data = {key: normal(3, seed=n) for n, key in enumerate(["a", "input", "b"])}
    outputs = compiled.evaluate({}, data)
    assert outputs.keys() == {"output", "apart"}
    assert_close(outputs["output"], -data["input"] - np.exp(data["a"]))
    assert_close(outputs["apart"], abs(data["b"]))


def block(width):
    model = chain(models.Linear(width, name="up")(input=IOKey("input", shape=["rows", "d"])))
    model += models.Reshape(("rows", -1))
    model += models.Linear(name="down")
    model += models.Add()(right="input", output="output")
    return model


def test_nested_models_keep_their_own_names_and_weights():
    inner = chain(block(7), models.Linear(2, bias=False)(weight="w"), block(3))
    model = Model()
    model |= inner(input="x", w="tied", output="output")
    compiled = bp.compile(model, bp.TorchBackend(), shapes={"x": ["batch", 5]})

    def residual(x, t, name):
        h = functional.linear(x, t[f"{name}.up.weight"], t[f"{name}.up.bias"])
        return x + functional.linear(h, t[f"{name}.down.weight"], t[f"{name}.down.bias"])

    def reference(t):
        return residual(residual(t["x"], t, "model_0.model_0") @ t["tied"].T, t, "model_0.model_1")

    check_against_torch(compiled, {"x": normal(4, 5)}, reference)
    model.declare("x", ["batch", 5])
    again = bp.load(model.to_dict())
    assert again.hash() == model.hash()
    compiled = bp.compile(again, bp.NumpyBackend())
    check_against_torch(compiled, {"x": normal(6, 5)}, reference)


def test_arrays_and_ports_can_be_wired():
    first, table = models.Tanh(), normal(3, seed=1)
    model = chain(first(input="x"), models.Multiply()(right=table))
    model |= models.Concat(0)(input=[model.cout, first.output, first.input], output="output")
    x = normal(3)
    expected = np.concatenate([np.tanh(x) * table, np.tanh(x), x])
    assert_close(bp.compile(model, bp.NumpyBackend()).evaluate({}, {"x": x})["output"], expected)
    assert_close(bp.load(model.to_dict()).build()(x), expected)


def test_wrong_wiring_is_refused_and_changes_nothing():
    layer = models.Relu()
    model = chain(layer(input="x", output="y"))
    before = model.to_dict()
    for code, word, wrong in [
        ("wiring", "once", layer),
        ("duplicate", "both make 'y'", models.Tanh()(input="z", output="y")),
        ("option", "'inpt'", models.Tanh()(inpt="y")),
        ("wiring", "no port 'inpt'", Keyed("cube")(inpt="y")),
        ("dangling", "not in this model", models.Tanh()(input=chain(models.Relu()).cout)),
        ("option", "'k'", models.TopK()),
    ]:
        with refused(code, word):
            model += wrong
    assert model.to_dict() == before
    model |= models.Tanh()(input="y", output="x")
    with refused("cycle", "relu_0", "tanh_0"):
        model.shapes()


# Solving


@pytest.mark.parametrize(
    ("layers", "shapes", "key", "expected"),
    [
        (
            lambda: [models.Linear(), models.Gelu()],
            {"input": [4, 5], "output": [4, 9]},
            "linear_0.weight",
            (9, 5),
        ),
        (
            lambda: [models.Relu(), models.Linear()(weight="w")],
            {"w": [3, 7], "output": [4, None]},
            "input",
            (4, 7),
        ),
        (
            lambda: [models.Relu(), models.Matmul()(right="b")],
            {"input": [4, None], "b": [6, 2]},
            "input",
            (4, 6),
        ),
        (
            lambda: [models.Linear(), models.Split(2, -1)],
            {"input": [4, 5], "output": [4, 8]},
            "linear_0.bias",
            (16,),
        ),
        (
            lambda: [models.Conv2d(2, (1, 3))],
            {"input": ["n", 3, "h", "w"]},
            "output",
            ("n", 2, "h", "w-2"),
        ),
        (lambda: [models.Reshape((-1, 4))], {"input": ["n", "t", 8]}, "output", ("2*n*t", 4)),
    ],
)
def test_shapes_are_solved_in_both_directions(layers, shapes, key, expected):
    assert bp.compile(chain(*layers()), bp.NumpyBackend(), shapes=shapes).shapes[key] == expected


def test_a_name_links_the_lengths_that_have_it():
    model = chain(models.Outer()(a=IOKey("a", shape=["n"]), b=IOKey("b", shape=["n"])))
    assert bp.compile(model, bp.NumpyBackend(), shapes={"a": [3]}).shapes["output"] == (3, 3)
    with refused("shape", "'a'", "'b'"):
        bp.compile(model, bp.NumpyBackend(), shapes={"a": [3], "b": [4]})
    with pytest.raises(ow.ShapeError, match="'n' is 2 in 'a', but 3 in 'b'"):
        bp.compile(model, bp.NumpyBackend()).evaluate({}, {"a": normal(2), "b": normal(3)})


def test_dtypes_are_solved_in_both_directions():
    model = chain(models.Reshape((-1,)), models.Embedding(5, 3))
    assert (
        bp.compile(model, bp.NumpyBackend(), shapes={"input": [2, 2]}).dtypes["input"] == ow.int64
    )
    model = chain(models.Linear(2), models.Tanh()(output=IOKey("y", dtype=torch.float64)))
    compiled = bp.compile(model, bp.NumpyBackend(), shapes={"input": [2, 2]})
    assert compiled.randomize_params()["linear_0.weight"].dtype == compiled.dtypes["input"] == "d"
    model = chain(models.Argmax(name="best"), Keyed("abs", "picky", input=IOKey(dtype=ow.float32)))
    with refused("dtype", "'best'", "'picky'"):
        bp.compile(model, bp.NumpyBackend(), shapes={"input": [2]})


def test_a_conflict_names_both_nodes():
    model = chain(
        models.Linear(4, name="first")(weight="w"), models.Linear(4, name="second")(weight="w")
    )
    with refused("shape", "'first'", "'second'", "[4, 5]", "[4, 4]") as caught:
        bp.compile(model, bp.NumpyBackend(), shapes={"input": [2, 5]})
    assert isinstance(caught.value, ow.ShapeError)
    model = chain(models.Linear(4, name="far")(input="x"), models.Relu(), models.Tanh())
    model += models.Add(name="sum")(right="x")
    with refused("shape", "'far'", "'sum'", "(batch, 4) and (batch, 5)"):
        bp.compile(model, bp.NumpyBackend(), shapes={"x": ["batch", 5]})


def test_evaluate_checks_its_arguments():
    model = chain(models.Linear(2)(input=IOKey("x", dtype=ow.float32)))
    with refused("unresolved", "Give the shape of 'x'"):
        bp.compile(model, bp.NumpyBackend())
    compiled = bp.compile(model, bp.NumpyBackend(), shapes={"x": [None, 3]})
    params, x = compiled.randomize_params(), normal(5, 3)
    for arguments, words in [
        (({}, {"x": x}), "needs .*linear_0.weight"),
        ((params, {"x": x, "y": x}), "no input 'y'"),
        ((params, {"x": x.T}), r"shape \[\?, 3\], not \[3, 5\]"),
        ((params, {"x": np.float64(x)}), "must hold float32"),
        ((params, {"x": x}, {"output": x}), "needs shape"),
        ((params, {"x": x}, {"loss": x}), "keys among"),
    ]:
        with pytest.raises(ow.Error, match=words):
            compiled.evaluate(*arguments)


@pytest.mark.parametrize("kind", [bp.NumpyBackend, bp.TorchBackend, bp.MlxBackend])
def test_a_function_that_works_in_place_spoils_nothing(kind):
    def rectify(x):
        x *= x > 0
        return x

    kind.register_primitive("rectify", rectify)
    model = chain(Keyed("rectify")(input="input"), models.Subtract()(right="input"))
    backend = kind()
    x = backend.array([[1.0, -2.0]])
    found = bp.compile(model, backend, shapes={"input": [1, 2]}).evaluate({}, {"input": x})
    assert found["output"].tolist() == [[0, 2]] and x.tolist() == [[1, -2]]


def test_an_update_that_made_up_values_do_not_trigger_is_kept_or_refused():
    def count_large(x, n):
        n += (x > 5).sum()
        return x + n

    def compiled(**wiring):
        layer = Keyed("count", "c", n=IOKey(shape=[1], differentiable=False))
        return bp.compile(chain(layer(**wiring)), bp.NumpyBackend(), shapes={"input": [2]})

    bp.NumpyBackend.register_primitive("count", count_large)
    data = {"input": np.float32([6, 7])}
    assert compiled().evaluate({}, data)["c.n"].tolist() == [2]
    with refused("wiring", "changed 'n'"):
        compiled(n="n").evaluate({}, data | {"n": np.float32([0])})


def evaluated(model, x):
    compiled = bp.compile(model, bp.NumpyBackend(), shapes={"input": [len(x)]})
    return compiled.evaluate(compiled.randomize_params(), {"input": np.float32(x)})


def test_a_nested_model_passes_on_its_cout():
    inner = chain(models.Relu()(output=IOKey("aux")), models.Negative()(output=IOKey("main")))
    assert evaluated(chain(inner, models.Add()(right=1)), [3])["output"].tolist() == [-2]


def test_a_named_value_is_one_edge_and_may_be_trained():
    scale = models.Multiply()(left="input", right=IOKey("c", value=2.0, differentiable=True))
    model = chain(scale, models.Add()(right="c"))
    assert evaluated(model, [3])["output"].tolist() == [8]
    assert bp.compile(model, bp.NumpyBackend(), shapes={"input": [1]}).parameter_keys == ["c"]
    with refused("duplicate", "two values"):
        model += models.Add()(right=IOKey("c", value=5.0))


def test_the_hash_tells_keys_and_namesakes_apart():
    def digest(layer):
        model = chain(layer)
        for key in model._board.finished().having("data"):
            model.declare(key, [3])
        return model.hash()

    def relu_times(factor):
        @ow.primitive
        def relu(x):
            return x * factor

        return relu

    layers = [models.Subtract()(left=a, right=b) for a, b in ("ab", "ba")]
    layers += [models.Relu(), relu_times(2), relu_times(3)]
    assert len(set(map(digest, layers))) == len(layers)
    assert digest(relu_times(2)) == digest(relu_times(2))
    with refused("unknown_op", "another name"):
        chain(relu_times(2)).to_dict()


def test_a_nested_model_uses_the_nearest_size_of_a_name():
    def flattening():
        block = bp.Model()
        block += bp.models.Reshape(shape=["batch", -1])(input="input", output="output")
        return block

    own, outer = bp.Model(), bp.Model()
    own += flattening()(input="input", output="output")
    own.declare("input", [None, "batch", None])
    outer |= flattening()(input="x", output="by_outer")
    outer |= own(input="x", output="by_own")
    compiled = bp.compile(outer, bp.NumpyBackend(), shapes={"x": ["batch", "time", 4]})
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    found = compiled.evaluate({}, {"x": x})
    assert_equal(found["by_outer"], x.reshape(2, -1))
    assert_equal(found["by_own"], x.reshape(3, -1))
    with pytest.raises(bp.BlueprintError, match="size 'batch', which no shape has"):
        bp.compile(outer, bp.NumpyBackend(), shapes={"x": ["rows", "time", 4]})


def test_ops_whose_names_differ_by_an_underscore_have_a_class_each():
    assert (bp.models.TopK(1).formula_key, bp.models.Topk(1).formula_key) == ("top_k", "topk")
