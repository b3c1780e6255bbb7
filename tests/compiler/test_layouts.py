"""The special paths for memory: transposed operands, narrow rows and streaming stores."""

import numpy as np
import pytest
import torch
from fuzz import test_random_graphs
from helpers import assert_close, assert_equal, derivatives, normal

import opwright as ow
from opwright.targets.llvm import allocator, machine


def normalised(x, gain, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / ((centred * centred).mean(axis, keepdims=True) + 0.1) * gain


def assert_follows_pytorch(x, axis):
    gain, cotangent = torch.tensor(normal(x.shape[-1], seed=1)), normal(*x.shape, seed=2)
    results = []
    for function, dtype in ((ow.primitive(normalised), x.dtype), (normalised, torch.float64)):
        leaves = [y.to(dtype).detach().requires_grad_() for y in (x, gain)]
        y = function(*leaves, axis)
        results.append([y, *torch.autograd.grad(y, leaves, torch.tensor(cotangent, dtype=dtype))])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 1e-5)


def source_of(op, *arguments):
    return "".join(kernel.source for kernel in ow.explain(op, *arguments).kernels)


@pytest.mark.parametrize("shape", [(70, 45), (3, 33, 100), (5, 2000), (257, 9)])
@pytest.mark.parametrize("axis", [-1, -2])
def test_transposed_operands(shape, axis):
    assert_follows_pytorch(torch.tensor(normal(*shape)).mT.contiguous().mT, axis)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8, np.bool_])
def test_a_transposed_operand_is_not_gathered(dtype):
    x, y = (np.round(normal(*shape) * 2).astype(dtype) for shape in ((100, 67), (67, 100)))
    op = ow.primitive(lambda x, y: ow.where(y > 0, x, y))
    assert_equal(op(x.T, y), np.where(y > 0, x.T, y))
    assert "gather" not in source_of(op, x.T, y)


def test_a_value_broadcast_along_a_padded_axis_is_not_gathered():
    x, gain = normal(9, 40), normal(9, 1)
    op = ow.primitive(lambda x, gain: ow.pad(x * gain, [(0, 0), (2, 1)]) + 1)
    assert_close(op(x, gain), np.pad(x * gain, [(0, 0), (2, 1)]) + 1)
    assert "gather" not in source_of(op, x, gain)
    twice = ow.primitive(lambda x: ow.pad(ow.broadcast_to(ow.pad(x, 1), (4, 11, 3)), 2) + 1)
    assert_equal(twice(gain), np.pad(np.broadcast_to(np.pad(gain, 1), (4, 11, 3)), 2) + 1)


@pytest.mark.parametrize(
    ("left", "right", "is_sums"),
    [
        ((2000, 3, 3), (2000, 3, 3), True),
        ((50, 83, 4, 4), (83, 4, 1), True),
        ((8200, 1, 2), (2, 2), True),
        ((1001, 5, 7), (1001, 7, 6), False),
    ],
)
def test_large_batches_of_small_matrices(left, right, is_sums):
    op = ow.primitive(lambda a, b: ow.tanh(a @ b))
    leaves = [torch.tensor(normal(*shape), requires_grad=True) for shape in (left, right)]
    exact = [x.detach().double().requires_grad_() for x in leaves]
    found, expected = op(*leaves), torch.tanh(exact[0] @ exact[1])
    assert_close(found, expected, 2e-6)
    gradients = (torch.autograd.grad(y.sum(), x) for y, x in ((found, leaves), (expected, exact)))
    for ours, theirs in zip(*gradients, strict=True):
        assert_close(ours, theirs, 1e-5)
    assert ("matmul" in str(ow.explain(op, *leaves))) != is_sums


@pytest.mark.parametrize("shape", [(5000, 3), (4100, 2), (300, 17, 4)])
@pytest.mark.parametrize("axis", [-1, -2])
def test_narrow_rows(shape, axis):
    assert_follows_pytorch(torch.tensor(normal(*shape)), axis)


def test_a_few_wide_rows():
    assert_follows_pytorch(torch.tensor(normal(37, 9001)), -1)


@pytest.fixture
def tiny_caches(monkeypatch):
    if not machine.host().is_x86:
        pytest.skip("only x86 streams its stores")
    monkeypatch.setattr(machine, "caches", lambda: machine.Caches(shared=64))
    monkeypatch.setattr(allocator, "POOLED_FROM", 1)  # The pool's blocks start on cache lines.


@pytest.mark.parametrize(("width", "streams"), [(64, True), (1008, True), (1000, False)])
def test_only_rows_that_start_on_cache_lines_are_streamed(tiny_caches, width, streams):
    x = normal(50, width)
    assert ("nontemporal" in source_of(ow.primitive(normalised), x, x[0], -1)) == streams
    assert_follows_pytorch(torch.tensor(x), -1)


@pytest.mark.parametrize("dtype", [ow.float16, ow.bfloat16])
@pytest.mark.parametrize("width", [32, 96, 1056])
def test_sixteen_bit_results_are_streamed_too(tiny_caches, dtype, width):
    x, op = normal(70, width).astype(dtype), ow.primitive(lambda x, y: x * y)
    assert ("nontemporal" in source_of(op, x, x[0])) == (machine.host().vector_bytes > 16)
    assert_equal(op(x, x[0]), x * x[0])


