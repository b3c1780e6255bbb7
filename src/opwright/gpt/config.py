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
    mlp_width: int | None = None
    tie_embeddings: bool = True
    scale_by_head_width: bool = True
    scale_by_layer: bool = False
    embedding_dropout: float | None = None
    attention_dropout: float | None = None

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "context", "layers", "heads", "width")
        for name in (*sizes, *self._given("mlp_width")):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ow.ShapeError(f"A GPT's {name} must be a positive integer, not {value!r}.")
        if self.width % self.heads:
            raise ow.ShapeError(f"A width of {self.width} does not split into {self.heads} heads.")
        rates = ("dropout", *self._given("embedding_dropout", "attention_dropout"))
        for name in (*rates, "eps"):
            if not isinstance(value := getattr(self, name), Real):
                raise DTypeError(f"A GPT's {name} must be a number, not {value!r}.")
        for name in rates:
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise ArgumentError(f"A GPT's {name} must be from 0 to 1, not {value!r}.")
        if not 0 <= self.eps <= sys.float_info.max:
            raise ArgumentError(f"A GPT's eps must be finite, and 0 or more, not {self.eps!r}.")
        for name in ("tie_embeddings", "scale_by_head_width", "scale_by_layer"):
            if not isinstance(value := getattr(self, name), bool):
                raise DTypeError(f"A GPT's {name} must be True or False, not {value!r}.")

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]
