"""Declared inputs, and the check of a call against them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.networks.values import Count, Name, checked, plain

Float = Literal["float16", "bfloat16", "float32", "float64"]


class Spec(Struct, forbid_unknown_fields=True):
    shape: Annotated[list[Count | Name], Meta(max_length=8)]
    dtype: Literal[Float, "int8", "uint8", "int32", "int64", "bool"] | None = None


class NamedSpec(Spec, kw_only=True):
    name: Name


_MOST_INPUTS = Meta(max_length=16)
Specs = Annotated[dict[Name, Spec], _MOST_INPUTS]
ListedSpecs = Annotated[list[NamedSpec], _MOST_INPUTS]


def listed(specs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For a config. Their order matters, and a JSON object need not keep it."""
    return [{"name": name, **spec} for name, spec in checked_specs(specs).items()]


def by_name(specs: Sequence[NamedSpec]) -> dict[str, Spec]:
    named = {x.name: Spec(x.shape, x.dtype) for x in specs}
    if len(named) < len(specs):
        raise ArgumentError("input_specs declares one name twice.")
    return named


def checked_specs(given: Any) -> dict[str, dict[str, Any]]:
    """In a blueprint's form. A bare shape stands for an input of any dtype."""
    if isinstance(given, Mapping):
        given = {k: {"shape": x} if isinstance(x, list | tuple) else x for k, x in given.items()}
    specs: dict[str, dict[str, Any]] = plain(checked("input_specs", given, Specs))
    return specs


def check_possible(specs: Mapping[str, Any], usual: Sequence[Any], architecture: str) -> None:
    """Specs that the architecture can never meet would refuse every call."""
    if len(specs) > len(usual):
        raise ArgumentError(
            f"input_specs declares {len(specs)} inputs, but a {architecture} network takes "
            f"{len(usual)}."
        )
    for name, spec in list(specs.items())[:1]:
        if spec["shape"][-1:] != usual[0]["shape"][-1:]:
            raise ShapeError(
                f"The first layer takes {usual[0]['shape'][-1]} features, but input_specs gives "
                f"{name!r} the shape {spec['shape']}."
            )


def check_inputs(specs: Mapping[str, Mapping[str, Any]], inputs: Sequence[Any]) -> None:
    """The specs describe the inputs in order. A named length is the same wherever it occurs."""
    if len(inputs) < len(specs):
        raise DTypeError(f"The network needs the inputs {', '.join(specs)}, but got {len(inputs)}.")
    lengths: dict[str, int] = {}
    for (name, spec), x in zip(specs.items(), inputs, strict=False):
        shape, dtype = spec["shape"], spec.get("dtype")
        if is_sparse(x) and len(shape) == 2 and shape[0] == 2:  # It stands for a list of edges.
            x, dtype = x.indices, None
        check_array(f"The input {name!r}", x)
        known = dict(lengths)
        fits = len(shape) == len(x.shape) and all(
            actual == (lengths.setdefault(wanted, actual) if isinstance(wanted, str) else wanted)
            for wanted, actual in zip(shape, x.shape, strict=True)
        )
        if not fits:
            wanted = ", ".join(f"{n}={known[n]}" if n in known else str(n) for n in shape)
            raise ShapeError(f"The input {name!r} needs shape ({wanted}), not {tuple(x.shape)}.")
        if dtype and (actual := str(x.dtype).rpartition(".")[2]) != dtype:
            raise DTypeError(f"The input {name!r} needs dtype {dtype}, not {actual}.")


def check_array(what: str, x: Any) -> None:
    if not hasattr(x, "shape") or isinstance(x, np.generic):
        raise DTypeError(f"{what} must be an array, not {type(x).__name__}.")


def is_float(x: Any) -> bool:
    return "float" in x.dtype.name


def is_sparse(x: Any) -> bool:
    return hasattr(x, "nnz") and hasattr(x, "to_scipy")
