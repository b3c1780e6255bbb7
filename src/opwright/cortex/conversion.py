"""Values on their way to the library and back.

Cortex has one kind of number. A parameter's annotation tells which kind the library wants.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import numpy as np

import opwright as ow
from opwright import nn
from opwright.cortex.operators import live
from opwright.cortex.values import DENSE, TENSORS, Varying, fixed, leaves_of, mapped
from opwright.errors import DTypeError, ShapeError
from opwright.ir.dtypes import is_inexact
from opwright.runtime.context import current

Converter = Callable[[Any], Any]
_EXACT_INTEGERS = 2**53


def from_python(value: Any) -> Any:
    if value is None or type(value) in (float, str, bool) or isinstance(value, TENSORS):
        return value
    if isinstance(value, np.generic):
        return from_python(value.item())
    if isinstance(value, int):
        # A larger one, such as a generator's state, would not survive as a number.
        return float(value) if abs(value) <= _EXACT_INTEGERS else value
    if isinstance(value, np.ndarray | complex):
        return ow.tensor(np.asarray(value))
    if isinstance(value, np.dtype | os.PathLike | str):
        return str(value)
    if isinstance(value, Mapping) or (isinstance(value, tuple) and hasattr(value, "_asdict")):
        entries = value if isinstance(value, Mapping) else value._asdict()
        return {from_python(key): from_python(x) for key, x in entries.items()}
    if isinstance(value, list | tuple | Set | Iterator | nn.ModuleList):
        return [from_python(x) for x in value]
    return value


def _integer_if_whole(value: Any) -> Any:
    value = fixed(value)
    return int(value) if type(value) is float and value.is_integer() else value


def with_integers(value: Any) -> Any:
    value = mapped(_integer_if_whole, value)
    return {_integer_if_whole(k): x for k, x in value.items()} if type(value) is dict else value


def with_floats(value: Any) -> Any:
    return mapped(fixed, value)


def tensor_of(data: Any, dtype: Any = ow.float64) -> Any:
    """Numbers and tensors, in arrays of even lengths, as one tensor. Gradients flow through."""
    if isinstance(data, DENSE):
        return data
    if type(data) is Varying:
        return data.live().astype(dtype)
    leaves = leaves_of(data)
    if type(data) is dict or not all(isinstance(x, (float, bool, Varying, *DENSE)) for x in leaves):
        raise DTypeError("A tensor is made of numbers, booleans and tensors, in arrays.")
    if all(type(x) in (float, bool) for x in leaves):
        return ow.tensor(data, dtype)
    like = next((x.dtype for x in leaves if isinstance(x, DENSE) and is_inexact(x.dtype)), dtype)
    return ow.stack([tensor_of(x, like) for x in data])


def as_array(value: Any) -> Any:
    """A number stays one, so that it takes the dtype of the tensor it meets."""
    if type(value) is not list:
        return live(value)
    is_mask = {type(x) for x in leaves_of(value)} == {bool}
    return tensor_of(value, ow.bool if is_mask else ow.float64)


def as_tensor(value: Any) -> Any:
    return tensor_of(value) if type(value) in (float, Varying) else as_array(value)


def as_tensors(value: Any) -> Any:
    """For a function's arguments, which may be arrays or dictionaries of tensors."""
    if type(value) is list and not any(isinstance(x, TENSORS) for x in leaves_of(value)):
        return as_tensor(value)
    return mapped(as_tensor, value)


def each(convert: Converter) -> Converter:
    return lambda value: [convert(x) for x in value] if type(value) is list else value


def as_indices(value: Any) -> Any:
    """Floats serve if they are whole, since that is what `tensor` and `arange` make."""
    if type(value) is list and all(type(x) in (float, Varying) for x in leaves_of(value)):
        try:
            numbers = np.array(with_floats(value))
        except ValueError:
            raise ShapeError("These arrays of indices differ in length.") from None
        return ow.tensor(numbers, ow.int64 if _are_whole(numbers) else None)
    if isinstance(value, DENSE) and value.dtype == ow.float64 and not current.trace:
        return value.astype(ow.int64) if _are_whole(value.numpy()) else value
    return as_array(_integer_if_whole(value))


def _are_whole(numbers: Any) -> bool:
    return bool(np.all((np.floor(numbers) == numbers) & (np.abs(numbers) <= _EXACT_INTEGERS)))


def converter_for(parameter: inspect.Parameter) -> Converter:
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else repr(annotation)
    if parameter.name in ("indices", "ids"):
        return as_indices
    if parameter.name in ("primals", "tangents") and parameter.kind is not parameter.VAR_POSITIONAL:
        return each(as_tensors)
    if parameter.name in ("args", "primals", "carry", "xs"):
        return as_tensors
    if re.match(r"(typing\.)?Annotated\[.*'array'\]|Array\b|(<class ')?[\w.]*\bTensor\b", text):
        return as_array
    if re.match(r"[\w.]*Sequence\[((typing\.)?Annotated\[.*'array'\]|Array)\]", text):
        return each(as_tensor)
    if parameter.name in ("x", "inputs", "targets"):
        return as_tensors
    wants_floats = re.search(r"\bfloat\b", text) and not re.search(r"\b(int|dict|Mapping)\b", text)
    return with_floats if wants_floats else with_integers
