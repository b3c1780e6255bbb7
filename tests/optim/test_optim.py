"""Optimizers and schedules, against PyTorch from the same weights."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, both_modes, normal

import opwright as ow
from opwright import nn, optim

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.01}),
    ("RMSprop", {}),
    (
        "RMSprop",
        {"lr": 0.002, "alpha": 0.9, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
    ),
    ("Adam", {}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.6), "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.5}),
]
SCHEDULES = {
    "lambda": lambda s, o: s.LambdaLR(o, [lambda n: 0.9**n, lambda n: 1 / (n + 2)]),
    "constant": lambda s, o: s.ConstantLR(o),
    "linear": lambda s, o: s.LinearLR(o, 0.2, 0.9, 7),
    "linear to zero": lambda s, o: s.LinearLR(o, 1.0, 0.0, 15),
    "step": lambda s, o: s.StepLR(o, 6),
    "milestones": lambda s, o: s.MultiStepLR(o, [3, 12, 12], 0.5),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.8),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 6, 0.01),
    "warm-up": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=5), s.CosineAnnealingLR(o, 15)], [5]
    ),
    "three parts": lambda s, o: s.SequentialLR(
        o, [s.ExponentialLR(o, 0.9), s.ConstantLR(o, 0.5, 2), s.StepLR(o, 2, 0.5)], [4, 13]
    ),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=2, min_lr=0.02),
    "plateau, rising": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 2, 0.05, "abs"),
}
IDS, LABELS = np.random.default_rng(0).integers(5, size=(2, 20, 16))


class Run:
    """The same training in either library."""

    def __init__(self, xp, name, settings, schedule=None, compiled=lambda f: f):
        torch.manual_seed(0)
        reference = self.network(torch.nn).double()
        xn, xo = (torch.nn, torch.optim) if xp is torch else (nn, optim)
        self.xp, self.model = xp, reference if xp is torch else self.network(nn)
        self.model.load_state_dict(reference.state_dict())
        first, *others = self.model.parameters()
        groups = [{"params": [first], "lr": 0.03}, {"params": others}]
        self.optimizer = getattr(xo, name)(groups, **settings)
        self.schedule = schedule and schedule(xo.lr_scheduler, self.optimizer)
        loss_of = torch.nn.functional.cross_entropy if xp is torch else ow.cross_entropy

        @compiled
        def step(ids, labels):
            self.optimizer.zero_grad()
            loss = loss_of(self.model(ids), labels)
            loss.backward()
            norm = xn.utils.clip_grad_norm_(self.model.parameters(), 0.9)
            self.optimizer.step()
            if isinstance(self.schedule, xo.lr_scheduler.ReduceLROnPlateau):
                self.schedule.step(loss.detach())
            elif self.schedule:
                self.schedule.step()
            return loss, norm

        self.step = step

    @staticmethod
    def network(xn):
        layers = [xn.Embedding(7, 12), xn.Linear(12, 20), xn.GELU(), xn.LayerNorm(20), xn.ReLU()]
        return xn.Sequential(*layers, xn.Linear(20, 5, bias=False))

    def train(self, steps=range(20)):
        """For each step the loss, the gradients' norm and the rates."""
        history = []
        for n in steps:
            results = self.step(self.xp.tensor(IDS[n]), self.xp.tensor(LABELS[n]))
            rates = [group["lr"] for group in self.optimizer.param_groups]
            history.append([*(x.item() for x in results), *rates])
        return np.array(history)


@both_modes
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_twenty_steps_of_each_optimizer_follow_pytorch(name, settings, compiled):
    theirs, ours = Run(torch, name, settings), Run(ow, name, settings, compiled=compiled)
    expected = theirs.train()
    assert expected[:, 1].min() < 0.9 < expected[:, 1].max(), "clipping should be on and off"
    assert_close(ours.train(), expected, 1e-5)
    for found, right in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
        assert_close(found, right, 1e-5)
        assert_close(found.grad, right.grad, 1e-4)


@both_modes
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_twenty_steps_of_each_schedule_follow_pytorch(schedule, compiled):
    expected = Run(torch, "SGD", {"lr": 0.1}, schedule).train()
    assert len(set(expected[:, -1])) > 1
    found = Run(ow, "SGD", {"lr": 0.1}, schedule, compiled).train()
    assert_close(found[:, 2:], expected[:, 2:], 1e-12)
    assert_close(found, expected, 1e-5)


