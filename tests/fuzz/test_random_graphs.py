"""Compiled values and gradients of random programs, against the plain evaluator and PyTorch.

Set OPWRIGHT_TEST_SEEDS to "first:end" for a longer run.
"""

import os

import numpy as np
import pytest
import torch
from fuzz.random_graphs import RandomProgram, strided_array

import opwright as ow
from opwright.compiler.graph.passes import graph_passes, program_passes
from opwright.frontend.tracing.arguments import Arguments
from opwright.ir.graph import verify
from opwright.ir.strides import contiguous
from opwright.targets.llvm.target import Llvm
from opwright.targets.reference.evaluator import evaluate

SEEDS = range(*map(int, os.environ.get("OPWRIGHT_TEST_SEEDS", "0:300").split(":")))


def graph_of(op, *arrays):
    return op.traced(Arguments(op.signature, arrays, {})).operation.graph


def assert_close(found, expected, tolerance, program):
    assert len(found) == len(expected)
    for n, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.shape == b.shape, f"result {n}\n{program}"
        allowed = tolerance * max(1, np.abs(b).max(initial=0))
        assert np.abs(a - b).max(initial=0) <= allowed, f"result {n}\n{program}"


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    dtype, tolerance = ((np.float32, 2e-4), (np.float64, 1e-11))[seed % 2]
    program = RandomProgram(seed, dtype)
    inputs = program.arrays
    weights = [strided_array(program.rng, program.shapes[n], dtype) for n in program.outputs]

    @ow.primitive
    def values_and_gradients(inputs, weights):
        def loss(inputs):
            return sum((y * w).sum() for y, w in zip(program.ours(*inputs), weights, strict=True))

        return *program.ours(*inputs), *ow.grad(loss)(inputs)

    wide = [[array.astype(np.float64) for array in group] for group in (inputs, weights)]
    graph = graph_of(values_and_gradients, *wide)
    expected = evaluate(graph, [*wide[0], *wide[1]])
    verify(graph)
    every = graph_passes([contiguous(x.shape) for x in graph.inputs], Llvm().traits)
    passes = list(every.values())[: list(every).index("copy transposed tables")]  # Core ops alone.
    for graph_pass in (*program_passes(Llvm().traits.costs).values(), *passes):
        verify(graph := graph_pass(graph))

    # The evaluator shares the derivative rules with the compiler, so PyTorch checks those.
    leaves = [torch.tensor(array.copy(), requires_grad=True) for array in wide[0]]
    outputs = program.theirs(*leaves)
    cotangents = [torch.tensor(array.copy()) for array in wide[1]]
    gradients = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
    assert_close(expected, [x.detach().numpy() for x in (*outputs, *gradients)], 1e-11, program)

    # Forward and backward as one program, as under `jit`.
    assert_close(values_and_gradients(inputs, weights), expected, tolerance, program)

    # Forward and backward as two programs, joined by the tape.
    tensors = [ow.Tensor(array).requires_grad_() for array in inputs]
    results = ow.primitive(program.ours)(*tensors)
    ow.primitive(lambda ys, ws: sum((y * w).sum() for y, w in zip(ys, ws, strict=True)))(
        results, weights
    ).backward()
    found = [*results, *(ow.zeros_like(x) if x.grad is None else x.grad for x in tensors)]
    assert_close([x.numpy() for x in found], expected, tolerance, program)


@pytest.mark.parametrize("seed", SEEDS[::12])
def test_a_value_rounds_alike_wherever_it_is_used(seed):
    """A tolerance cannot see this, but whatever compares a value with its own maximum can."""
    program = RandomProgram(seed, np.float32)
    outputs = [program.shapes[n] for n in program.outputs]
    axes = [program.rng.randrange(len(shape)) if shape else None for shape in outputs]

    @ow.primitive
    def counts(inputs):
        found = []
        for y, axis in zip(program.ours(*inputs), axes, strict=True):
            if axis is not None and y.size:
                parts = ow.concat(ow.split(y, [1], axis), axis)
                found.append((parts == y.max(axis, keepdims=True)).any(axis))
                found.append(ow.isfinite(ow.top_k(y, 1, axis)).sum(axis) == 1)
        return [*found, ow.ones(1, ow.bool)]

    assert all(x.all() for x in counts(program.arrays)), program
