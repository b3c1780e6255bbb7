"""The sizes of a GPT."""

import sys
from dataclasses import dataclass
from numbers import Real

import opwright as ow
from opwright.errors import ArgumentError, DTypeError


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    """The sizes of a GPT. `context` is the most tokens that it sees at once."""

    vocab_size: int
    context: int = 64
    layers: int = 4
    heads: int = 4
    width: int = 128
    bias: bool = False
    dropout: float = 0.0
    eps: float = 1e-5

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context", "layers", "heads", "width"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ow.ShapeError(f"A GPT's {name} must be a positive integer, not {value!r}.")
        if self.width % self.heads:
            raise ow.ShapeError(f"A width of {self.width} does not split into {self.heads} heads.")
        for name in ("dropout", "eps"):
            if not isinstance(value := getattr(self, name), Real):
                raise DTypeError(f"A GPT's {name} must be a number, not {value!r}.")
        if not (0 <= self.dropout <= 1 and 0 <= self.eps <= sys.float_info.max):
            raise ArgumentError("A GPT needs a dropout from 0 to 1, and an eps of 0 or more.")
