import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import opwright as ow

both_modes = pytest.mark.parametrize("compiled", [lambda f: f, ow.jit], ids=["eager", "jit"])


def counted(compile_with, function):
    """The compiled function, and a list that grows with each trace."""
    compiled, traces = compile_with(function), []
    owner = compiled.forward.primitive if isinstance(compiled, torch.nn.Module) else compiled
    trace = owner._trace
    owner._trace = lambda *args, **options: (traces.append(None), trace(*args, **options))[1]
    return compiled, traces


def f32(*values):
    return np.array(values, np.float32)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def direction(shape, seed):
    """Random, and held exactly by every float dtype."""
    return np.asarray(np.round(normal(*shape, seed=seed) * 8) / 8)


def as_numpy(value):
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def assert_close(found, expected, tolerance=1e-6):
    """Equal shapes, and errors small beside the largest expected value."""
    found, expected = as_numpy(found), as_numpy(expected)
    assert found.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)].astype(complex)).max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def assert_equal(found, expected):
    np.testing.assert_array_equal(as_numpy(found), as_numpy(expected))
    assert as_numpy(found).shape == as_numpy(expected).shape


def gradient(function, *arrays, argnums=0):
    """The gradient of the sum of a function, compiled as a primitive."""
    op = ow.primitive(function)
    return ow.grad(lambda *args: op(*args).sum(), argnums)(*arrays)


def derivatives(function, arrays, dtype, order=2):
    """Values, gradients and second derivatives along fixed random directions, through autograd."""
    leaves = [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]
    results = function(*leaves)
    orders = [list(results) if isinstance(results, tuple | list) else [results]]
    for _ in range(order):
        tracked = [(n, y) for n, y in enumerate(orders[-1]) if y.requires_grad]
        total = sum((y * torch.tensor(direction(y.shape, n))).sum() for n, y in tracked)
        found = [torch.zeros_like(leaf) for leaf in leaves]
        if tracked:
            found = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        orders.append(list(found))
    return [y for order in orders for y in order]


def start_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=variables, stdout=pipe, stderr=pipe, text=True)


def output_of(process):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, **environment):
    return output_of(start_python(code, **environment))


def peak_growth(code, *, whole_process=False):
    """How far `work()` in `code` raises a new process's peak bytes. Then runs `check()`."""
    measure = """
        def peak():
            from pathlib import Path

            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

        ow.exp(ow.ones(1))  # Loads LLVM.
        before = peak()
        work()
        print(before, peak())
        check()
    """
    output = run_python(textwrap.dedent(code) + textwrap.dedent(measure), OPWRIGHT_THREADS=2)
    before, after = map(int, output.split())
    return after if whole_process else after - before
