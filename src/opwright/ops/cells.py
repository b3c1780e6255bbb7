"""Layers of a recurrent cell, with PyTorch's weights. `scan` repeats the cell."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ops import activate
from opwright.ops.activate import relu, sigmoid
from opwright.ops.contract import linear
from opwright.ops.create import zeros
from opwright.ops.elementwise import tanh
from opwright.ops.scan import scan
from opwright.ops.shape import concat, split, stack

State: TypeAlias = tuple[Array, ...]
"""Its first part is also the output."""
Cell: TypeAlias = Callable[[Array, Array, State], State]
"""The next state, from the projections of the input and of the last output, and the last state."""


def tanh_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (tanh(from_input + from_hidden),)


def relu_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (relu(from_input + from_hidden),)


def gru_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    input_reset, input_update, input_new = split(from_input, 3, -1)
    hidden_reset, hidden_update, hidden_new = split(from_hidden, 3, -1)
    new = tanh(input_new + sigmoid(input_reset + hidden_reset) * hidden_new)
    return (new + sigmoid(input_update + hidden_update) * (state[0] - new),)


def lstm_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    admit, retain, new, emit = split(from_input + from_hidden, 4, -1)
    memory = sigmoid(retain) * state[1] + sigmoid(admit) * tanh(new)
    return sigmoid(emit) * tanh(memory), memory


@primitive
def _sweep(
    x: Array, first: State, weights: tuple[Array, ...], *, cell: Cell, reverse: bool
) -> tuple[State, Array]:
    """One layer in one direction, along axis 0. A part of the `first` state that is None is 0."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    # One large product is far faster than a small one in each step.
    projected = linear(x, weight_ih, bias_ih)
    shape, dtype = (*x.shape[1:-1], weight_hh.shape[1]), projected.dtype
    first = tuple(zeros(shape, dtype) if part is None else part.astype(dtype) for part in first)

    def step(state: State, from_input: Array) -> tuple[State, Array]:
        state = cell(from_input, linear(state[0], weight_hh, bias_hh), state)
        return state, state[0]

    return scan(step, first, projected, reverse=reverse)


def through_layers(
    x: Array,
    given: State,
    weights: Sequence[tuple[Array, ...]],
    *,
    cell: Cell,
    directions: int,
    dropout: float,
) -> tuple[Array, State]:
    """The last layer's outputs, and all the last states. Each layer has `directions` weights."""
    lasts: list[State] = []
    for layer in range(len(weights) // directions):
        x, outputs = activate.dropout(x, dropout, layer > 0), []
        for reverse in (False, True)[:directions]:
            first = tuple(None if part is None else part[len(lasts)] for part in given)
            last, output = _sweep(x, first, weights[len(lasts)], cell=cell, reverse=reverse)
            lasts.append(last)
            outputs.append(output)
        x = concat(outputs, -1) if directions > 1 else outputs[0]
    return x, tuple(stack(parts) for parts in zip(*lasts, strict=True))
