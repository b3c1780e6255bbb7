"""Recurrent layers. They differ only in their cell, which `scan` repeats."""

from collections.abc import Callable
from typing import Any, TypeAlias

from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.nn.checks import check_axes, name_of, probability, size
from opwright.nn.layers import uniform_parameter
from opwright.nn.module import Module
from opwright.ops import activate
from opwright.ops.activate import relu, sigmoid
from opwright.ops.checks import one_of
from opwright.ops.contract import linear
from opwright.ops.create import zeros
from opwright.ops.elementwise import tanh
from opwright.ops.scan import scan
from opwright.ops.shape import concat, split, stack

State: TypeAlias = tuple[Array, ...]
"""Its first part is also the output."""
Cell: TypeAlias = Callable[[Array, Array, State], State]
"""The next state, from the projections of the input and of the last output, and the last state."""

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _tanh_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (tanh(from_input + from_hidden),)


def _relu_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (relu(from_input + from_hidden),)


def _gru_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    input_reset, input_update, input_new = split(from_input, 3, -1)
    hidden_reset, hidden_update, hidden_new = split(from_hidden, 3, -1)
    new = tanh(input_new + sigmoid(input_reset + hidden_reset) * hidden_new)
    return (new + sigmoid(input_update + hidden_update) * (state[0] - new),)


def _lstm_cell(from_input: Array, from_hidden: Array, state: State) -> State:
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


class _Recurrent(Module):
    """Inputs are (time, batch, width), (batch, time, width) if `batch_first`, or unbatched."""

    _gates: int
    _state_names: tuple[str, ...] = ("h_0",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self.input_size = size(self, "input_size", input_size)
        self.hidden_size = size(self, "hidden_size", hidden_size)
        self.num_layers = size(self, "num_layers", num_layers)
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        self.dropout = probability(self, "dropout", dropout)
        if num_layers == 1 and dropout:
            raise ArgumentError(
                f"{name_of(self)} applies dropout between its layers, and has only one. Leave "
                "dropout out, or put an nn.Dropout after it."
            )
        rows = self._gates * hidden_size
        for layer in range(num_layers):
            width = hidden_size * len(self._directions()) if layer else input_size
            shapes = [(rows, width), (rows, hidden_size), *([(rows,), (rows,)] if bias else [])]
            for reverse in self._directions():
                for name, shape in zip(_weight_names(layer, reverse), shapes, strict=False):
                    setattr(self, name, uniform_parameter(shape, hidden_size))

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _directions(self) -> tuple[bool, ...]:
        return (False, True) if self.bidirectional else (False,)

    def forward(self, input: Array, hx: Any = None) -> tuple[Array, Any]:
        """The last layer's output at every step, and every layer's last state."""
        axes = ("batch", "time") if self.batch_first else ("time", "batch")
        check_axes(self, "an input", input, (*axes, self.input_size), ("time", self.input_size))
        swapped = self.batch_first and input.ndim == 3
        x = input.swapaxes(0, 1) if swapped else input
        given = self._given_state(hx, x.shape[1:-1])
        lasts: list[State] = []
        for layer in range(self.num_layers):
            x = activate.dropout(x, self.dropout, self.training and layer > 0)
            outputs = []
            for reverse in self._directions():
                first = tuple(None if part is None else part[len(lasts)] for part in given)
                weights = tuple(getattr(self, name, None) for name in _weight_names(layer, reverse))
                last, output = _sweep(x, first, weights, cell=self._cell(), reverse=reverse)
                lasts.append(last)
                outputs.append(output)
            x = concat(outputs, -1) if self.bidirectional else outputs[0]
        state = tuple(stack(parts) for parts in zip(*lasts, strict=True))
        return x.swapaxes(0, 1) if swapped else x, state if len(state) > 1 else state[0]

    def _given_state(self, hx: Any, batch: tuple[int, ...]) -> State:
        names = self._state_names
        if hx is None:
            return (None,) * len(names)
        parts = (hx,) if len(names) == 1 else hx
        if not isinstance(parts, tuple | list) or len(parts) != len(names):
            raise DTypeError(f"{name_of(self)} needs its state as the pair ({', '.join(names)}).")
        shape = (self.num_layers * len(self._directions()), *batch, self.hidden_size)
        for name, part in zip(names, parts, strict=True):
            check_axes(self, name, part, shape)
        return tuple(parts)


def _weight_names(layer: int, reverse: bool) -> list[str]:
    return [f"{kind}_l{layer}{'_reverse' if reverse else ''}" for kind in _WEIGHTS]


class RNN(_Recurrent):
    """The state is the `nonlinearity` of the two projections' sum."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        one_of("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        self.nonlinearity = nonlinearity
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )

    def _cell(self) -> Cell:
        return _tanh_cell if self.nonlinearity == "tanh" else _relu_cell


class GRU(_Recurrent):
    """Its weights' rows are the reset gate, the update gate and the new value."""

    _gates = 3

    def _cell(self) -> Cell:
        return _gru_cell


class LSTM(_Recurrent):
    """Its weights' rows are the input gate, the forget gate, the new value and the output gate."""

    _gates = 4
    _state_names = ("h_0", "c_0")

    def _cell(self) -> Cell:
        return _lstm_cell
