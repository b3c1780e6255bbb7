"""Strides, `grad_fn` and computation graphs, against NumPy and derivatives worked by hand."""

import numpy as np
import pytest
from helpers import assert_close

import opwright as ow
from opwright.cortex import Interpreter


def test_strides_count_elements():
    array = np.zeros((2, 3, 4))
    for view in (lambda x: x, lambda x: x.T, lambda x: x[:, ::-2, 1]):
        assert view(ow.tensor(array)).strides == tuple(n // 8 for n in view(array).strides)


def test_grad_fn_leads_back_to_the_leaves():
    a, b = ow.tensor([[1.0, -2]], requires_grad=True), ow.tensor([[3.0], [1]])
    step = ow.relu(a @ b).grad_fn
    (product,) = step.inputs
    assert (step.name, product.name, a.grad_fn, (b + 1).grad_fn) == ("relu", "matmul", None, None)
    assert product.inputs[0] is a and product.inputs[1] is None
    by_a, by_b = product.backward([[2.0]])
    assert (by_a.tolist(), by_b, a.grad) == ([[6, 2]], None, None)


def test_a_graph_gives_every_nodes_value_and_gradient():
    def function(x):
        y = ow.exp(x)
        y += x  # The node of `exp` must keep its own value.
        return (y[::-1] * x).sum()

    graph = ow.computation_graph(function, ow.zeros(2))
    x = np.float32([1, 2])
    y, outputs = np.exp(x) + x, graph.forward(x)
    expected = {
        "leaf": (x, y[::-1] + x[::-1] * (np.exp(x) + 1)),
        "exp": (np.exp(x), x[::-1]),
        "view": (y[::-1], x),
        "sum": (y[::-1] @ x, 1),
    }
    ids, gradients = {node.operation: node.id for node in graph.nodes}, graph.backward()
    for name, (value, gradient) in expected.items():
        assert_close(outputs[ids[name]], value)
        assert_close(gradients[ids[name]], gradient)
    assert (0, ids["exp"]) in graph.edges and all(a < b for a, b in graph.edges)


def test_cortex_reads_the_graph_behind_a_tensor():
    name, strides, text, gradients, again = Interpreter().run("""
        let x := tensor[[[1, 2]], requires_grad: true]
        let y := sum[x * x]
        let graph := computation_graph[y]
        func cubes[t] | return sum[t ** 3] ^
        let again := computation_graph[cubes, [1, 1]].forward[[1, 2]]
        [y.grad_fn.name, x.strides, str[graph], graph.backward[3], again[len[again] - 1]]
    """)
    assert (name, strides, gradients[0].tolist(), again.item()) == ("sum", [2, 1], [[6, 12]], 9)
    assert text.splitlines()[1] == "%1 = multiply(%0, %0): float64[1, 2]"


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("no strides in compiled", ow.jit(lambda x: x * x.strides[0])),
        ("reads the tape", ow.jit(lambda x: x * bool((x * 2).grad_fn))),
        ("result's shape", lambda x: ow.computation_graph(x * 2).backward()),
        ("graph of a function", lambda x: ow.computation_graph(x * 2).forward(x)),
        ("requires a gradient", lambda x: ow.computation_graph(x.detach())),
    ],
)
def test_mistakes(message, call):
    with pytest.raises(ow.Error, match=message):
        call(ow.ones(2, requires_grad=True))
