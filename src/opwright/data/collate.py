"""Stacking items into a batch of the same structure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.trace import array_from_python
from opwright.ir.dtypes import as_dtype
from opwright.runtime.array_libraries import library_of


def as_numpy(data: Any) -> NDArray[Any]:
    """The memory of any library's array, or a new array of Python's numbers."""
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    library = library_of(data)
    array: NDArray[Any] = library.to_numpy(data) if library else array_from_python(data)
    return array


def contiguous(array: NDArray[Any]) -> Tensor:
    """Takes `array` over. One layout for all batches means one compiled step for all."""
    return Tensor(np.asarray(array, as_dtype(array.dtype), order="C"))


def collate(items: Sequence[Any], where: str = "item") -> Any:
    """`where` names this part of the items in errors."""
    if isinstance(first := items[0], Mapping | tuple | list):
        parts = parts_of(items, where).items()
        return rebuilt(first, [collate(part, f"{where}[{key!r}]") for key, part in parts])
    _check_alike(items, where)
    if isinstance(first, str | bytes):
        return list(items)
    return contiguous(array_from_python([as_numpy(x) if library_of(x) else x for x in items]))


def parts_of(items: Sequence[Any], where: str) -> dict[Any, list[Any]]:
    """For each key or position of dicts, tuples or lists: what all the items have there."""
    _check_alike(items, where)
    keys = items[0] if isinstance(items[0], Mapping) else range(len(items[0]))
    return {key: [item[key] for item in items] for key in keys}


def rebuilt(model: Any, parts: list[Any]) -> Any:
    """`parts` in the structure of the dict, tuple or list `model`."""
    if isinstance(model, Mapping):
        return dict(zip(model, parts, strict=True))
    if hasattr(model, "_fields"):
        return type(model)(*parts)
    return parts if isinstance(model, list) else tuple(parts)


def _check_alike(items: Sequence[Any], where: str) -> None:
    outline = _outline(items[0], where)
    for item in items:
        if (other := _outline(item, where)) != outline:
            raise ShapeError(
                f"DataLoader cannot stack a batch in which one {where} is {outline} and another "
                f"is {other}. Make them alike, or pass a collate_fn. PaddingCollator pads arrays "
                "and lists of numbers."
            )


def _outline(item: Any, where: str) -> str:
    """What must be the same in all the items of a batch."""
    if isinstance(item, str | bytes):
        return "a string"
    if isinstance(item, Mapping):
        return f"a dict with the keys {', '.join(sorted(map(repr, item)))}"
    if isinstance(item, tuple | list):
        return f"a sequence of {len(item)}"
    if isinstance(item, int | float | complex | np.generic):
        return "a number"
    if library_of(item):
        return f"an array of shape {tuple(item.shape)}" if item.shape else "a number"
    raise DTypeError(
        f"DataLoader stacks arrays, numbers and strings, in tuples, lists and dicts, but {where} "
        f"is a {type(item).__name__}. Convert it in the dataset, or pass a collate_fn."
    )
