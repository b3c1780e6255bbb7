"""Random programs in hard conditions, with a fence around each buffer, on one thread and on two.

`make fuzz` runs 20,000. OPWRIGHT_TEST_SEEDS, as "first:end", chooses others.
"""

import os
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from fuzz import random_graphs
from fuzz.guard_pages import fence_everything, fenced_bytes, fenced_copy
from fuzz.random_graphs import MORE_MAKERS, WHOLE_MAKERS, RandomProgram, strided_array
from fuzz.test_random_graphs import graph_of
from on_device import Redirected

import opwright as ow
from opwright.compiler.loops import passes
from opwright.targets.llvm import team, tiling
from opwright.targets.reference.evaluator import evaluate

SEEDS = range(*map(int, os.environ.get("OPWRIGHT_TEST_SEEDS", "0:100").split(":")))
TOLERANCES = {ow.float64: 1e-11, ow.float32: 2e-4, ow.float16: 2e-3, ow.bfloat16: 2e-2}
"""Beside the largest value. A 16-bit result is computed in float32, and rounded."""
ALIKE_ON_NAN = tuple(x for x in MORE_MAKERS if x is not random_graphs.along_an_axis)
"""Which outputs of a Fourier transform an infinity spoils depends on the algorithm."""


@pytest.fixture
def rng(seed, monkeypatch):
    rng = random.Random(f"conditions {seed}")
    if not os.environ.get("OPWRIGHT_TEST_TARGET"):
        fence_everything(monkeypatch, rng)
    monkeypatch.setattr(team, "_chosen_threads", None)
    monkeypatch.setattr(team, "cores", lambda: 2)
    monkeypatch.setattr(passes, "is_dumping", lambda: True)  # So each function is verified.
    # These programs are small, and would otherwise seldom be cut into tasks.
    monkeypatch.setattr(tiling, "_TASK_WORK", rng.choice((20, 300, tiling._TASK_WORK)))
    return rng


def aliased(arrays, rng):
    """Some become one array, overlapping windows of one buffer, or broadcasts."""
    arrays, memory = list(arrays), {}
    for n, x in enumerate(arrays):
        twins = [y for y in arrays[:n] if (y.shape, y.dtype) == (x.shape, x.dtype)]
        if not x.size or not x.ndim or (draw := rng.random()) < 0.2:
            continue
        if twins and draw < 0.5:
            arrays[n] = rng.choice(twins)
        elif draw < 0.85:
            if x.dtype not in memory:
                size = max(y.size for y in arrays) + 3
                memory[x.dtype] = fenced_copy(strided_array(rng, (size,), x.dtype).copy(), rng)
            window = memory[x.dtype][rng.randint(0, 3) :][: x.size].reshape(x.shape)
            arrays[n] = np.flip(window, rng.randrange(x.ndim)) if rng.random() < 0.3 else window
        else:
            arrays[n] = np.broadcast_to(x.take([0], rng.randrange(x.ndim)), x.shape)
    return arrays


def on_one_thread_and_two(run, program):
    results, scatters = [], Redirected.atomic_runs
    for count in (1, 2):
        ow.set_num_threads(count)
        results.append([np.array(x) for x in run()])
    if Redirected.atomic_runs > scatters:
        return results[0]
    for one, two in zip(*results, strict=True):
        assert np.array_equal(one.astype(float), two.astype(float), equal_nan=True), program
    return results[0]


def assert_agree(found, expected, tolerance, program, peers=None, coarseness=1):
    """NaN and the infinities must be in the same places.

    A rare program is ill-conditioned. There, it may be out by four times as much as NumPy's
    results in float32 and in float64 differ. `peers` gives those that are not `expected`. The tape
    rounds each gradient to its own dtype, whose steps are `coarseness` times those of float32.
    """
    for n, (a, b) in enumerate(zip(found, expected, strict=True)):
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert a.shape == b.shape, f"result {n}\n{program}"
        allowed = tolerance * np.abs(b[np.isfinite(b)]).max(initial=1)
        if peers and not np.allclose(a, b, 0, allowed, equal_nan=True):
            both = np.isfinite(b) & np.isfinite(other := peers()[n])
            allowed = max(allowed, 4 * coarseness * np.abs(other[both] - b[both]).max(initial=0))
            print(f"Result {n} is ill-conditioned, and may be out by {allowed}.")
        np.testing.assert_allclose(a, b, 0, allowed, err_msg=f"result {n}\n{program}")


