"""Kernels written by hand in the loop IR, in its interpreter and on every target."""

import ctypes
import math

import numpy as np
import pytest
import torch
from fuzz import test_random_graphs
from helpers import assert_close, normal
from on_device import device_of, redirect
from torch.nn import functional

import opwright as ow
from opwright.compiler.loops import ir
from opwright.compiler.loops.builder import Builder, Variable
from opwright.compiler.loops.ir import AxisKind, Monoid, const, vector_axis, where
from opwright.compiler.loops.passes import lower
from opwright.compiler.loops.printer import text_of
from opwright.compiler.loops.schedule import Binding
from opwright.compiler.loops.verifier import verify
from opwright.ir import ops
from opwright.ir.dtypes import float32
from opwright.ir.graph import ordered
from opwright.ir.node import Node, placeholder
from opwright.ir.rewrite import Rules, rewrite
from opwright.targets.device import DeviceArray
from opwright.targets.llvm import abi, cache
from opwright.targets.llvm.target import Llvm
from opwright.targets.reference.interpreter import Pointer, interpret
from opwright.targets.steps import KernelStep

TILE = 16
every_target = pytest.mark.parametrize("target", ["interpreter", "cpu", "triton", "opencl"])


def run(target, function, programs, *given):
    """`given` are its arrays and then its numbers. Gives the last array."""
    verify(function)
    count = len(function.memories)
    arrays, numbers = [np.array(x).ravel() for x in given[:count]], list(given[count:])
    if target == "interpreter":
        memories = {x.name: Pointer(y) for x, y in zip(function.memories, arrays, strict=True)}
        names = (x.name for x in function.arguments)
        interpret(function, memories, dict(zip(names, numbers, strict=True)))
    elif target == "cpu":
        text = Llvm().source(function).text
        code, scratch = cache.machine_code(text, lambda: text), np.empty(1 << 16, np.uint8)
        words = np.array([*(y for x in arrays for y in (0, x.ctypes.data)), *numbers, 0])
        kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(abi.PARAMETERS))(code[abi.ENTRY])
        bases = words[-1:].ctypes.data
        kernel(words.ctypes.data, bases, scratch.ctypes.data, 0, 0, programs, 0, 0, 0, 0)
    else:
        device = device_of(target)
        there = [DeviceArray.uploaded(device, x) for x in arrays]
        step = KernelStep(None, device.target.source(function), [], numbers, programs)
        device.compile([step])[0]([x.owner for x in there], [x.address for x in there])
        arrays = [x.to_numpy() for x in there]
    return arrays[-1].reshape(given[count - 1].shape)


def exponential(target):
    """The interpreter knows `exp`. A target spells it with its own rules."""
    rules = (
        Rules()
        if target == "interpreter"
        else Llvm().traits.kernel_rules
        if target == "cpu"
        else device_of(target).target.traits.kernel_rules
    )
    source = placeholder((), float32)
    (result,) = rewrite([Node(ops.EXP, (source,), (), float32)], rules)

    def exp(x):
        values = {source: x}
        for node in ordered([result]):
            inputs = tuple(values[y] for y in node.inputs)
            values.setdefault(
                node, ir.Value(node.op, inputs, ir.joined(inputs), node.dtype, node.attr)
            )
        return values[result]

    return exp


def blocks_of(length):
    return (length + (TILE - 1)) // TILE


