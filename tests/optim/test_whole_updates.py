"""Ctrl-C at any line of an update of several tensors leaves all of them changed, or none."""

import itertools
import signal
import sys

import pytest

import opwright as ow
from opwright import networks, nn, optim, storage


class OwnStep(optim.SGD):
    def step(self):
        with ow.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight -= weight.grad


class Parts:
    def __init__(self):
        ow.seed(0)
        self.model = networks.NeuralNetwork([networks.Layer.dense(2, 2) for _ in range(2)])
        self.weights, self.norm = list(self.model.parameters()), nn.BatchNorm1d(2)
        self.adam = optim.Adam([{"params": self.weights[:2]}, {"params": self.weights[2:]}])
        self.schedule = optim.lr_scheduler.ExponentialLR(self.adam, 0.5)
        self.scaler = ow.GradScaler(init_scale=4.0, growth_interval=1)
        self.stateful = (self.model, self.norm, self.adam, self.schedule, self.scaler)
        self.start = storage.flattened([x.state_dict() for x in self.stateful])
        self.start = self.start[0], {name: x.copy() for name, x in self.start[1].items()}
        self.reset()

    def reset(self):
        self.scaler._rounds.clear()
        for part, state in zip(self.stateful, storage.rebuilt(*self.start), strict=True):
            part.load_state_dict(state)
        for weight in self.weights:
            weight.grad = ow.ones_like(weight)

    def state(self):
        return repr([[x.state_dict() for x in self.stateful], [x.grad for x in self.weights]])


UPDATES = {
    "step": lambda x: x.adam.step(),
    "own step": lambda x: OwnStep(x.weights).step(),
    "scaled step": lambda x: x.scaler.step(x.adam),
    "unscale": lambda x: x.scaler.unscale_(x.adam),
    "schedule": lambda x: x.schedule.step(),
    "clip norm": lambda x: nn.utils.clip_grad_norm_(x.weights, 0.1),
    "clip value": lambda x: nn.utils.clip_grad_value_(x.weights, 0.1),
    "backward": lambda x: sum(weight.sum() for weight in x.weights).backward(),
    "zero": lambda x: x.adam.zero_grad(),
    "load": lambda x: x.model.load_state_dict({k: v + 1 for k, v in x.model.state_dict().items()}),
    "statistics": lambda x: x.norm(ow.tensor([[1.0, 2], [3, 5]])),
}


class Interrupt(BaseException):
    """A stray `KeyboardInterrupt` would end the whole test run."""


def interrupt(number, frame):
    raise Interrupt


def is_interrupted(line, function):
    lines = itertools.count()

    def watch(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return watch

    def enter(frame, *_):
        name = frame.f_code.co_filename
        return (
            watch if any(x in name for x in ("/optim/", "/nn/", "derivatives", __file__)) else None
        )

    before, tracer = signal.signal(signal.SIGINT, interrupt), sys.gettrace()
    try:
        sys.settrace(enter)
        function()
    except Interrupt:
        return True
    finally:
        sys.settrace(tracer)
        assert signal.signal(signal.SIGINT, before) is interrupt
    assert next(lines) <= line, "the interrupt was lost"
    return False


@pytest.mark.parametrize("name", UPDATES)
def test_an_interrupted_update_is_whole_or_absent(name):
    parts = Parts()
    none = parts.state()
    UPDATES[name](parts)
    whole = parts.state()
    assert whole != none
    for line in itertools.count(0, 3):
        parts.reset()
        if not is_interrupted(line, lambda: UPDATES[name](parts)):
            break
        assert parts.state() in (none, whole)


def test_an_error_in_a_later_group_leaves_the_earlier_ones_alone():
    parts = Parts()
    parts.adam.param_groups[1]["amsgrad"] = True
    before = parts.state()
    with pytest.raises(ow.Error, match="amsgrad was off"):
        parts.adam.step()
    assert parts.state() == before
