"""Checks of arguments that the layers share. Each error names the layer."""

from typing import Any

from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.ops.checks import at_least
from opwright.runtime.array_libraries import library_of


def name_of(layer: object) -> str:
    return type(layer).__name__


def size(layer: object, what: str, value: Any, least: int = 1) -> int:
    return at_least(name_of(layer), what, value, least)


def probability(layer: object, what: str, p: Any) -> Any:
    """An array passes, as its value may change later."""
    if not library_of(p) and not 0 <= p <= 1:
        raise ArgumentError(f"{name_of(layer)} needs {what} to be from 0 to 1, not {p}.")
    return p


def unsupported(layer: object, **is_used: bool) -> None:
    """For PyTorch's options that are in a signature only so that later ones keep their places."""
    for option, used in is_used.items():
        if used:
            raise ArgumentError(f"{name_of(layer)} does not support {option}.")


def check_axes(layer: object, what: str, x: Array, *layouts: tuple[object, ...]) -> None:
    """`x` must fit one of the layouts, in which a name stands for any length."""
    if not hasattr(x, "shape"):
        raise DTypeError(f"{name_of(layer)} needs an array as {what}, not {type(x).__name__}.")
    for layout in layouts:
        pairs = zip(layout, x.shape, strict=False)
        if len(layout) == x.ndim and all(isinstance(m, str) or m == n for m, n in pairs):
            return
    listed = " or ".join(str(layout).replace("'", "") for layout in layouts)
    raise ShapeError(f"{name_of(layer)} needs {what} of shape {listed}, not {tuple(x.shape)}.")