def weighted(values, weights):
    return sum((y * w).sum() for y, w in zip(values, weights, strict=True))


def derivatives(seed, rng):
    is_spoiled, order = rng.random() < 0.3, rng.choice((0, 1, 1, 1, 2))
    makers = ALIKE_ON_NAN if is_spoiled else MORE_MAKERS
    dtypes = rng.choice([[ow.float32]] * 3 + [[x] for x in TOLERANCES] + [list(TOLERANCES)])
    program = RandomProgram(seed, np.float32, makers)
    shapes = [x.shape for x in program.arrays]
    inputs = [fenced_copy(strided_array(rng, x, rng.choice(dtypes)), rng) for x in shapes]
    for x in (x for x in rng.choices(inputs, k=3 * is_spoiled) if x.size):
        x[tuple(map(rng.randrange, x.shape))] = rng.choice((np.nan, np.inf, -np.inf, 0, -0.0))
    if rng.random() < 0.3:
        inputs = aliased(inputs, rng)
    tolerance = max(TOLERANCES[x.dtype] for x in inputs)
    weights, directions = (
        [fenced_copy(strided_array(rng, x, dtypes[0]), rng) for x in group] if order > n else []
        for n, group in enumerate(([program.shapes[n] for n in program.outputs], shapes))
    )

    @ow.primitive
    def together(inputs, weights, directions):
        first = ow.grad(lambda xs: weighted(program.ours(*xs), weights))
        second = ow.grad(lambda xs: weighted(first(xs), directions))
        return *program.ours(*inputs), *(x for f in (first, second)[:order] for x in f(inputs))

    def on_the_tape():
        leaves = [ow.Tensor(x).requires_grad_() for x in inputs]
        results = found = op(*leaves)
        for n, cotangents in enumerate((weights, directions)[:order]):
            if (total := weigh(found, cotangents)).requires_grad:
                total.backward(create_graph=n < order - 1)
            found = [ow.zeros_like(x) if x.grad is None else x.grad for x in leaves]
            results = (*results, *found)
            for x in leaves:
                x.grad = None
        return [x.numpy() for x in results]

    def in_numpy(dtype):
        # One array given twice would be traced as one input, so each gets a view of its own.
        wide = [[x.view() if x.itemsize == 8 else x.astype(dtype) for x in xs] for xs in groups]
        return evaluate(graph_of(together, *wide), [x for group in wide for x in group]), wide

    groups = (inputs, weights, directions)
    # What overflows or becomes zero depends on the dtype, and with infinities around that shows.
    expected, wide = in_numpy(np.float32 if is_spoiled else np.float64)
    if not is_spoiled:
        assert_agree(expected, in_pytorch(program, *wide), 1e-10, program)
    op, weigh = ow.primitive(program.ours), ow.primitive(weighted)
    run = on_the_tape if rng.random() < 0.3 else lambda: together(*groups)
    before = [x.tobytes() for group in groups for x in group]
    other = np.float64 if is_spoiled else np.float32
    peers = None if tolerance == TOLERANCES[ow.float64] else lambda: in_numpy(other)[0]
    steps = [float(ml_dtypes.finfo(x.dtype).eps) * 2**23 for x in inputs if run is on_the_tape]
    found = on_one_thread_and_two(run, program)
    assert_agree(found, expected, tolerance, program, peers, max([1, *steps]))
    assert [x.tobytes() for group in groups for x in group] == before


def in_pytorch(program, inputs, *cotangents):
    leaves = [torch.tensor(x.copy(), requires_grad=True) for x in inputs]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        results = found = program.theirs(*leaves)
    for group in filter(None, cotangents):
        total = weighted(found, [torch.tensor(x.copy()) for x in group]) + 0 * leaves[0].sum()
        found = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        results = (*results, *found)
    return [x.detach().numpy() for x in results]


