import operator

import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import assert_close, assert_equal, f32, normal, peak_growth

import opwright as ow
from opwright.cortex import Interpreter

MATRIX = scipy.sparse.random_array((7, 5), density=0.3, rng=0, format="csr")


def test_a_million_square_matrix_stays_sparse():
    code = """
        import numpy as np
        import opwright as ow

        n, random = 10**6, np.random.default_rng(0)
        indices = random.integers(0, n, (2, n))
        values, x = ow.randn(n, requires_grad=True), ow.randn(n, requires_grad=True)

        def work():
            ((ow.sparse(indices, values, (n, n)) @ x) ** 2).sum().backward()

        def check():
            from scipy.sparse import coo_array

            matrix = coo_array((values.numpy().astype(float), tuple(indices)), (n, n))
            slope = 2 * (matrix @ x.numpy())
            assert np.allclose(x.grad, matrix.T @ slope, atol=1e-4)
            assert np.allclose(values.grad, slope[indices[0]] * x.numpy()[indices[1]], atol=1e-4)
    """
    assert peak_growth(code, whole_process=True) < 200e6


def test_scipy_in_and_out():
    ours, dense = ow.sparse(MATRIX), MATRIX.toarray()
    assert (ours.shape, ours.nnz, ours.dtype) == ((7, 5), MATRIX.nnz, ow.float64)
    assert_equal(ours.to_dense(), dense)
    assert_close((ours.T * 3 + ours.T).to_scipy().toarray(), 4 * dense.T)


@pytest.mark.parametrize("make", [np.asarray, ow.tensor, torch.tensor])
def test_products_return_the_kind_of_the_dense_side(make):
    matrix, dense = ow.sparse(MATRIX), MATRIX.toarray()
    for shape in ((5,), (5, 3), (2, 5, 3)):
        x = normal(*shape)
        assert type(matrix @ make(x)) is type(make(x))
        assert_close(matrix @ make(x), dense @ x)
        rows = normal(*shape[1:], 7)
        assert_close(make(rows) @ matrix, rows @ dense)


def test_duplicates_add_and_sums_keep_what_is_large_sparse():
    indices = [[0, 0, 1], [5, 5, 2], [1, 1, 0]]
    cube = ow.sparse(indices, np.int8([100, 100, 7]), (2, 10**9, 2), layout="axes")
    assert cube.sum().item() == 207
    assert cube.sum((0, 1)).tolist() == [7, 200]
    assert cube.sum(2).shape == (2, 10**9) and cube.sum(1).to_dense().tolist() == [[0, 200], [7, 0]]
    assert ow.sparse(np.zeros((2, 0), int), [], (2, 2)).to_dense().tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("indices", "layout", "expected"),
    [
        ([[0, 0], [1, 2]], "entries", [[1, 0, 0], [0, 0, 2]]),
        ([[0, 0], [1, 2]], "axes", [[0, 1, 2], [0, 0, 0]]),
        ([[0, 1], [1, 2]], None, [[0, 1, 0], [0, 0, 2]]),  # Both readings agree.
        ([[0, 0], [1, 2], [1, 0]], None, [[1, 0, 0], [3, 0, 2]]),
        ([[0, 1, 1], [0, 2, 0]], None, [[1, 0, 0], [3, 0, 2]]),
    ],
)
def test_indices_come_by_entry_or_by_axis(indices, layout, expected):
    values = [1, 2, 3][: np.size(indices) // 2]
    assert ow.sparse(indices, values, (2, 3), layout=layout).to_dense().tolist() == expected
    cortex = Interpreter({"layout": layout})
    cortex.run(f"""func made[v] |
        return sparse[indices: {indices}, values: v, shape: [2, 3], layout: layout].to_dense[]
    ^""")
    for call in ("made", "jit[made]"):
        assert cortex.run(f"{call}[tensor[{values}]]").tolist() == expected


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b, x: a @ b.T,
        lambda a, b, x: a * b,
        lambda a, b, x: x[0] * a * x[:, :1] / (x * x + 1),
        lambda a, b, x: operator.iadd((x - a) * (b - x) + a, b),
    ],
)
def test_sparse_arithmetic_has_the_values_and_gradients_of_dense(combine):
    places = np.random.default_rng(0).integers(0, 4, (2, 2, 9))  # Some of them repeat.
    given = [normal(*shape, seed=n).astype(float) for n, shape in enumerate([(9,), (9,), (4, 5)])]
    ours, theirs = ([xp.tensor(x, requires_grad=True) for x in given] for xp in (ow, torch))
    found = combine(*(ow.sparse(places[n], ours[n], (4, 5)) for n in (0, 1)), ours[2])
    found = found.to_dense() if hasattr(found, "nnz") else found
    blank = torch.zeros(4, 5).double()
    dense = [blank.index_put(tuple(torch.tensor(places[n])), theirs[n], True) for n in (0, 1)]
    expected = combine(*dense, theirs[2])
    assert_close(found, expected.detach())
    for y in found, expected:
        (y**2).sum().backward()
    for x, y in zip(ours, theirs, strict=True):
        if x.grad is not None or y.grad is not None:
            assert_close(x.grad, y.grad)


