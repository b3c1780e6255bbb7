"""Each mistake gives an error of the right type that names its cause and the user's line."""

import numpy as np
import pytest
from helpers import normal

import opwright as ow
from opwright import nn, optim

X, V = normal(3, 4), normal(5)
T = ow.tensor(X)

MISTAKES = [
    (ValueError, r"add cannot broadcast the shapes \(3, 4\) and \(5,\)", lambda: ow.add(X, V)),
    (ValueError, r"matmul cannot multiply the shapes \(3, 4\) and \(3, 4\)", lambda: T @ T),
    (ValueError, r"layer_norm needs a weight of shape \(4,\)", lambda: ow.layer_norm(X, V)),
    (ValueError, r"linear needs a bias of shape \(3,\)", lambda: ow.linear(X, X, V)),
    (ValueError, r"reshape cannot make the shape \(5, -1\)", lambda: T.reshape(5, -1)),
    (ValueError, "sum got axis 2", lambda: ow.sum(X, 2)),
    (ValueError, "same axis twice", lambda: ow.mean(X, (0, -2))),
    (ValueError, "max has no value over an empty axis", lambda: ow.max(X[:0])),
    (ValueError, "concat needs shapes", lambda: ow.concat([X, X.T])),
    (ValueError, "stack needs at least one", lambda: ow.stack([])),
    (ValueError, "into 3 equal parts", lambda: ow.split(X, 3, 1)),
    (ValueError, "negative", lambda: ow.zeros((2, -1))),
    (ValueError, r"labels of shape \(3,\)", lambda: ow.cross_entropy(X, np.arange(4))),
    (ValueError, "'none', 'tanh'", lambda: ow.gelu(X, "fast")),
    (ValueError, "no device 'cuda:99'", lambda: ow.ones(2, device="cuda:99")),
    (ValueError, "returns a single float", lambda: ow.grad(ow.sin)(X)),
    (ValueError, "broadcast tensor", lambda: T.broadcast_to((2, 3, 4)).copy_(0)),
    (ValueError, r"value of shape \(5,\)", lambda: ow.zeros(3).copy_(V)),
    (ValueError, "lr must be 0 or more", lambda: optim.Adam([T], lr=-1)),
    (ValueError, "Missing: .'bias', 'weight'", lambda: nn.Linear(1, 1).load_state_dict({})),
    (ValueError, "number of threads", lambda: ow.set_num_threads(0)),
    (IndexError, "index 3 is outside axis 0", lambda: T[3]),
    (IndexError, "too many parts", lambda: T[0, 0, 0]),
    (IndexError, "index -5 is out of range. Valid values are -4 to 3", lambda: T[:, [0, -5]]),
    (IndexError, "id 3 is out of range", lambda: ow.embedding(np.array([0, 3]), X)),
    (IndexError, "id -1 is out of range", lambda: ow.embedding(np.array([0, -1]), X)),
    (IndexError, f"index {2**62} is out", lambda: ow.scatter_add(V, np.array([2**62]), 1.0)),
    (IndexError, "label 4", lambda: ow.cross_entropy(X, np.array([0, 4, 0]))),
    (IndexError, "axis of length 0", lambda: ow.take(X[:0], np.array([0]), 0)),
    (TypeError, "needs an array where it got list", lambda: ow.cross_entropy(X, [0, 1, 2])),
    (TypeError, "no .data", lambda: setattr(T, "data", T)),
    (ValueError, "number of classes", lambda: ow.one_hot(np.array([1]), -1)),
    (ValueError, "computed from others", lambda: optim.Adam([nn.Parameter(X) * 2])),
    (RuntimeError, "Call it outside", lambda: ow.jit(lambda: ow.seed(0))()),
    (RuntimeError, "cannot follow", lambda: ow.jit(lambda w: T.copy_(w * 2))(nn.Parameter(X))),
    (TypeError, "needs integers", lambda: T[T * 2]),
    (TypeError, "uint16 is not supported", lambda: ow.exp(np.ones(2, np.uint16))),
    (TypeError, "masked array", lambda: ow.sum(np.ma.masked_less(X, 0))),
    (TypeError, "array or a number, but got str", lambda: ow.add(X, "1")),
    (TypeError, "does not form an array", lambda: ow.tensor([[1], [2, 3]])),
    (TypeError, "ow.tensor", lambda: ow.Tensor([1, 2])),
    (TypeError, "300 does not fit in uint8", lambda: ow.ones(2, ow.uint8) + 300),
    (TypeError, "neither an array nor hashable", lambda: ow.add(X, {1})),
    (TypeError, "Only a float tensor", lambda: ow.tensor([1], requires_grad=True)),
    (RuntimeError, "ow.where", lambda: ow.primitive(lambda x: x if x.sum() > 0 else -x)(X)),
    (RuntimeError, "no value while it is being traced", lambda: ow.jit(lambda: T.item())()),
    (RuntimeError, "Use ow.jit", lambda: ow.primitive(lambda x: T.copy_(x))(X)),
    (RuntimeError, "must return an array", lambda: ow.primitive(lambda x: None)(X)),
    (RuntimeError, "not computed from any", lambda: T.sum().backward()),
]


@pytest.mark.parametrize(("kind", "message", "mistake"), MISTAKES, ids=[row[1] for row in MISTAKES])
def test_mistake(kind, message, mistake):
    with pytest.raises(kind, match=message) as caught:
        mistake()
    assert isinstance(caught.value, ow.Error)
    assert f"at {__file__}:{mistake.__code__.co_firstlineno}: " in str(caught.value)


@pytest.mark.parametrize("compiled", [ow.primitive, ow.jit])
def test_errors_point_inside_a_compiled_function(compiled):
    @compiled
    def look_up(table, ids, other):
        rows = table[ids]
        return rows * other

    with pytest.raises(ow.ShapeError, match=r"return rows \* other"):
        look_up(X, np.array([0]), V)
    with pytest.raises(IndexError, match=r"index 7 (.|\n)*rows = table\[ids\]"):
        look_up(X, np.array([0, 7]), 1.0)


def test_a_bad_index_is_found_in_any_lane_or_thread():
    ids = np.zeros(100_003, np.int32)
    for place in (0, 17, 60_000, 100_002):
        ids[place] = 5 + place
        with pytest.raises(IndexError, match=f"index {5 + place} is"):
            ow.take(V, ids)
        ids[place] = 0
    assert ow.take(V, ids).shape == ids.shape


def test_a_traced_tensor_cannot_escape():
    escaped = []
    ow.jit(lambda x: ow.scan(lambda c, y: (c, escaped.append(y)), 0.0, x))(T)
    for use in (ow.sin, ow.jit(lambda x: x + escaped[0])):
        with pytest.raises(ow.Error, match="no value outside"):
            use(escaped[0] if use is ow.sin else T)


def test_an_impossible_allocation_is_a_memory_error():
    with pytest.raises(MemoryError):
        ow.exp(np.broadcast_to(np.float32(1), (10**7, 10**7)))
