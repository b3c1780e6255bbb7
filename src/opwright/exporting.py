"""`export` and `load_exported`: a function or model in one file. See `docs/reference/files.md`."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.exported import MOST_TEXT
from opwright.frontend.exported.reading import as_primitive
from opwright.frontend.exported.writing import Slot, Writer
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.probabilities import Kind, kind_of, marked_as
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.primitive import Primitive
from opwright.ir.encoding import UnexportableError
from opwright.ir.node import Shape
from opwright.runtime.array_libraries import blank, library_of
from opwright.storage import load, reading, save

_KEY = "opwright.export"


def export(
    function: Callable[..., Any], path: str | os.PathLike[str], *arrays: Any, shapes: str = ""
) -> None:
    """Stores what a function or a model computes from such arrays, with its weights.

    `shapes` names the axes of each array, as in "batch time _, batch time". Those with a name may
    have other lengths later.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(shapes, str):
        raise ArgumentError('Call ow.export(function, path, x, y, shapes="batch _, batch").')
    forms = [library.describe(x) for x in arrays if (library := library_of(x))]
    if len(forms) != len(arrays):
        raise DTypeError(
            "ow.export takes each array by itself. Bind other arguments with a lambda."
        )
    name = getattr(function, "__name__", type(function).__name__)
    if any(x.__module__.startswith("torch.") for x in type(function).__mro__):
        function = METHODS["from_torch"](function)
    labels, lengths = _symbols(shapes, [shape for shape, _ in forms])

    def body(*given: Any) -> Any:
        return function(*given)

    body.__name__ = name
    op, writer = Primitive(body), Writer(name, labels)

    def call_at(values: Sequence[int]) -> Arguments:
        return op.sorted(tuple(blank(*form) for form in writer.resized(forms, values)), {})

    with suppress(Exception):  # A first call may fill a table. Any fault comes again below.
        op.traced(call_at([*lengths.values()]))
    writer.cover(op, call_at, tuple(lengths.values()), closed=False)
    if writer.fixed_symbol is not None:
        raise UnexportableError(
            f"{name} needs a trace for each length of {[*lengths][writer.fixed_symbol]}, since "
            "the line below needs that as a plain number, as len() and Python's loops do. Use "
            ".shape and ow.scan, or mark that axis with _.",
            writer.fixed_at.get(writer.fixed_symbol),
        )
    text = json.dumps(writer.contents() | {"names": [*lengths]}, separators=(",", ":"))
    if len(text) > MOST_TEXT:
        raise UnexportableError(f"The graphs of {name} are over the limit of 64 MiB.")
    weights = [x.array for x in writer.arrays]
    results, marks = list(map(_plain, writer.results)), list(map(_marks, writer.results))
    save({_KEY: text, "arrays": weights, "results": results, "marks": marks}, path)


def _symbols(text: str, shapes: Sequence[Shape]) -> tuple[list[list[Any]], dict[str, int]]:
    """The symbol of each axis, and the length that each name has in the example."""
    names = [part.split() for part in text.split(",")] if text else [["_"] * len(x) for x in shapes]
    if list(map(len, names)) != list(map(len, shapes)):
        raise ShapeError(
            f"shapes={text!r} must give a name or _ for each axis of {list(shapes)}, "
            'with spaces between axes and commas between arrays, as in "batch _, batch".'
        )
    lengths: dict[str, int] = {}
    for words, shape in zip(names, shapes, strict=True):
        for word, length in zip(words, shape, strict=True):
            if not word.isidentifier():
                raise ShapeError(f"{word!r} in shapes= is neither a name nor _.")
            if word != "_" and lengths.setdefault(word, length) != length:
                raise ShapeError(f"{word!r} is both {lengths[word]} and {length}.")
    numbers = {word: n for n, word in enumerate(lengths)}
    return [list(map(numbers.get, words)) for words in names], lengths


def _plain(result: Any) -> Any:
    """With its number, as an array, for each output."""
    if type(result) is Slot:
        return np.array(result.position)
    if isinstance(result, Mapping):
        return {key: _plain(x) for key, x in result.items()}
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_plain, result))
    if not isinstance(result, int | float | str | None):
        kind = type(result).__name__
        raise UnexportableError(f"An exported function cannot return a {kind}. Return its arrays.")
    return result


def _marks(result: Any) -> list[tuple[Any, ...]]:
    """The outputs that are a layer's probabilities."""
    return [(x.position, *kind) for x in leaves(result) if (kind := kind_of(x))]


def load_exported(path: str | os.PathLike[str]) -> Primitive:
    """What `export` stored, as a primitive. No code from the file is run."""
    state, while_reading = load(path), partial(reading, path)
    if not (isinstance(state, dict) and isinstance(state.get(_KEY), str)):
        raise ArgumentError(f"{path} was not written by ow.export. Try ow.load.")
    if len(state[_KEY]) > MOST_TEXT:
        raise ArgumentError(f"The graphs in {path} are over the limit of 64 MiB.")
    with while_reading():
        contents, arrays = json.loads(state[_KEY]), [x.numpy() for x in state["arrays"]]
        results = map_leaves(lambda x: Slot(int(x)) if type(x) is Tensor else x, state["results"])

    def finish(variant: int, outputs: list[Any]) -> Any:
        with while_reading():
            for position, *kind in state["marks"][variant] if "marks" in state else ():
                marked_as(Kind(*kind), outputs[position])
            return map_leaves(
                lambda x: outputs[x.position] if type(x) is Slot else x, results[variant]
            )

    return as_primitive(contents, arrays, while_reading, finish)