def flash_attention(exp):
    """Causal, at any length. Each program takes a tile of queries, and never holds all scores."""
    b = Builder()
    q, k, v, out = (b.memory(name, float32) for name in ("q", "k", "v", "out"))
    length = b.argument("length")
    queries, keys, width = (vector_axis(name, TILE) for name in ("queries", "keys", "width"))
    with b.loop("block", 0, blocks_of(length), kind=AxisKind.GRID) as block:
        rows = block * TILE + queries.down()
        asked = b.load(q, rows * TILE + width.across(), rows < length)
        peak = Variable(const(-math.inf, float32, (queries, None)))
        total = Variable(const(0.0, float32, (queries, None)))
        mixed = Variable(const(0.0, float32, (queries, width)))
        # The mask hides every tile past the diagonal, so the loop ends there.
        end = (block * TILE + TILE).at_most(length)
        with b.loop("first", 0, end, TILE, [peak, total, mixed], AxisKind.REDUCE) as first:
            at, exists = (first + keys.down()) * TILE + width.across(), keys.down() < length - first
            zeros = const(0.0, float32, (queries, keys))
            scores = ir.dot(asked, b.load(k, at, exists).transposed(), zeros) * TILE**-0.5
            scores = where(first + keys.across() <= rows, scores, -math.inf)
            (highest,) = ir.reduce(keys, ir.monoid_of(ops.MAX, float32), scores)
            highest = ir.apply(ops.MAX, peak.value, highest)
            weights, shrink = exp(scores - highest), exp(peak.value - highest)
            (added,) = ir.reduce(keys, ir.monoid_of(ops.ADD, float32), weights)
            mixed.value = ir.dot(weights, b.load(v, at, exists), mixed.value * shrink)
            peak.value, total.value = highest, total.value * shrink + added
        b.store(out, rows * TILE + width.across(), mixed.value / total.value, rows < length)
    return b.function("attention", (8, 16))


@every_target
def test_flash_attention(target):
    function = flash_attention(exponential(target))
    for length in (37, 16):
        q, k, v = (normal(length, TILE, seed=seed) for seed in range(3))
        found = run(target, function, math.ceil(length / TILE), q, k, v, np.zeros_like(q), length)
        given = (torch.tensor(x)[None] for x in (q, k, v))
        assert_close(found, functional.scaled_dot_product_attention(*given, is_causal=True)[0])


def direct_convolution():
    """3 x 3 with padding, a `dot` for each tap and slab of channels, and no matrix of windows."""
    b = Builder()
    x, weight, out = (b.memory(name, float32) for name in ("x", "weight", "out"))
    channels, height, width = map(b.argument, ("channels", "height", "width"))
    filters, inner, pixels = (vector_axis(name, TILE) for name in ("filters", "inner", "pixels"))
    with b.loop("block", 0, blocks_of(height * width), kind=AxisKind.GRID) as block:
        pixel = block * TILE + pixels.across()
        total = Variable(const(0.0, float32, (filters, pixels)))
        with (
            b.loop("first", 0, channels, TILE, [total], AxisKind.REDUCE) as first,
            b.loop("up", 0, const(3), 1, [total], AxisKind.REDUCE) as up,
            b.loop("left", 0, const(3), 1, [total], AxisKind.UNROLLED) as left,
        ):
            row, column = pixel // width + up - 1, pixel % width + left - 1
            inside = (const(0) <= row) & (row < height) & (const(0) <= column) & (column < width)
            at = (first + inner.down()) * (height * width) + pixel + ((up - 1) * width + left - 1)
            window = b.load(x, at, inside & (inner.down() < channels - first))
            at = (filters.down() * channels + first + inner.across()) * 9 + up * 3 + left
            taps = b.load(weight, at, inner.across() < channels - first)
            total.value = ir.dot(taps, window, total.value)
        b.store(out, filters.down() * (height * width) + pixel, total.value, pixel < height * width)
    return b.function("convolution", (8, 8))


@every_target
def test_direct_convolution(target):
    x, weight = normal(19, 5, 7), normal(TILE, 19, 3, 3, seed=1)
    found = run(target, direct_convolution(), 3, x, weight, normal(TILE, 5, 7), 19, 5, 7)
    assert_close(found, functional.conv2d(torch.tensor(x), torch.tensor(weight), padding=1))