def test_streaming_gives_way_to_a_misaligned_result(tiny_caches):
    x, op = normal(8, 64), ow.primitive(lambda x: x * 2)
    assert "nontemporal" in source_of(op, x)
    program = op.traced(op.sorted((x,), {})).operation.program(((64, 1),))
    memory = allocator.aligned_bytes(x.nbytes + 4).view(np.float32)
    for out in (memory[:-1], memory[1:]):
        program.run([x.ctypes.data, out.ctypes.data])
        assert_equal(out, 2 * x.ravel())


@pytest.mark.parametrize("seed", test_random_graphs.SEEDS[::25])
def test_random_programs_with_streaming(tiny_caches, seed):
    test_random_graphs.test_random_program(seed)


@pytest.mark.parametrize("kernel_size", [2, 3], ids=["one product", "a product for each phase"])
def test_a_norm_after_a_transposed_convolution_gathers_nothing(kernel_size):
    def normed(x, w, convolve, norm):
        return norm(convolve(x, w, stride=2), 4)

    x, w = normal(2, 8, 32, 32), normal(8, 32, kernel_size, kernel_size, seed=1)
    op = ow.primitive(lambda x, w: normed(x, w, ow.conv_transpose2d, ow.group_norm))
    large = [
        k for k in ow.explain(op, x, w).kernels if k.bytes > 1 << 19 and "matmul" not in k.kind
    ]
    assert large and not any("masked.gather" in k.source for k in large)
    theirs = torch.nn.functional.conv_transpose2d, torch.nn.functional.group_norm
    assert_close(op(x, w), normed(torch.tensor(x), torch.tensor(w), *theirs), 1e-5)


def test_float16_is_converted_by_the_processor_if_it_can():
    source = source_of(ow.primitive(lambda x: x * 2), np.ones(64, np.float16))
    assert ("fptrunc" in source) == machine.host().converts_float16


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_interleaved_components_are_moved_as_whole_vectors(width, dtype):
    x, gain = (100 * normal(5003, width)).astype(dtype), np.arange(1, width + 1, dtype=dtype)
    op = ow.primitive(lambda x, gain: x * gain)
    assert_equal(op(x, gain), x * gain)
    assert_equal(
        op(x.ravel()[1 : 1 - width].reshape(-1, width), gain),
        x.ravel()[1 : 1 - width].reshape(-1, width) * gain,
    )
    source = source_of(op, x, gain)
    assert source.count("call void @llvm.masked.store") == width  # Those of the row's tail.


def test_many_small_matrices_need_a_gather_only_for_their_tail():
    a, b = normal(4099, 3, 3), normal(4099, 3, 3, seed=1)
    op = ow.primitive(lambda a, b: a @ b)
    assert_close(op(a, b), a @ b)
    assert source_of(op, a, b).count("call void @llvm.masked.scatter") == 9


def test_a_lookup_computes_only_its_rows_of_a_table():
    table, ids = (50 * normal(4000, 64)).astype(np.int8), np.array([7, 3999, 7])
    scale, half = normal(4000, 1, seed=1), table.astype(np.float16)

    @ow.primitive
    def looked_up(table, scale, half, ids):
        with ow.no_grad():
            return ow.embedding(ids, table.astype(ow.float32) * scale), ow.embedding(ids, half)

    for found, expected in zip(
        looked_up(table, scale, half, ids), (table * scale, half), strict=True
    ):
        assert_equal(found, expected[ids])
    assert sum(x.bytes for x in ow.explain(looked_up, table, scale, half, ids).kernels) < 10_000


def test_a_scatter_leaves_costly_work_to_a_kernel_that_threads_can_share():
    terms, ids = normal(6, 300, 8), np.arange(300) % 7
    op = ow.primitive(lambda x, ids: ow.scatter_add(ow.zeros((7, 8)), ids, ow.exp(x).sum(0)))
    expected = np.zeros((7, 8))
    np.add.at(expected, ids, np.exp(terms).sum(0))
    assert_close(op(terms, ids), expected.astype(np.float32))
    (scatter,) = (x for x in ow.explain(op, terms, ids).kernels if "scatter" in x.kind)
    assert scatter.bytes < terms.nbytes / 2


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(3, 7, 45), (5, 300), (16, 160, 9)])
def test_a_scan_along_the_last_axis_reads_no_columns(shape, reverse):
    def step(xp, h, x):
        return [xp.tanh(0.9 * h + x)] * 2

    @ow.primitive
    def ours(x):
        start = ow.zeros(x.shape[:-1], x.dtype)
        return ow.scan(lambda h, x: step(ow, h, x), start, x, axis=-1, reverse=reverse)[1]

    def theirs(x):
        h, found = 0, {}
        for t in range(shape[-1])[:: 1 - 2 * reverse]:
            h, found[t] = step(torch, h, x[..., t])
        return torch.stack([found[t] for t in range(shape[-1])], -1)

    x = normal(*shape)
    for pair in zip(*(derivatives(f, [x], torch.float64) for f in (ours, theirs)), strict=True):
        assert_close(*pair, 1e-12)
    assert "masked.gather" not in source_of(ours, x)
