"""Random Python programs, compiled and as they are, while the state around them changes.

`make fuzz` runs 20,000. OPWRIGHT_TEST_SEEDS, as "first:end", chooses others.
"""

import contextlib
import os
import random

import numpy as np
import pytest
import torch
from fuzz.random_programs import STATE, RandomProgram
from helpers import as_numpy

import opwright as ow
from opwright import nn  # noqa: F401 (the programs use ow.nn)
from opwright.runtime.debug import EvaluatedProgram
from opwright.runtime.operation import Operation

SEEDS = range(*map(int, os.environ.get("OPWRIGHT_TEST_SEEDS", "0:150").split(":")))
DOORS = [(ow, ow.jit), (ow, ow.primitive), (torch, ow.from_torch)]
COMPILED_EVERY = 25
"""The graph fuzzers cover the kernels, so most of these programs are only evaluated."""


def described(value):
    """A copy that no later write can change."""
    if isinstance(value, ow.Tensor | torch.Tensor):
        assert type(value).__name__ != "FakeTensor"
        return [str(value.dtype), value.requires_grad, as_numpy(value).copy()]
    if isinstance(value, dict):
        return {key: described(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(described, value))
    if isinstance(value, np.ndarray):
        assert type(value) is np.ndarray
        return value.copy()
    assert type(value) in (bool, int, float, str, type(None)) or hasattr(value, "rate")
    return described(vars(value)) if hasattr(value, "rate") else value


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        assert found.shape == expected.shape
        size = np.abs(expected).max(initial=1, where=np.isfinite(expected))
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4 * size)
    elif isinstance(expected, list | dict):
        assert len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(found[key], expected[key])
    else:
        assert found == expected


class Run:
    def __init__(self, program, xp, seed, compile_with):
        self.xp, self.world = xp, program.world(xp, seed)
        self.function = compile_with(self.world["function"])
        self.rng = random.Random(seed)

    def call(self, changes):
        xp, world, rng = self.xp, self.world, self.rng
        for change in changes:
            world["number"] = rng.random()
            exec(change, world)
        values = np.random.default_rng(rng.getrandbits(32)).standard_normal((4, 3), np.float32)
        self.leaves = [
            xp.tensor(x, requires_grad=rng.random() < 0.8) for x in (values[:2], values[2])
        ]
        self.extras = [xp.tensor(values[3])]
        with xp.no_grad() if rng.random() < 0.15 else contextlib.nullcontext():
            self.result = self.function(*self.leaves, self.extras)

    def state(self):
        return described([eval(STATE, self.world), self.extras, self.leaves])

    def gradients(self):
        results = [self.result["a"], self.result["b"][0], *self.extras]
        loss = sum((y * y).sum() for y in results)
        sources = [*self.leaves, self.world["weight"], self.world["model"].weight]
        for x in sources:
            x.grad = None
        if loss.requires_grad:
            loss.backward()
        return [
            np.zeros(x.shape, np.float32) if x.grad is None else as_numpy(x.grad) for x in sources
        ]


def is_overwritten(error):
    """Eager autograd has lost a value that a compiled function computes again."""
    return "inplace" in str(error) or "in place" in str(error) or "in-place" in str(error)


@pytest.mark.filterwarnings("ignore:.*(runs unfused|traced on every call):RuntimeWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_compiled_program_does_what_its_python_does(seed, monkeypatch):
    xp, compile_with = DOORS[seed % len(DOORS)]
    if seed % COMPILED_EVERY:
        monkeypatch.setattr(
            Operation, "program", lambda self, strides: EvaluatedProgram(self.graph, strides)
        )
    program = RandomProgram(seed, writes_outside=compile_with is not ow.primitive)
    print(program.source, *program.changes, sep="\n")
    ours, theirs = (Run(program, xp, seed, x) for x in (compile_with, lambda f: f))
    for changes in [[], *program.changes]:
        try:
            theirs.call(changes)
        except KeyError:
            with pytest.raises(KeyError):
                ours.call(changes)
            return
        except RuntimeError as error:
            assert is_overwritten(error)
            return
        ours.call(changes)
        assert_same(described(ours.result), described(theirs.result))
        assert_same(ours.state(), theirs.state())
        try:
            expected = theirs.gradients()
        except RuntimeError as error:
            assert is_overwritten(error)
            continue
        assert_same(ours.gradients(), expected)