def chunked_scan():
    """`h = decay * h + x` along rows: in parallel within a chunk, and carried between chunks."""
    b = Builder()
    decay, x, out = (b.memory(name, float32) for name in ("decay", "x", "out"))
    count, length = b.argument("count"), b.argument("length")
    rows, steps = vector_axis("rows", 2), vector_axis("steps", TILE)
    affine = Monoid.of(
        lambda a, p, c, q: (a * c, p * c + q), const(1.0, float32), const(0.0, float32)
    )
    with b.loop("pair", 0, count // 2, kind=AxisKind.GRID) as pair:
        state = Variable(const(0.0, float32, (rows, None)))
        with b.loop("first", 0, length, TILE, [state]) as first:
            at = (pair * 2 + rows.down()) * length + first + steps.across()
            exists = steps.across() < length - first
            scale, added = ir.scan(steps, affine, b.load(decay, at, exists), b.load(x, at, exists))
            b.store(out, at, states := state.value * scale + added, exists)
            state.value = states.last(steps)
    return b.function("scan", (2, 4))


@every_target
def test_chunked_scan(target):
    decay, x = np.cos(normal(4, 41)), normal(4, 41, seed=1)
    expected = x.astype(float)
    for step in range(1, 41):
        expected[:, step] += decay[:, step] * expected[:, step - 1]
    assert_close(run(target, chunked_scan(), 2, decay, x, np.zeros_like(x), 4, 41), expected)


@every_target
@pytest.mark.parametrize("side", [0, 1])
def test_a_tuple_reduction(target, side):
    """The logarithm of a sum of exponentials in one pass, by a maximum that rescales its sum."""
    b, exp = Builder(), exponential(target)

    def combine(a, p, c, q):
        peak = ir.apply(ops.MAX, a, c)
        return peak, p * exp(a - peak) + q * exp(c - peak)

    x, out = b.memory("x", float32), b.memory("out", float32)
    axes = vector_axis("down", 8), vector_axis("across", 8)
    tile = b.load(x, axes[0].down() * 8 + axes[1].across())
    online = Monoid.of(combine, const(-math.inf, float32), const(0.0, float32))
    kept = axes[0].down() if side else axes[1].across()
    for n, result in enumerate(ir.reduce(axes[side], online, tile, const(1.0, float32))):
        b.store(out, kept + 8 * n, result)
    values = normal(8, 8) * 50
    peak, total = run(target, b.function("online", (4, 4)), 1, values, normal(2, 8))
    assert_close(peak + np.log(total), torch.tensor(values).logsumexp(side))


@pytest.mark.parametrize("target", ["interpreter", "cpu", "opencl"])
def test_a_local_tile(target):
    b, lanes = Builder(), vector_axis("lanes", 8).across()
    x, out = b.memory("x", float32), b.memory("out", float32)
    b.store(staged := b.local("staged", float32, const(8)), lanes, b.load(x, lanes))
    b.barrier()
    with b.when(b.argument("reverses").differs(0)):
        b.store(out, lanes * -1 + 7, b.load(staged, lanes))
    function, values = b.function("reverse", (1, 8)), normal(8)
    assert_close(run(target, function, 1, values, values * 0, 1), values[::-1])
    assert_close(run(target, function, 1, values, values * 0, 0), values * 0)


def test_the_interpreter_runs_a_cores_schedule():
    """With a transposed operand, a kept value and a tail."""
    x, op = normal(45, 37).T, ow.primitive(lambda x: ow.softmax(x))
    (launch,) = op.traced(op.sorted((x,), {})).operation.program(((1, 37),)).plan.actions
    lowered = lower(launch, Llvm().traits, Binding())
    assert "transpose" in text_of(lowered.function) and lowered.sweeps.rounds[1].kept
    task = {"chunk": 0, "first_row": 0, "end_row": 37, "first_column": 0, "end_column": 45}
    values = {f"p{n}": value for n, (value, _) in enumerate(launch.params)}
    numbers = [(task | values)[x.name] for x in lowered.function.arguments]
    given = np.zeros(2, int), x.T, np.empty((37, 45), "f"), *numbers
    assert_close(run("interpreter", lowered.function, 1, *given), torch.tensor(x).softmax(1))


def test_the_interpreter_refuses_a_stray_access():
    x = normal(2, 41)
    with pytest.raises(IndexError, match="load goes outside decay"):
        run("interpreter", chunked_scan(), 1, x, x, x, 2, 42)


def _escapes(b, x, rows, columns):
    with b.loop("n", 0, const(3)) as n:
        pass
    b.load(x, n)


def _stores_in_a_reduction(b, x, rows, columns):
    with b.loop("n", 0, const(3), kind=AxisKind.REDUCE) as n:
        b.store(x, n, const(1.0, float32))


def _nests_a_grid(b, x, rows, columns):
    with b.loop("n", 0, const(3)), b.loop("m", 0, const(3), kind=AxisKind.GRID):
        pass


def _changes_a_carry(b, x, rows, columns):
    with b.loop("n", 0, const(3), carries=[total := Variable(const(0))]):
        total.value = b.load(x, const(0))


def _multiplies_the_wrong_axes(b, x, rows, columns):
    tile = b.load(x, rows.down() + columns.across())
    b.place(ir.dot(tile, tile, tile))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (_escapes, "used outside its block"),
        (_stores_in_a_reduction, "the reduction n stores"),
        (_nests_a_grid, "the grid m is nested"),
        (_changes_a_carry, "changes the type of a carry"),
        (_multiplies_the_wrong_axes, r"needs \(m, k\)"),
        (lambda b, x, m, n: b.place(m.down() + n.down()), "mixes different axes"),
        (lambda b, x, m, n: b.place(b.load(x, m.down()) + m.down()), "cannot give float32"),
        (lambda b, x, m, n: b.store(x, m.down(), m.down()), "of the wrong dtype"),
        (lambda b, x, m, n: b.load(x._replace(name="y"), m.down()), "y, which is not declared"),
        (lambda b, x, m, n: b.place(m.down().last(n)), "needs tiles along columns"),
        (lambda b, x, m, n: b.place(vector_axis("odd", 3).down()), "powers of two"),
    ],
)
def test_the_verifier_names_a_broken_rule(write, message):
    b = Builder()
    write(b, b.memory("x", float32), vector_axis("rows", 4), vector_axis("columns", 4))
    with pytest.raises(AssertionError, match=message):
        verify(b.function("broken"))


