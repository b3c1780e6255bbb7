"""Recurrent layers. They differ only in their cell."""

from typing import Any

from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.tensor import Array
from opwright.nn.checks import check_axes, name_of, probability, size
from opwright.nn.layers import uniform_parameter
from opwright.nn.module import Module
from opwright.ops import cells
from opwright.ops.cells import Cell, State
from opwright.ops.checks import one_of

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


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
        weights = [
            tuple(getattr(self, name, None) for name in _weight_names(layer, reverse))
            for layer in range(self.num_layers)
            for reverse in self._directions()
        ]
        x, state = cells.through_layers(
            *(x, given, weights),
            cell=self._cell(),
            directions=len(self._directions()),
            dropout=self.dropout if self.training else 0.0,
        )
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
        return cells.tanh_cell if self.nonlinearity == "tanh" else cells.relu_cell


class GRU(_Recurrent):
    """Its weights' rows are the reset gate, the update gate and the new value."""

    _gates = 3

    def _cell(self) -> Cell:
        return cells.gru_cell


class LSTM(_Recurrent):
    """Its weights' rows are the input gate, the forget gate, the new value and the output gate."""

    _gates = 4
    _state_names = ("h_0", "c_0")

    def _cell(self) -> Cell:
        return cells.lstm_cell
