"""What `primitive` and `jit` treat as fixed, as run-time values and as state."""

import copy
import gc
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_equal, counted, f32, normal

import opwright as ow
from opwright import nn, optim
from opwright.gpt import GPT, GPTConfig


def test_floats_vary_and_everything_else_is_fixed():
    op, traces = counted(ow.primitive, lambda x, scale, *, shift=0.0: x * scale + shift)
    x = f32(1, 2)
    for scale in (0.5, 2.5, np.float32(4)):
        assert_equal(op(x, scale), x * scale)
    assert len(traces) == 1 and op(x, 0.5).dtype == np.float32
    assert op(np.ones(1), 0.1)[0] == 0.1
    assert_equal(op(x, 3), [3, 6])
    assert_equal(op(x, 1.0, shift=1.0), [2, 3])
    assert_equal(op(x, 1.0, shift=2.0), [3, 4])
    assert len(traces) == 5


def test_values_that_python_calls_equal_are_told_apart():
    op = ow.primitive(lambda x, *, c: x * c)
    assert [op(np.array([True]), c=c).dtype for c in (True, 1, 1.0)] == [bool, "int64", "float32"]
    assert [np.signbit(op(f32(1), c=c))[0] for c in (0.0, -0.0)] == [False, True]


def test_repeated_recompiles_warn_by_name():
    op = ow.primitive(lambda x, count: x + count)
    with pytest.warns(RuntimeWarning, match="9 values of 'count'") as caught:
        for count in range(20):
            op(f32(1), count)
    assert [warning.filename for warning in caught] == [__file__]


def test_trees_of_arguments_and_results():
    op = ow.primitive(lambda pair, named: {"sum": pair[0] + pair[1], "rest": [named["x"], "label"]})
    result = op((f32(1), f32(2)), {"x": f32(5)})
    assert (result["sum"][0], result["rest"][0][0], result["rest"][1]) == (3, 5, "label")


def test_state_is_read_and_written_on_every_call():
    a, b, count = ow.tensor([1.0, 2]), ow.tensor([10.0, 20]), ow.tensor(0)

    @ow.jit
    def swap_and_flip():
        old = a.clone()
        a.copy_(b[::-1])
        b.copy_(old)
        count.copy_(count + 1)
        return old

    assert_equal(swap_and_flip(), [1, 2])
    b[0] = 7
    assert_equal(swap_and_flip(), [20, 10])
    assert_equal(ow.concat([a, b]), [2, 7, 20, 10])
    assert count.item() == 2


@pytest.mark.parametrize(
    "update",
    [
        lambda xp, a, b: (b + 1, a * 2),
        lambda xp, a, b: (a.T + b, b.T),
        lambda xp, a, b: (a @ b, b @ a + b),
        lambda xp, a, b: (a - a.mean(0), b / xp.exp(a).sum(1)[:, None]),
        lambda xp, a, b: (xp.concat([a[1:], a[:1]]), a[0] + b),
    ],
)
def test_state_is_only_overwritten_where_that_is_safe(update):
    arrays = list(normal(2, 150, 150))
    a, b = map(ow.tensor, arrays)

    @ow.jit
    def step():
        new_a, new_b = (x.clone() for x in update(ow, a, b))
        a.copy_(new_a)
        b.copy_(new_b)

    step()
    for found, expected in zip((a, b), update(np, *arrays), strict=True):
        assert_close(found, expected, 1e-5)


def test_an_argument_may_also_be_state():
    total = ow.ones(2)

    @ow.jit
    def add_twice(x):
        total.copy_(total + x)
        total.copy_(total + x)

    add_twice(ow.ones(2))
    assert_equal(total, [3, 3])
    add_twice(total)
    assert_equal(total, [12, 12])


def test_gradients_accumulate_across_calls():
    w = ow.tensor([1.0, 2], requires_grad=True)
    backward, traces = counted(ow.jit, lambda x: (w * x).sum().backward())
    for _ in range(3):
        for count in (1, 2, 3):
            backward(f32(1, 10))
            assert_equal(w.grad, [count, 10 * count])
        w.grad = None
    assert len(traces) == 2


def test_a_compiled_model_is_differentiable_from_outside():
    layer, x = nn.Linear(3, 2), ow.tensor(normal(5, 3))
    ow.jit(layer)(x).sum().backward()
    assert_close(layer.weight.grad, np.tile(x.numpy().sum(0), (2, 1)))


def test_modes_members_weights_and_freezing_take_effect():
    model = nn.Sequential(nn.Linear(50, 50, bias=False), nn.Dropout(0.5))
    run, traces = counted(ow.jit, model.forward)
    x = ow.ones(50)
    for _ in range(2):
        assert (run(x) == 0).any()
        model.eval()
        assert not (run(x) == 0).any()
        model.train()
    model.eval()
    model.load_state_dict({"0.weight": 2 * np.eye(50)})
    assert_equal(run(x), 2 * x)
    assert len(traces) == 2
    model[0].weight = nn.Parameter(np.eye(50, dtype=np.float32))
    assert_equal(run(x), x)
    assert run(x).requires_grad
    model[0].weight.requires_grad = False
    assert not run(x).requires_grad