def test_a_product_of_sparse_matrices_stays_sparse_and_follows_new_indices():
    def corner(column):
        return ow.sparse([[0, column], [5, 7], [7, 10**9 - 1]], [2.0, 3, 4], (10**9, 10**9))

    square = ow.jit(lambda m: m @ m)
    with pytest.warns(RuntimeWarning, match="multiplies two sparse"):
        assert square(corner(5)).values.tolist() == [6, 12]
    assert square(corner(7)).indices.tolist() == [[0, 5], [10**9 - 1] * 2]
    assert (ow.sparse([], [], (2, 10**9)) @ corner(5)).nnz == 0


@pytest.mark.parametrize("compiled", [ow.primitive, ow.jit])
def test_a_sparse_tensor_passes_in_and_out_of_compiled_code(compiled):
    op = compiled(lambda matrix, x: (matrix * x.sum(), matrix @ x))
    for factor in (1, 2):
        scaled, product = op(ow.sparse(MATRIX * factor), ow.ones(5))
        assert_close(scaled.to_dense(), MATRIX.toarray() * factor * 5)
        assert_close(product, MATRIX.sum(1) * factor)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("shapes .7, 5. and .7,.", lambda m: m @ normal(7)),
        ("shapes .7, 5. and .7, 5.", lambda m: m @ m),
        ("shapes .7, 5. and .5, 7.", lambda m: m * m.T),
        ("does not broadcast", lambda m: m * normal(2, 7, 5)),
        ("divides by its zeros", lambda m: ow.ones((7, 5)) / m),
        ('"entries" if.*"axes" if', lambda m: ow.sparse([[0, 0], [1, 2]], [1.0, 2], (3, 3))),
        (r"shape \(1, 2\) for 1", lambda m: ow.sparse([[0], [1]], [1.0], (3, 3), layout="entries")),
        ("differ in length", lambda m: ow.sparse([[0], []], [1.0], (3, 3))),
        ("to_dense", lambda m: m + 1),
        ("index -1 for axis 1", lambda m: ow.sparse([[0], [-1]], [1.0], (2, 2))),
    ],
)
def test_sparse_mistakes(message, call):
    with pytest.raises(ow.Error, match=message):
        call(ow.sparse(MATRIX))


def chain(x, w):
    y = ow.softmax(ow.tanh(x * 2 + w)[::-1].T.reshape(5, -1), 0)
    y += 1
    return (y - y.mean()) ** 2


def test_lazy_ops_wait_and_then_run_as_one_program(monkeypatch):
    from opwright.targets.llvm.program import Program

    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, *args: runs.append(self) or run(self, *args))
    x = ow.tensor(normal(100, 40))
    y = ow.sigmoid(ow.lazy(x) * 2 + 1).sum(-1)
    assert y.shape == (100,) and "not evaluated" in repr(y) and not runs
    assert_close(y, (1 / (1 + np.exp(-x.numpy() * 2 - 1))).sum(-1))
    assert y.eval() is y.eval()
    assert len(runs) == len(runs[0].plan.actions) == 1
    ow.sigmoid(ow.lazy(x) * 2 + 1).sum(-1).eval()
    assert runs[1] is runs[0]


@pytest.mark.parametrize("make", [ow.tensor, torch.tensor])
def test_lazy_values_and_gradients_are_the_eager_ones(make):
    x, w = (make(normal(*shape), requires_grad=True) for shape in ((10, 7), (7,)))
    y = chain(ow.lazy(x), w)
    y[1].sum().backward()
    assert type(y.eval()) is type(x)
    expected = ow.grad(lambda *args: chain(*args)[1].sum(), (0, 1))(normal(10, 7), normal(7))
    assert_close(x.grad, expected[0])
    assert_close(w.grad, expected[1])


def test_lazy_tensors_go_wherever_tensors_do():
    x = ow.tensor([1.0, 2.0], requires_grad=True)
    doubled = ow.lazy(x) * 2
    with ow.no_grad():
        constant = doubled * doubled
    ow.jit(lambda a: (a * constant).sum())(doubled).backward()
    assert x.grad.tolist() == [8, 32]
    assert float(doubled[1]) == 4 and str(doubled) == "[2. 4.]"
    assert ow.primitive(lambda a: (ow.lazy(a) + 1).eval())(f32(1)) == 2
    noise = ow.dropout(ow.lazy(np.ones(99)))
    assert_equal(noise + 0, noise * 1)


def test_a_long_lazy_chain():
    y = ow.lazy(np.zeros(3))
    for _ in range(3000):
        y = y + 1
    assert y.tolist() == [3000] * 3


@pytest.mark.parametrize("make", [ow.tensor, torch.tensor])
def test_a_write_before_the_lazy_read_is_refused(make):
    x = make([1.0])
    y = ow.lazy(x) + 1
    x += 1
    with pytest.raises(RuntimeError, match="changed in place before"):
        y.eval()


def test_a_lazy_op_belongs_to_the_moment_at_which_it_was_written():
    w, buffer = torch.ones(2, requires_grad=True), np.ones(2, np.float32)
    tracked = ow.lazy(w) * 2 * buffer
    buffer[:] = 5
    with torch.no_grad():
        constant = ow.lazy(w) * 3
        assert tracked.tolist() == [2, 2]
    (tracked * constant).sum().backward()
    assert w.grad.tolist() == [6, 6]


def test_a_chain_that_is_read_as_it_grows_stops_compiling():
    x, expected, compiles = ow.lazy(ow.ones(5)), np.ones(5), []
    for _ in range(12):
        x, expected = ow.sin(x) * 0.99, np.sin(expected) * 0.99
        assert x.sum().item() == pytest.approx(expected.sum())
        compiles.append(ow.stats().compiles)
    assert compiles[3] == compiles[-1]
