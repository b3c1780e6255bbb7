"""A compiled function against its own Python, while the objects around it change."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import os
import random
import time
import types
import warnings

import numpy as np
import pytest
import torch
from helpers import as_numpy, assert_close, assert_equal, counted, f32, normal

import opwright as ow
from opwright import data, nn, optim
from opwright.errors import TraceError
from opwright.train import Trainer

DOORS = {"primitive": (ow, ow.primitive), "jit": (ow, ow.jit), "from_torch": (torch, ow.from_torch)}
every_door = pytest.mark.parametrize(("xp", "compile_with"), DOORS.values(), ids=DOORS)
SCALE = 1.0


class Close:
    def __init__(self, array):
        self.array = array

    def __eq__(self, other):
        assert_close(self.array, other.array)
        return True


def plain(value):
    """Nested values as something that `==` compares. A stand-in fails here."""
    if isinstance(value, ow.Tensor | torch.Tensor | np.ndarray):
        assert type(value).__name__ != "FakeTensor"
        return Close(as_numpy(value).copy())
    if isinstance(value, dict):
        return type(value), [(key, plain(x)) for key, x in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [plain(x) for x in value]
    if hasattr(value, "__dict__"):
        return plain(vars(value))
    assert type(value) in (int, float, str, bool, set, type(None))
    return value


def run(program, xp, compile_with, calls):
    """`program` gives a function, what to do before call n, and the state to compare."""
    function, change, state = program(xp)
    compiled, traces = counted(compile_with, function) if compile_with else (function, [])
    seen = []
    for n in range(calls):
        change(n)
        x = xp.tensor([1.0 + n, -2.0, 3.0], requires_grad=True)
        y = compiled(x)
        y.sum().backward(retain_graph=True)
        seen.append(plain([y, x.grad, state]))
    return seen, len(traces)


def unchanged(n):
    pass


@dataclasses.dataclass
class Config:
    beta: float = 1.0
    unused: int = 0

    @property
    def twice(self):
        return 2 * self.beta


class Slotted:
    __slots__ = ("beta",)


def a_global(xp):
    return lambda x: x * SCALE, lambda n: globals().update(SCALE=n / 3), None


def a_closure(xp):
    def change(n):
        nonlocal rate
        rate = 0.9**n

    rate = 1.0
    return lambda x: x * (1 - rate) + math.cos(rate) / math.sqrt(rate), change, None


def a_property(xp):
    config = Config()
    return lambda x: x * config.twice, lambda n: vars(config).update(beta=n / 7, unused=n), None


def a_record_made_again(xp):
    box = [Config()]
    return lambda x: x * box[0].beta, lambda n: box.__setitem__(0, Config(n / 7)), None


def a_slot(xp):
    config = Slotted()
    return lambda x: x - config.beta, lambda n: setattr(config, "beta", n / 7), None


def a_class_attribute(xp):
    class Base:
        beta = 0.0

    instance = type("Child", (Base,), {})()

    def change(n):
        setattr(Base if n < 20 else instance, "beta", n / 7)  # noqa: B010

    return lambda x: x * instance.beta, change, None


def one_item_of_many(xp):
    settings = {"beta": 1.0, "note": ""}

    def change(n):
        settings.update(beta=n / 7, note=str(n), **{f"new {n}": n})

    return lambda x: x * settings["beta"] + settings.get("absent", 2), change, None


def a_computed_name(xp):
    config = types.SimpleNamespace(scale0=1.0, scale1=2.0)

    def function(x):
        return sum(x * getattr(config, f"scale{n}") for n in range(2))

    return function, lambda n: setattr(config, "scale1", n / 7), None


def a_record_as_a_dictionary(xp):
    config = Config()
    return (
        lambda x: x * dataclasses.asdict(config)["beta"],
        lambda n: setattr(config, "beta", n / 7),
        None,
    )


def a_pair_of_rates(xp):
    config = types.SimpleNamespace()
    return (
        lambda x: x * config.pair[0] + config.pair[1],
        lambda n: setattr(config, "pair", (n / 7, 0.5)),
        None,
    )


def a_branch_on_a_ramp(xp):
    config = Config()
    return (
        lambda x: x * min(1.0, config.beta) if config.beta > 0.5 else -x,
        lambda n: setattr(config, "beta", n / 20),
        None,
    )


def a_helper_redefined(xp):
    helpers = types.ModuleType("helpers")

    def change(n):
        if n % 15 == 0:
            exec(f"def scale(x, by={n}): return x * by", vars(helpers))

    return lambda x: helpers.scale(x), change, None


def a_default(xp):
    def function(x, weights=[1.0]):  # noqa: B006
        return x * weights[0]

    return function, lambda n: function.__defaults__[0].__setitem__(0, n / 7), None


def a_partial(xp):
    config = Config()
    scaled = functools.partial(lambda c, x: x * c.beta, config)
    return lambda x: scaled(x), lambda n: setattr(config, "beta", n / 7), None


def the_environment(xp):
    def change(n):
        os.environ["OPWRIGHT_TEST_FLAG"] = str(n // 20)

    return lambda x: x * int(os.environ.get("OPWRIGHT_TEST_FLAG")), change, None


def a_mask_changed_in_place(xp):
    mask = np.ones(3, np.float32)
    as_tensor = ow.tensor if xp is ow else torch.as_tensor

    def function(x):
        return x * as_tensor(mask) + as_tensor((1 - np.sqrt(mask))[::-1].copy())

    return function, lambda n: mask.__setitem__(n % 3, n), None


def a_tensor_changed_in_place(xp):
    table = xp.ones(3)
    return lambda x: x * table + table[1:].sum(), table.fill_, None


def a_tensor_replaced(xp):
    config = types.SimpleNamespace()
    return lambda x: x * config.table, lambda n: setattr(config, "table", xp.ones(3) * n), None


def a_parameter_thawed(xp):
    weight, grads = xp.ones(3), []

    def change(n):
        grads[:] = [weight.grad]
        weight.requires_grad_(n > 5)

    return lambda x: x * weight, change, grads


def a_counter(xp):
    state = types.SimpleNamespace(steps=0)

    def function(x):
        state.steps += 1
        return x * min(state.steps / 10, 2.0) if state.steps % 2 else -x

    return function, unchanged, state


def a_log(xp):
    history = []

    def function(x):
        history.append({"sum": x.sum(), "label": "seen"})
        return x * 2

    return function, unchanged, history


def a_side_loss(xp):
    losses = []

    def function(x):
        losses.append((x * x).sum())
        return x + sum(losses)

    return function, lambda n: losses.clear(), losses


def a_recurrent_state(xp):
    state = {"h": xp.zeros(3)}

    def function(x):
        state["h"] = (0.5 * state["h"] + x).detach()
        return x * state["h"]

    return function, unchanged, state


def a_table_made_on_first_use(xp):
    state = types.SimpleNamespace(table=None)

    def function(x):
        if state.table is None:
            state.table = xp.arange(3) * 2.0
        return x * state.table

    return function, lambda n: n == 10 and setattr(state, "table", None), state


def a_cached_helper(xp):
    table = functools.cache(lambda n: xp.arange(n) * 2.0)
    return lambda x: x * table(3), lambda n: n and plain(table(3)), None


def a_flag_that_was_already_set(xp):
    state = types.SimpleNamespace(ran=True)

    def function(x):
        state.ran = True
        return x * 2

    return function, lambda n: setattr(state, "ran", n % 2 == 0), state


def a_new_object(xp):
    state = types.SimpleNamespace()

    def function(x):
        state.last = Config(x * 3)
        return x * 2

    return function, unchanged, state


def a_window(xp):
    window = collections.deque([xp.zeros(3)] * 2, maxlen=2)

    def function(x):
        window.append(x.detach() * 2)
        return x * window[0]

    return function, unchanged, window


FUSED = [
    *(a_global, a_closure, a_property, a_record_made_again, a_slot, a_class_attribute),
    *(one_item_of_many, a_computed_name, a_record_as_a_dictionary, a_pair_of_rates),
    *(a_branch_on_a_ramp, a_helper_redefined, a_default, a_partial, the_environment),
    *(a_mask_changed_in_place, a_tensor_changed_in_place, a_tensor_replaced, a_parameter_thawed),
    *(a_counter, a_log, a_side_loss, a_recurrent_state, a_table_made_on_first_use),
    *(a_cached_helper, a_flag_that_was_already_set, a_new_object, a_window),
]


@every_door
@pytest.mark.parametrize("program", FUSED)
def test_a_change_outside_is_followed_and_stays_fused(program, xp, compile_with):
    found, traces = run(program, xp, compile_with, 30)
    assert found == run(program, xp, None, 30)[0]
    assert traces <= 6


def pythons_generator(xp):
    random.seed(0)
    return lambda x: x * 2 if random.random() < 0.5 else -x, unchanged, None


def numpys_generators(xp):
    own = np.random.default_rng(0)
    np.random.seed(0)
    return lambda x: x * int(own.integers(2)) + np.random.randint(2), unchanged, None


def pytorchs_generator(xp):
    own = torch.Generator().manual_seed(0)
    own_kind = as_numpy if xp is ow else torch.clone
    return lambda x: x * own_kind(torch.randn(3, generator=own)), unchanged, None


def an_iterator(xp):
    signs = itertools.cycle([1, -1])
    return lambda x: x * next(signs), unchanged, None


def a_write_by_numpy(xp):
    total, as_tensor = np.zeros(3, np.float32), ow.tensor if xp is ow else torch.tensor

    def function(x):
        y = x * as_tensor(total)
        total[...] = 1 - total
        return y

    return function, unchanged, total


def a_growing_cache(xp):
    cache = []

    def function(x):
        cache.append(x.detach())
        return x * len(cache[-2:])

    return function, unchanged, cache


def a_string_that_changes(xp):
    config = types.SimpleNamespace()
    return lambda x: x * len(config.name[:2]), lambda n: setattr(config, "name", str(n)), None


UNFUSED = {
    pythons_generator: "draws a random number.*\n.*random.random",
    numpys_generators: "draws a random number.*\n.*own.integers",
    pytorchs_generator: "draws .*\n.*torch.randn",
    an_iterator: "iterator.*\n.*next",
    a_write_by_numpy: "writes to an array.*\n.*total",
    a_growing_cache: "'cache', which keeps changing.*\n.*cache.append",
    a_string_that_changes: "'name', which keeps changing.*\n.*config.name",
}


@every_door
@pytest.mark.parametrize(("program", "cause"), UNFUSED.items(), ids=[x.__name__ for x in UNFUSED])
def test_what_cannot_be_fused_is_right_and_warns_once(program, cause, xp, compile_with):
    if program is pytorchs_generator and xp is torch:  # PyTorch draws between the fused parts.
        assert run(program, xp, compile_with, 16) == (run(program, xp, None, 16)[0], 1)
        return
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        found, _ = run(program, xp, compile_with, 16)
    assert found == run(program, xp, None, 16)[0]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_function_is_fused_again_once_things_settle():
    config = types.SimpleNamespace(name="")
    step, traces = counted(ow.jit, lambda x: x * len(config.name))
    with pytest.warns(RuntimeWarning, match="runs unfused"):
        for n in range(100):
            config.name = "a" * min(n, 20)
            assert step(f32(1)) == min(n, 20)
    before = len(traces)
    with ow.profile() as profile:
        step(f32(1))
    assert len(traces) == before and any(__file__ in x.lines[0] for x in profile.kernels)


def test_the_clock_and_the_log_are_not_frozen(caplog):
    logger = logging.getLogger("a model")
    clock = ow.jit(lambda x: x.astype(ow.float64) + time.monotonic())
    logs = ow.jit(lambda x: (logger.info("called"), x)[1])
    with pytest.warns(RuntimeWarning, match="reads the clock"):
        assert len({clock(f32(0))[0] for _ in range(3)}) == 3
    logs(f32(0))
    with caplog.at_level(logging.INFO), pytest.warns(RuntimeWarning, match="logs"):
        for _ in range(3):
            logs(f32(0))
    assert caplog.messages == ["called"] * 3


@every_door
def test_print_shows_each_calls_values(xp, compile_with, capsys):
    def function(x):
        print("sum", x.sum(), end=";")
        return x

    compiled, traces = counted(compile_with, function)
    printed = []
    for f in (compiled, function):
        for n in range(3):
            f(xp.ones(2) * n)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and len(traces) == 1 and "print" not in globals()


def test_a_tensor_in_text_has_its_values():
    with pytest.warns(RuntimeWarning, match="into text"):
        assert ow.jit(lambda x: f"{x * 2}")(ow.ones(1)) == "[2.]"


@every_door
def test_lists_and_dictionaries_among_the_arguments_are_changed(xp, compile_with):
    def attend(x, cache):
        cache["keys"].append(x * 2)
        cache["last"] = len(cache["keys"])
        return sum(cache["keys"])

    found = []
    for f in (compile_with(attend), compile_with(lambda x, c: compile_with(attend)(x, c)), attend):
        for _ in range(2):
            cache = {"keys": [first := xp.ones(1)]}
            found.append(plain([[f(xp.ones(1) * n, cache) for n in range(3)], cache]))
            assert cache["keys"][0] is first
    assert found == [found[-1]] * 6


@every_door
def test_records_as_arguments_and_results(xp, compile_with):
    op, traces = counted(compile_with, lambda c: Config(c.beta * c.unused))
    for n in range(12):
        assert_equal(op(Config(xp.ones(1) * n, n / 2)).beta, [n * n / 2])
    assert len(traces) <= 2


@every_door
def test_an_error_leaves_no_stand_in_behind(xp, compile_with):
    state = types.SimpleNamespace(calls=0, last=None, rate=0.0)

    def function(x):
        state.calls += 1
        state.last = x * state.rate
        raise KeyError

    op = compile_with(function)
    for n in range(3):
        state.rate = n / 2
        with pytest.raises(KeyError):
            op(xp.ones(1))
    assert (state.calls, state.rate) == (3, 1.0)
    assert state.last is None or state.last.tolist() == [1.0]


def test_a_step_trains_each_new_model():
    x, labels = ow.tensor(normal(8, 4)), ow.arange(8) % 2

    def step():
        loss = ow.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    compiled, traces = counted(ow.jit, step)
    for fold in range(15):
        losses = []
        for f in (compiled, step):
            ow.seed(fold)
            model = nn.Linear(4, 2)
            optimizer = optim.Adam(model.parameters(), 0.1)
            losses.append([f().item() for _ in range(5)])
        assert_close(*losses, 1e-5)
    assert len(traces) == 15


@every_door
def test_a_scheduled_dropout_rate_and_a_replaced_forward(xp, compile_with):
    layer, x = xp.nn.Dropout(0.0), xp.ones(4000)
    run, traces = counted(compile_with, lambda: layer(x))
    for layer.p in np.linspace(0, 0.9, 19).tolist():
        assert abs(np.mean(as_numpy(run()) == 0) - layer.p) < 0.04
        assert_close(run().max(), np.float32(1 / (1 - layer.p)))
    assert len(traces) <= 3
    layer.forward = xp.negative
    assert_equal(run(), -x)


class Counting(nn.Module):
    def __init__(self):
        self.layer, self.beta, self.steps, self.drops = nn.Linear(1, 1), 1.0, 0, False

    def forward(self, x):
        self.steps += 1
        return self.layer(x) * (0 if self.drops and random.random() < 0.5 else self.beta)


@pytest.mark.parametrize("drops", [False, True])
def test_the_trainer_follows_its_model(drops):
    found = []
    for jit in (True, False):
        ow.seed(0), random.seed(0)
        model = Counting()
        model.drops = drops
        trainer = Trainer(model, optim.SGD(model.parameters(), 0.1), ow.mse_loss, jit=jit)
        loader = data.DataLoader(data.TensorDataset(ow.ones((4, 1)), ow.zeros((4, 1))), 4)
        with pytest.warns(RuntimeWarning) if drops and jit else contextlib.nullcontext():
            losses = [x["loss"] for x in trainer.fit(loader, steps=30, progress=False)]
        model.drops = False
        for model.beta in (1, 3):
            losses.append(trainer.evaluate(loader)["loss"])
        found.append([*losses, model.steps])
    assert_close(*found)


def test_a_setting_that_the_step_changes_takes_effect():
    weight = ow.zeros(1, requires_grad=True)
    optimizer = optim.SGD([weight])

    @ow.jit
    def step(rate):
        optimizer.param_groups[0]["lr"] = rate
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with pytest.warns(RuntimeWarning, match="setting of an optimizer"):
        step(1.0), step(2.0)
    assert weight.item() == -3


@pytest.mark.parametrize("xp", [ow, torch])
def test_a_rule_follows_what_it_reads(xp):
    schedule, mask = Config(), xp.ones(2)
    reverse, traces = counted(ow.primitive, lambda x: x * 1)
    reverse.defvjp(lambda grad, output, x: -schedule.beta * grad * mask)
    for n in range(20):
        schedule.beta, mask[0] = n / 4, n
        x = xp.ones(2, requires_grad=True)
        reverse(x).sum().backward()
        assert_close(x.grad, [-n * n / 4, -n / 4])
    assert len(traces) == 2


def test_a_rule_with_an_effect_is_refused_when_it_is_needed():
    op, seen = ow.primitive(lambda x: x * 2), []
    op.defvjp(lambda grad, output, x: (seen.append(grad), grad)[1])
    assert op(f32(1)) == 2
    with pytest.raises(TraceError, match="writes to a Python object"):
        ow.grad(lambda x: op(x).sum())(f32(1))
    assert seen == []


def test_a_custom_gradient_outlives_a_registered_forward():
    op = ow.primitive(lambda x: ow.round(x))
    op.defvjp(lambda grad, output, x: grad * output)
    op.register("torch")(lambda x: x.round() + 10)
    y = op(x := torch.tensor([1.2], requires_grad=True))
    y.backward()
    assert (y.item(), x.grad.item()) == (11, 11)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: ow.jit(lambda *args: f(*args))])
def test_a_write_that_nobody_would_see_is_refused(wrap):
    norm = ow.primitive(lambda x, mean, var: ow.batch_norm(x, mean, var, training=True))
    with pytest.raises(TraceError, match="writes to an argument"):
        wrap(norm)(ow.randn(4, 2), ow.zeros(2), ow.ones(2))
    x = ow.ones(1)
    assert (wrap(ow.primitive(lambda x: x.add_(1) * 2))(x).item(), x.item()) == (4, 1)


@every_door
def test_a_branch_on_requires_grad(xp, compile_with):
    def function(x):
        return x * (1 + x.requires_grad + 2 * (x * 2).requires_grad)

    op = compile_with(function)
    for wanted, mode in [
        *itertools.product((True, False), (contextlib.nullcontext, xp.no_grad))
    ] * 2:
        x = xp.ones(1, requires_grad=wanted)
        with mode():
            assert op(x).item() == function(x).item()


def test_pytorchs_switches_and_tensors_inside_a_primitive():
    table, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    op = ow.primitive(lambda x: x * (table * 2) * weight + torch.is_grad_enabled())
    for n, mode in enumerate([torch.no_grad, torch.enable_grad] * 2):
        table.fill_(n)
        with mode():
            assert_equal(op(torch.ones(2)), [2 * n + n % 2] * 2)
    op(torch.ones(2)).sum().backward()
    assert_equal(weight.grad, [6, 6])


def test_pytorchs_draws_inside_a_primitive():
    op = ow.primitive(lambda x: x + torch.randn(2))
    torch.manual_seed(0)
    with pytest.warns(RuntimeWarning, match="traced on every call, because it draws"):
        found = torch.stack([op(torch.zeros(2)) for _ in range(4)])
    torch.manual_seed(0)
    assert_equal(found, torch.stack([torch.randn(2) for _ in range(4)]))


def test_a_jit_function_that_draws_with_pytorch_keeps_running():
    step = ow.jit(lambda x: x + torch.randn(1))
    with pytest.warns(RuntimeWarning, match="traced on every call"):
        assert len({step(ow.zeros(1)).item() for _ in range(5)}) == 5


def test_values_that_python_has_read_are_guarded():
    table = ow.ones(1)
    op = ow.primitive(lambda x: x * table.item())
    for n in range(3):
        table.numpy()[0] = n
        assert op(f32(1)) == n


@pytest.mark.parametrize("library", [np.array, ow.tensor, torch.tensor])
def test_a_tables_zeros_are_dropped_while_they_last(library):
    values = np.zeros((4, 4, 4), np.float32)
    values[range(4), range(4), range(4)] = 1
    table, x = library(values), normal(100, 4)
    op = ow.primitive(lambda x: ow.einsum("ijk,ni,nj->nk", table, x, x))
    assert sum(kernel.flops for kernel in ow.explain(op, x).kernels) <= 2 * x.size
    for n in range(3):
        table[n, 3, 0] = values[n, 3, 0] = 2
        assert_close(op(x), np.einsum("ijk,ni,nj->nk", values, x, x))


def test_a_large_array_is_an_input_and_never_compared():
    rows = np.zeros((100_000, 2), np.float32)
    op, traces = counted(ow.primitive, lambda ids: ow.take(rows, ids, 0))
    for n in range(3):
        rows[7] = n
        assert_equal(op(np.array([7])), [[n, n]])
    assert len(traces) == 1


def test_code_that_needs_the_real_number_gets_it():
    config = Config()
    op = ow.primitive(lambda x: x * np.frombuffer(rows, np.float32)[0] * config.beta)
    rows = np.ones(100_000, np.float32)
    for config.beta in (1.0, 2.0, 3.0):
        rows[0] += 1
        assert op(f32(1)) == rows[0] * config.beta


@pytest.mark.parametrize("xp", [ow, torch])
def test_transforms_leave_real_tensors_behind(xp):
    seen = []

    def function(x):
        seen.append(x * 2)
        return (x * x).sum()

    with warnings.catch_warnings():
        for n in range(2):
            assert_equal(ow.grad(function)(xp.ones(1) * n), [2 * n])
    assert plain(seen) == plain([f32(0), f32(2)])