@pytest.mark.parametrize("bad", ["id", "label"])
def test_a_bad_index_changes_no_state(bad):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 10))
    optimizer, calls = optim.AdamW(model.parameters()), ow.zeros(())

    @ow.jit
    def step(ids, labels):
        calls.copy_(calls + 1)
        ow.cross_entropy(model(ids), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    def snapshot():
        moments = [x for state in optimizer.state.values() for x in state.values()]
        return [x.tolist() for x in (calls, *model.parameters(), *moments)]

    good = np.array([0, 3])
    step(good, good)
    before = snapshot()
    with pytest.raises(IndexError, match={"id": "id 4", "label": "label 10"}[bad]):
        step(*{"id": (good + 1, good), "label": (good, good + 7)}[bad])
    assert snapshot() == before
    step(good, good)
    assert snapshot() != before


def test_a_parameter_may_be_an_argument_too():
    w = ow.tensor([1.0, 2], requires_grad=True)
    ow.jit(lambda a, b: (a * b).sum().backward())(w, w)
    assert_equal(w.grad, [2, 4])
    optimizer = optim.Adam([w], lr=0.5)
    optimizer.zero_grad()

    @ow.jit
    def step(a):
        (a * a).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(w)
    assert_close(w, [0.5, 1.5])


def test_only_what_backward_went_through_comes_back_detached():
    w, v = (ow.tensor([3.0, 4], requires_grad=True) for _ in range(2))

    @ow.jit
    def both():
        loss = (w * w).sum()
        loss.backward()
        return loss / 2, (v * v).sum()

    spent, fresh = both()
    fresh.backward()
    assert not spent.requires_grad
    assert_equal(v.grad, [6, 8])


def test_replaced_tensors_and_settings_are_noticed():
    model = nn.Linear(1, 1, bias=False)
    model.scale = ow.tensor(1.0)
    optimizer = optim.Adam(model.parameters(), lr=ow.tensor(0.25))

    @ow.jit
    def step():
        (model(ow.ones(1)) * model.scale).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def change():
        before = model.weight.item()
        step()
        return model.weight.item() - before

    assert change() == pytest.approx(-0.25)
    optimizer.param_groups[0]["lr"] = 0.5
    assert change() == pytest.approx(-0.5)
    model.scale = ow.tensor(-1.0)
    optimizer.state[model.weight] = optim.Adam([model.weight]).state[model.weight]
    assert change() == pytest.approx(0.5)


def test_a_primitive_sees_eval():
    layer = nn.Dropout(0.5)
    op, x = ow.primitive(lambda x: layer(x)), np.ones(100)
    assert not op(x).all()
    layer.eval()
    assert op(x).all()


def test_whether_a_reshape_is_a_view_follows_each_calls_strides():
    poke = ow.jit(lambda x: x.reshape(-1)[0].copy_(9.0))
    transposed, plain = ow.zeros((2, 2)).T, ow.zeros((2, 2))
    for x in (transposed, plain):
        poke(x)
    assert (transposed.sum().item(), plain.sum().item()) == (0, 9)


def test_a_copied_module_compiles_against_its_own_weights():
    class Model(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(1, 1, bias=False)
            self.attribute = ow.jit(self.layer.forward)

        @ow.jit
        def method(self, x):
            return self.layer(x)

    model, x = Model(), ow.ones(1)
    before = model.attribute(x).item()
    twin = copy.deepcopy(model)
    twin.load_state_dict({"layer.weight": [[5.0]]})
    assert [f(x).item() for f in (twin.attribute, twin.method, model.method)] == [5, 5, before]


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_compiling_leaves_the_cycle_collector_as_it_was(switch):
    switch()
    try:
        ow.grad(ow.primitive(lambda x: (x * x).sum()))(ow.ones(3))
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


def doubled(x):
    return 2 * x


def steeper(grad, output, x):
    return 5 * grad


def test_ops_and_the_models_that_hold_them_can_be_pickled():
    assert pickle.loads(pickle.dumps(ow.relu)) is ow.relu
    op = ow.primitive(doubled, shapes="n -> n")
    op.defvjp(steeper)
    twin = pickle.loads(pickle.dumps(op))
    assert_equal(ow.grad(lambda x: twin(x).sum())(np.ones(2)), [5, 5])
    with pytest.raises(ow.ShapeError):
        twin(np.ones((2, 2)))
    model, ids = GPT(GPTConfig(vocab_size=5, context=4, layers=1, width=8)).eval(), ow.arange(4)
    for held in (model, ow.jit(model)):
        assert_equal(pickle.loads(pickle.dumps(held))(ids[None]), held(ids[None]))
