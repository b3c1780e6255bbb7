"""`from_module`: the blueprint must compute what the module does, at lengths it never saw."""

import json

import numpy as np
import pytest
from helpers import assert_close, assert_equal

import opwright as ow
from opwright import blueprint as bp
from opwright import nn
from opwright.blueprint.format.entries import entries
from opwright.gpt import GPT, GPTConfig


def inputs(*shape, dtype="float32"):
    return {"x": {"shape": list(shape), "dtype": dtype}}


def rebuilt(module, given, **lengths):
    model, weights = bp.from_module(module, given, **lengths)
    twin = bp.load(json.loads(json.dumps(model.to_dict()))).build()
    twin.load_state_dict(weights)
    return twin


def test_a_gpt_keeps_its_values_gradients_and_shared_weights():
    gpt = GPT(GPTConfig(vocab_size=11, context=16, layers=1, heads=2, width=8, dropout=0.1))
    twin = rebuilt(gpt, inputs("batch", "time", dtype="int64")).eval()
    assert gpt.training
    ids = ow.randint(0, 11, (3, 5))
    found = twin(ids)
    gpt.eval()
    assert_close(found, gpt(ids))
    for y in (found, gpt(ids)):
        (y * y).sum().backward()
    gradients = {name: x.grad for name, x in twin.named_parameters()}
    assert gradients.keys() == dict(gpt.named_parameters()).keys()
    for name, x in gpt.named_parameters():
        assert_close(gradients[name], x.grad)
    assert not np.allclose(twin.train()(ids).detach(), found.detach())


def test_batch_norm_follows_the_mode_and_moves_its_statistics():
    module = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3, momentum=0.3), nn.Flatten())
    twin, x = rebuilt(module, inputs("batch", 2, "time")), ow.randn(3, 2, 5)
    assert_close(twin(x), module(x))
    assert_close(twin.state_dict()["1.running_var"], module[1].running_var)
    assert_close(twin.eval()(x), module.eval()(x))


def test_a_recurrent_layer_stays_a_loop_of_any_length():
    lstm, x = nn.LSTM(3, 2, batch_first=True, bidirectional=True), ow.randn(5, 9, 3)
    twin, (y, state) = rebuilt(lstm, inputs("n", "time", 3)), lstm(x)
    for found, expected in zip(twin(x), (y, *state), strict=True):
        assert_close(found, expected)
    for output in (y, twin(x)[0]):
        output[:, -1].sum().backward()
    for name, weight in lstm.named_parameters():
        assert_close(dict(twin.named_parameters())[name].grad, weight.grad)
    short, long = (str(bp.from_module(lstm, inputs("n", n, 3))[0]) for n in (2, 64))
    assert short.count("\n") == long.count("\n") < 80


class Noisy(nn.Module):
    def __init__(self, always):
        self.positions, self.always = nn.SinusoidalPositions(4), always

    def forward(self, x):
        if self.training or self.always:
            x = ow.dropout(x)
        return self.positions(ow.dropout(x, 0.1, self.training))


@pytest.mark.parametrize("always", [False, True])
def test_dropout_is_on_just_when_it_is_in_the_module(always):
    module, x = Noisy(always), ow.ones((1, 9, 4))
    twin = rebuilt(module, inputs("batch", "time", 4))
    for mode in (True, False):
        results = []
        for model in (twin, module):
            ow.seed(0)
            results.append(model.train(mode)(x))
        assert_close(*results)


class Counting(nn.Module):
    def __init__(self):
        self.register_buffer("total", ow.zeros(3))

    def forward(self, x):
        self.total += x.detach().sum(0)
        return x + self.total


def test_a_buffer_that_forward_updates_is_state():
    twin, x = rebuilt(Counting(), inputs("n", 3)), ow.ones((2, 3))
    assert [twin(x)[0, 0].item() for _ in range(2)] == [3, 5]


@ow.primitive
def gated(x, *, sharpness):
    x *= sharpness
    return x * ow.sigmoid(x)