def integers(seed, rng):
    program = RandomProgram(seed, rng.choice((np.int8, np.uint8, np.int32, np.int64)), WHOLE_MAKERS)
    inputs = aliased([fenced_copy(x, rng) for x in program.arrays], rng)
    expected = program.theirs(*(torch.tensor(x.copy()) for x in inputs))
    op = ow.primitive(program.ours)
    found = on_one_thread_and_two(lambda: op(*inputs), program)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), str(program), strict=True)


def updates(seed, rng):
    """Under `jit`, results are written over views of one buffer, which the inputs are views of."""
    program = RandomProgram(seed, np.float64, MORE_MAKERS)
    size = 2 * max(x.size for x in program.arrays) + 3
    start = strided_array(rng, (size,), np.float64).copy()
    cuts = [
        (rng.choice((0, 0, 1, 3, rng.randint(0, size - x.size))), rng.random() < 0.3, x.shape)
        for x in program.arrays
    ]
    values = [n for n in range(len(program.shapes)) if program.shapes[n] in [x[2] for x in cuts]]
    program.outputs = rng.choices(values, k=2)
    targets = [
        rng.choice([n for n, x in enumerate(cuts) if x[2] == program.shapes[y]])
        for y in program.outputs
    ]

    def views(whole):
        return [
            whole[:: -1 if backwards else 1][at:][: int(np.prod(shape))].reshape(shape)
            for at, backwards, shape in cuts
        ]

    def step(run, *inputs):
        first, second = (0.5 * y for y in run(*inputs))
        inputs[targets[0]][...] = first
        inputs[targets[1]][...] += second
        return inputs[0].sum()

    def theirs(*inputs):
        return [y.numpy() for y in program.theirs(*(torch.tensor(x.copy()) for x in inputs))]

    def run():
        memory[:] = start
        return [compiled(*arguments), memory]

    memory = fenced_bytes(start.nbytes, rng).view(np.float64)
    compiled, arguments = ow.jit(lambda *xs: step(program.ours, *xs)), views(ow.Tensor(memory))
    expected = start.copy()
    total = step(theirs, *views(expected))
    assert_agree(on_one_thread_and_two(run, program), [total, expected], 1e-11, program)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzzed_program(seed, rng):
    {0: integers, 1: updates}.get(seed % 8, derivatives)(seed, rng)


def below_the_top(x):
    return x.astype(np.float32).max(-1, keepdims=True) - x.astype(np.float64)


DTYPES = [*TOLERANCES, ow.int8, ow.uint8, ow.int32, ow.int64, ow.bool]
BEFORE_A_CAST = [
    lambda xp, a, b: a,
    lambda xp, a, b: xp.where(b > 0, a, a.max(-1, keepdims=True)),
    lambda xp, a, b: (a > 1) ^ (b > 0),
    lambda xp, a, b: xp.flip(a, -1),
    lambda xp, a, b: xp.stack([a, a, a], -1),
    lambda xp, a, b: xp.concat([a[:, :1], a], -1),
    lambda xp, a, b: xp.take_along_axis(a, (b > 0).astype(np.int64) * (a.shape[-1] - 1), -1),
    lambda xp, a, b: (a > 1).sum(0),
    lambda xp, a, b: (a > 1).cumsum(-1),
    lambda xp, a, b: below_the_top(xp.pad(a, ((2, 1), (0, 0)))),
    lambda xp, a, b: below_the_top(xp.pad(a, ((0, 0), (4, 4)))),
]


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_fuzzed_casts(seed, rng):
    """Short tails that widen as they are loaded, or narrow as they are stored."""
    shape = (
        rng.choice((1, 2, 5, 19)),
        rng.choice((0, 4, 8, 16, 32, 64)) + rng.choice((1, 1, 2, 3, 4)),
    )
    inputs = [fenced_copy(strided_array(rng, shape, rng.choice(DTYPES)), rng) for _ in range(2)]
    for x in inputs:
        x[...] = np.random.default_rng(rng.getrandbits(32)).integers(0, 4, shape)
    chosen = [(rng.choice(BEFORE_A_CAST), rng.choice(DTYPES)) for _ in range(3)]

    def casts(xp, a, b):
        return [function(xp, a, b).astype(dtype) for function, dtype in chosen]

    op = ow.primitive(lambda a, b: casts(ow, a, b))
    found = on_one_thread_and_two(lambda: op(*inputs), seed)
    for ours, theirs in zip(found, casts(np, *inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
