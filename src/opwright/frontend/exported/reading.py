"""An exported function as a primitive, whose body builds the stored graph into the trace."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from opwright.errors import ArgumentError, DTypeError, ShapeError, abridged
from opwright.frontend.exported import FORMAT
from opwright.frontend.tracing.primitive import Primitive
from opwright.frontend.tracing.trace import active, node_of, wrap
from opwright.ir import dtypes
from opwright.ir.assumptions import HOLDS
from opwright.ir.build import Frozen
from opwright.ir.decoding import Decoder
from opwright.ir.node import Node, cast
from opwright.ir.sizes import estimate
from opwright.runtime.context import unwatched

Finish = Callable[[int, list[Any]], Any]
"""From a variant's number and its outputs, gives what the function returns."""


class _Exported:
    def __init__(
        self,
        contents: Any,
        arrays: Sequence[NDArray[Any]],
        reading: Callable[[], AbstractContextManager[None]],
    ) -> None:
        if contents["format"] != FORMAT:
            raise ArgumentError(
                f"it has format {contents['format']}, and this release reads {FORMAT}."
            )
        self.name, self._reading = abridged(str(contents["name"])), reading
        self._symbols, self._variants = contents["symbols"], contents["variants"]
        self._arrays = list(map(Frozen, arrays))
        first = self._variants[0]
        self._example = Decoder(self._arrays, first["at"]).graph(first["graph"]).inputs
        self._values = first["at"]
        self._names = contents.get("names") or [f"s{n}" for n in range(len(self._values))]

    def applied(self, arrays: Sequence[Any]) -> tuple[int, list[Any]]:
        given = self._inputs(arrays)
        with self._reading():
            values = self._lengths(given)
        if values is None:
            wanted = [
                [
                    n if symbol is None else self._names[symbol]
                    for n, symbol in zip(x.shape, xs, strict=True)
                ]
                for x, xs in zip(self._example, self._symbols, strict=False)
            ]
            wanted_text = str(wanted)[1:-1].replace("'", "")
            raise ShapeError(f"{self.name} takes shapes {wanted_text}, not {_shapes(given)}.")
        with self._reading():
            decoder = Decoder(self._arrays, values)
            for number, variant in enumerate(self._variants):
                if all(HOLDS[how](decoder.formula(p)) for p, how in variant["where"]):
                    graph = decoder.graph(variant["graph"], [*given, *_key(variant["draws"])])
                    active().effects += graph.effects
                    return number, [wrap(x) for x in graph.outputs]
        raise ShapeError(
            f"{self.name} was not exported for {_shapes(given)}. Its own code refused such sizes, "
            "or they take a branch that no size near the example's did. Named lengths start at 1."
        )

    def _inputs(self, arrays: Sequence[Any]) -> list[Node]:
        if len(arrays) != len(self._symbols):
            raise ArgumentError(
                f"{self.name} takes {len(self._symbols)} arrays, not {len(arrays)}."
            )
        given = list(map(node_of, arrays))
        for n, (x, model) in enumerate(zip(given, self._example, strict=False)):
            is_key = (x.dtype, model.dtype) == (dtypes.int64, dtypes.uint64)
            if x.dtype != model.dtype and not is_key:
                raise DTypeError(f"Array {n} of {self.name} must be {model.dtype}, not {x.dtype}.")
            given[n] = cast(x, model.dtype)
        return given

    def _lengths(self, given: Sequence[Node]) -> list[int] | None:
        """Of the symbols, if the shapes fit."""
        found: dict[int, int] = {}
        for x, model, symbols in zip(given, self._example, self._symbols, strict=False):
            if x.ndim != model.ndim:
                return None
            for length, fixed, symbol in zip(x.shape, model.shape, symbols, strict=True):
                if length != (fixed if symbol is None else found.setdefault(symbol, length)):
                    return None
        return [found[n] for n in range(len(self._values))]


def _shapes(nodes: Sequence[Node]) -> str:
    return ", ".join(str([*map(estimate, x.shape)]) for x in nodes)


def _key(draws: int) -> list[Node]:
    return [active().random_key(int(draws))] if draws else []


def as_primitive(
    contents: Any,
    arrays: Sequence[NDArray[Any]],
    reading: Callable[[], AbstractContextManager[None]],
    finish: Finish = lambda _, outputs: outputs,
) -> Primitive:
    """`reading` turns what a damaged file sets off into an error that names that file."""
    with reading():
        exported = _Exported(contents, arrays, reading)

    def function(*arrays: Any) -> Any:
        with unwatched():
            return finish(*exported.applied(arrays))

    function.__name__ = function.__qualname__ = exported.name
    op = Primitive(function)
    op.signature.is_watched = True  # So that one trace and one plan serve many sizes.
    return op