def test_two_schedules_multiply_and_keep_a_rate_set_by_hand():
    def rates(xp, xo):
        optimizer = xo.SGD([xp.zeros(1, requires_grad=True)], 1.0)
        both = xo.lr_scheduler.StepLR(optimizer, 3), xo.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        for n in range(8):
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 7 if n == 4 else 1
            for schedule in both:
                schedule.step()
            yield optimizer.param_groups[0]["lr"]

    assert list(rates(ow, optim)) == pytest.approx(list(rates(torch, torch.optim)), rel=1e-12)


@pytest.mark.parametrize(
    ("name", "settings", "schedule"),
    [(*OPTIMIZERS[n % len(OPTIMIZERS)], x) for n, x in enumerate(SCHEDULES.values())],
)
def test_saved_state_continues_bit_for_bit(name, settings, schedule, tmp_path):
    unbroken, resumed = (Run(ow, name, settings, schedule, ow.jit) for _ in range(2))
    unbroken.train(range(8))
    parts = ("model", "schedule", "optimizer")
    ow.save({part: getattr(unbroken, part).state_dict() for part in parts}, tmp_path / "state")
    resumed.train(range(2))  # So that the load has a compiled step to get past.
    for part, state in ow.load(tmp_path / "state").items():
        getattr(resumed, part).load_state_dict(state)
    assert_equal(resumed.train(range(8, 20)), unbroken.train(range(8, 20)))


@pytest.mark.parametrize(
    ("name", "settings"), [("Adam", {}), ("RMSprop", {}), ("Adagrad", {}), OPTIMIZERS[1]]
)
def test_pytorchs_own_state_carries_over(name, settings):
    theirs = Run(torch, name, {"lr": 0.002} | settings, SCHEDULES["milestones"])
    ours = Run(ow, name, {"lr": 5.0}, SCHEDULES["milestones"])
    theirs.train(range(10))
    for part in ("model", "optimizer", "schedule"):
        getattr(ours, part).load_state_dict(getattr(theirs, part).state_dict())
    assert_close(ours.train(range(10, 20)), theirs.train(range(10, 20)), 1e-5)


def test_a_state_that_does_not_fit_changes_nothing():
    def made(kind, *shapes):
        return kind([ow.ones(shape, requires_grad=True) for shape in shapes], lr=0.5)

    optimizer = made(optim.Adam, 2, 3)
    optimizer.param_groups[0]["lr"] = 0.25
    for other, message in [
        (made(optim.Adam, 2), r"groups of \[1\] parameters"),
        (made(optim.Adam, 2, 4), "'exp_avg' of parameter 1 needs shape"),
        (made(optim.SGD, 2, 3), "not from Adam"),
        (torch.optim.AdamW([torch.ones(2), torch.ones(3)]), "Use AdamW"),
    ]:
        with pytest.raises(ow.Error, match=message):
            optimizer.load_state_dict(other.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_the_state_of_a_setting_that_is_now_off_is_kept():
    weight = ow.ones(3, requires_grad=True)
    optimizer = optim.RMSprop([weight], momentum=0.9)
    optimizer.state[weight]["momentum_buffer"].fill_(2)
    optimizer.param_groups[0]["momentum"] = 0.0
    optimizer.load_state_dict(optimizer.state_dict())
    assert_equal(optimizer.state[weight]["momentum_buffer"], np.full(3, 2))


@pytest.mark.parametrize(
    ("schedule", "metric", "expected"),
    [
        (lambda s, o: s.LambdaLR(o, lambda n: 0.5**n), (), [0.25, 2]),
        (lambda s, o: s.CosineAnnealingLR(o, 1), (), [1, 8]),
        (lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=0), (1.0,), [0.5, 4]),
    ],
)
def test_a_schedule_takes_on_a_group_that_is_added_later(schedule, metric, expected):
    optimizer = optim.SGD([ow.ones(1, requires_grad=True)], 1.0)
    schedule = schedule(optim.lr_scheduler, optimizer)
    optimizer.add_param_group({"params": ow.ones(1, requires_grad=True), "lr": 8.0})
    for _ in range(2):
        schedule.step(*metric)
    assert schedule.get_last_lr() == expected