def test_the_printer():
    lines = text_of(chunked_scan()).splitlines()
    assert lines[0].startswith("function scan(decay: f32[], x: f32[], out: f32[], count: i64")
    assert "    for first: serial in 0..length step 16 carrying %1: f32[rows=2] = 0.0" in lines
    assert any("= scan[steps, {" in x and "mul a0 b0" in x for x in lines)
    assert any("load decay[" in x and "rows * length + steps * 1] if" in x for x in lines)


@pytest.mark.parametrize("target", ["cpu", "triton", "opencl"])
def test_one_switch_dumps_every_pass(target, monkeypatch, capsys):
    monkeypatch.setenv("OPWRIGHT_DUMP_IR", "1")
    (kernel,) = ow.explain(ow.softmax, normal(3, 5), target=target).kernels
    source, dump = kernel.source, capsys.readouterr().err
    titles = [x.strip("= ") for x in dump.splitlines() if x.startswith("===")]
    assert titles[0] == "trace" and "take short axes apart" in titles and source in dump
    assert titles[-5:] == ["expand ops", "schedule", "sweeps", "loops", target]


@pytest.mark.parametrize("seed", range(16, 24))
def test_random_programs_in_the_interpreter(seed, monkeypatch):
    redirect(monkeypatch, "interpreter")
    test_random_graphs.test_random_program(seed)