def without_gradient(x):
    with ow.no_grad():
        scale = x.max()
    return x / scale


def in_place(x):
    y = x * 2
    y += x
    return y


def first(y):
    return y[0] if isinstance(y, tuple) else y


TABLE = np.arange(4, dtype=np.float32)
FUNCTIONS = {
    "formulas": lambda x: x.reshape(len(x) * x.shape[1], 4)[: x.shape[1] // 2 + 1] / len(x),
    "from the end": lambda x: x[:, -x.shape[1] + 1 :] + ow.arange(x.shape[1] - 1)[:, None],
    "table": lambda x: x + ow.arange(64.0).reshape(16, 4)[None, 1 : x.shape[1] + 1, ...],
    "several results": lambda x: (ow.concat(ow.split(x, 2, axis=-1)[::-1], -1), x.T, x.T),
    "constants": lambda x: x * TABLE + ow.tensor([1.0, 2.0, 3.0, 4.0]),
    "index array": lambda x: x[..., [3, 0], None] + x[:, :, np.array([[1], [2]])],
    "primitive": lambda x: gated(x, sharpness=2.0) + x,
    "no_grad": without_gradient,
    "in place": in_place,
    "lengths one by one": lambda x: x + ow.zeros(x.shape[1], 4) + ow.ones(1, 4, dtype="float32"),
    "scan from a number": lambda x: ow.scan(lambda c, y: (c / 2 + y.sum(), y * c), 0, x, axis=1)[1],
    "scan of trees": lambda x: ow.scan(
        lambda c, y: ({"b": c["a"], "a": ow.tanh(c["b"] + y[0] * TABLE)}, None),
        {"a": x[:, 0], "b": x[:, -1]},
        (x, x * 2),
        axis=1,
        reverse=True,
    )[0]["a"],
    "scan in a scan": lambda x: ow.scan(
        lambda c, y: ow.scan(lambda d, z: (ow.sin(d + z * x[0, 0]), d), c, y), x[0, 0], x
    ),
    "numbers": lambda x: ow.clip(ow.where(x > 0, 2**x, -np.inf).astype(np.float64), 0, 2),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_keeps_its_values_and_gradients(function):
    twin = rebuilt(function, inputs("batch", "time", 4))
    x = ow.tensor(np.random.default_rng(0).normal(size=(3, 7, 4)), ow.float32)

    @ow.jit
    def values_and_gradients(x):
        def both(f):
            y = f(x)
            y = ow.concat([z.reshape(-1) for z in (y if isinstance(y, tuple) else [y])])
            return y, ow.grad(lambda x: (ow.sin(first(f(x)))).sum())(x)

        return both(twin), both(function)

    for found, expected in zip(*values_and_gradients(x), strict=True):
        assert_close(found, expected)


def stale_view(x):
    y = x * 2
    row = y[0]
    y += 1
    return row


def write_to_slice(x):
    y = x * 2
    y[0] = 1
    return y


class Moody(nn.Module):
    def forward(self, x):
        return x * 2 if self.training else x


@ow.primitive
def straight_through(x):
    return ow.round(x)


straight_through.defvjp(lambda grad, output, x: grad)

REFUSED = {
    "No formula says how its multiply": lambda x: x * len(x) ** -0.5,
    "how its getitem": lambda x: x[: min(len(x), 64)],
    "how what it computes": lambda x: sum(list(x)),
    "how .* depends on n": lambda x: x + np.full(4, len(x), np.float32),
    "another view": stale_view,
    "write to a slice": write_to_slice,
    "fixed lengths": lambda x: ow.stack([y * 2 for y in x]),
    "what it computes depends": lambda x: x * (2 if len(x) > 10 else 1),
    "between train and eval": Moody(),
    "straight_through has a gradient": straight_through,
    "one array": lambda x: x[ow.arange(2), ow.arange(2)],
    "a key": lambda x: ow.dropout(x, key=1),
    "must return arrays": lambda x: {"y": x},
}


@pytest.mark.parametrize(("cause", "module"), REFUSED.items(), ids=REFUSED)
def test_what_a_blueprint_cannot_say_is_refused(cause, module):
    with pytest.raises(bp.BlueprintError, match=cause):
        bp.from_module(module, inputs("n", 4))


def test_other_lengths_can_be_tried():
    pool = nn.Sequential(nn.Conv1d(1, 1, 10))
    with pytest.raises(ow.ShapeError, match=r"time=\(16, 32, 48\)"):
        bp.from_module(pool, inputs(1, 1, "time"))
    model, weights = bp.from_module(pool, inputs(1, 1, "time"), time=(16, 32, 48))
    assert model.shapes(time=12)["conv1d_0"] == (1, 1, 3)
    assert_equal(weights["0.weight"], pool[0].weight)


def test_every_op_of_the_catalogue_is_seen_by_a_recorder():
    for name, entry in entries().items():
        is_seen = hasattr(entry.function, "__wrapped__")
        assert is_seen or name in ("getitem", "telemetry_metric"), name


class Branching(nn.Module):
    def __init__(self, condition):
        self.condition, self.window = condition, {"size": 300}
        self.register_buffer("table", ow.zeros((900, 4)))

    def forward(self, x):
        y = x + self.table[: x.shape[1]]
        return y * 2 if self.condition(self, len(x), x.shape[1]) else y


CONDITIONS = {
    "batch=1,": lambda self, batch, time: batch == 1,
    "batch=1, time=4": lambda self, batch, time: batch == 1 and not self.training,
    "time=513": lambda self, batch, time: time > 512,
    "time=1": lambda self, batch, time: time % 2,
    "time=77": lambda self, batch, time: time in (77, 78),
    "time=53": lambda self, batch, time: time % 53 == 0,
    "time=101": lambda self, batch, time: 100 < time < 120,
    "time=600": lambda self, batch, time: time == 2 * self.window["size"],
    "time=450": lambda self, batch, time: time == len(self.table) // 2,
    "time=[78]": lambda self, batch, time: np.sqrt(time) > 27.5,
    "batch=5000001": lambda self, batch, time: batch > 5e6,
    "batch=3, time=17": lambda self, batch, time: batch == 3 and time == 17,
    "batch=1, time=1": lambda self, batch, time: batch * time == 1,
}


@pytest.mark.parametrize(("where", "condition"), CONDITIONS.items(), ids=CONDITIONS)
def test_a_branch_on_a_named_length_is_refused(where, condition):
    with pytest.raises(bp.BlueprintError, match=f"something else at .*{where}"):
        bp.from_module(Branching(condition), inputs("batch", "time", 4))


def test_a_branch_is_found_among_lengths_that_must_divide():
    def patches(x):
        y = x.reshape(len(x) // 16, 16)
        return y.sum(1) if len(y) ** 2 > 1e5 else y.mean(1)

    with pytest.raises(bp.BlueprintError, match="something else"):
        bp.from_module(patches, inputs("n"), n=(16, 32, 48))


def test_a_branch_that_cannot_be_recorded_is_refused():
    with pytest.raises(bp.BlueprintError, match="something else at n=1"):
        bp.from_module(lambda x: write_to_slice(x) if len(x) == 1 else x * 2, inputs("n", 4))


def test_a_condition_that_only_checks_a_length_is_no_branch():
    def checked(x):
        if not 2 <= len(x) <= 50:
            raise RuntimeError("Too short or too long.")
        return x * 2

    assert_equal(rebuilt(checked, inputs("n"))(ow.ones(3)), [2, 2, 2])


def test_lengths_that_are_too_short_may_raise_in_the_blueprint():
    def head(x):
        return x[:8].reshape(len(x[:8]), 2, 2)

    twin = rebuilt(head, inputs("n", 4), n=(16, 32, 48))
    assert twin(ow.ones((9, 4))).shape == (8, 2, 2)
    with pytest.raises(ow.ShapeError):
        twin(ow.ones((3, 4)))