class Lion(optim.Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})

    def initial_state(self, weight, group):
        return {"mean": ow.zeros_like(weight)}

    def update(self, weight, grad, state, group):
        fast, slow = (beta * state["mean"] + (1 - beta) * grad for beta in group["betas"])
        return weight - group["lr"] * ow.sign(fast), {"mean": slow}


class LionByHand(Lion):
    """As one is written for PyTorch."""

    @ow.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight]["mean"]
                weight.sub_(ow.sign(0.9 * mean + 0.1 * weight.grad), alpha=group["lr"])
                mean.mul_(0.99).add_(weight.grad, alpha=0.01)


@both_modes
@pytest.mark.parametrize("kind", [Lion, LionByHand])
def test_a_users_own_optimizer(kind, compiled):
    expected, mean = normal(33), 0
    weight = ow.tensor(expected, requires_grad=True)
    optimizer = kind([weight], 0.1)
    step = compiled(optimizer.step)
    for n in range(6):
        weight.grad = ow.tensor(grad := normal(33, seed=n + 1))
        step()
        expected = expected - optimizer.param_groups[0]["lr"] * np.sign(0.9 * mean + 0.1 * grad)
        mean = 0.99 * mean + 0.01 * grad
        optimizer.param_groups[0]["lr"] *= 0.5
    assert_close(weight, expected)


@both_modes
def test_changed_settings_take_effect_or_are_refused(compiled):
    weight = ow.ones(3, requires_grad=True)
    weight.grad = ow.ones(3)
    optimizer = optim.SGD([weight], lr=1, weight_decay=0)
    step, (group,) = compiled(optimizer.step), optimizer.param_groups
    for change, expected in [({}, 0), ({"lr": 2}, -2), ({"lr": 0.5, "weight_decay": 2.0}, -0.5)]:
        group.update(change)
        step()
        assert_equal(weight, np.full(3, expected))
    group["momentum"] = 0.9
    with pytest.raises(ow.Error, match="momentum was off when the optimizer was made"):
        step()


@both_modes
def test_a_group_replaced_by_a_plain_dictionary_is_still_followed(compiled):
    weight = ow.ones(3, requires_grad=True)
    weight.grad = ow.ones(3)
    optimizer = optim.SGD([weight], lr=1.0)
    group = optimizer.param_groups[0] = {**optimizer.param_groups[0], "lr": 2.0}
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = compiled(lambda: (optimizer.step(), schedule.step()))
    step()
    group["lr"] *= 8
    step()
    assert_equal(weight, np.full(3, -9))


def test_a_step_writes_in_place_and_a_copy_trains_alone():
    layer = nn.Linear(3, 2)
    optimizer = optim.Adam(layer.parameters(), 0.5)
    memory, before = layer.weight.numpy(), layer.weight.numpy().copy()
    layer(ow.ones((1, 3))).sum().backward()
    optimizer.step()
    twin, twins_optimizer = copy.deepcopy((layer, optimizer))
    twins_optimizer.param_groups[0]["lr"] = 0.25
    twins_optimizer.step()
    assert_close(memory, before - 0.5)
    assert_close(twin.weight, before - 0.75)


def test_a_schedule_that_cannot_be_followed_under_jit_is_refused():
    weight = ow.ones(3, requires_grad=True)
    weight.grad = ow.ones(3)
    optimizer = optim.SGD([weight])
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(ow.Error, match="Step the schedule last"):
        ow.jit(lambda: (schedule.step(), optimizer.step()))()
    with pytest.raises(ow.Error, match="cannot step inside"):
        ow.jit(ow.checkpoint(lambda x: schedule.step() or x))(weight)
    assert schedule.last_epoch == 0


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "Adam"])
def test_an_infinite_weight_stays_when_there_is_no_decay(name):
    weights = []
    for xp, library in ((ow, optim), (torch, torch.optim)):
        weights.append(weight := xp.tensor([1.0, -np.inf], requires_grad=True))
        weight.grad = xp.tensor([0.5, 0.0])
        getattr(library, name)([weight], 0.1).step()
    assert_close(*weights)


def test_a_closure_gets_its_gradients_under_no_grad():
    weight = ow.ones(1, requires_grad=True)
    with ow.no_grad():
        optim.SGD([weight], 0.25).step(lambda: (weight * weight).sum().backward())
    assert weight.item() == 0.5
