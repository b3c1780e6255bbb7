"""Passing values between processes: whatever `ow.save` can store, and never a pickle."""

import json
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from opwright import storage
from opwright.distributed import link
from opwright.distributed.place import get_rank, get_world_size
from opwright.errors import Error, JobError
from opwright.ir.dtypes import as_dtype

_Result = TypeVar("_Result")


def gather(value: Any) -> list[Any]:
    """Every process's `value`, in the order of their ranks."""
    if get_world_size() == 1:
        return [value]
    own = _encoded(value)
    longest = link.gather(np.array([own.size])).max()
    return list(map(_decoded, link.gather(np.pad(own, (0, longest - own.size)))))


def on_first(function: Callable[[], _Result]) -> _Result:
    """Calls `function` in the first process only. All get its result, or all raise."""
    if get_world_size() == 1:
        return function()
    try:
        message = _encoded({"result": function()} if get_rank() == 0 else None)
    except Exception as error:
        _from_first(_encoded({"error": error.message if isinstance(error, Error) else str(error)}))
        raise
    if "error" in (first := _from_first(message)):
        raise JobError(f"The first process failed: {first['error']}")
    result: _Result = first["result"]
    return result


def _from_first(message: NDArray[np.uint8]) -> Any:
    link.copy_from_first(size := np.array([message.size]))
    link.copy_from_first(message := np.resize(message, size))
    return _decoded(message)


def _encoded(value: Any) -> NDArray[np.uint8]:
    """The length of a JSON header, that header, and then the bytes of each array."""
    tree, arrays = storage.flattened(value)
    forms = [(name, x.dtype.name, x.shape) for name, x in arrays.items()]
    header = json.dumps([tree, forms]).encode()
    start = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
    return np.concatenate([start, *(x.reshape(-1).view(np.uint8) for x in arrays.values())])


def _decoded(message: NDArray[np.uint8]) -> Any:
    end = 8 + int.from_bytes(message[:8].tobytes(), "little")
    (tree, forms), arrays = json.loads(message[8:end].tobytes()), {}
    for name, dtype, shape in forms:
        start, end = end, end + math.prod(shape) * as_dtype(dtype).itemsize
        arrays[name] = message[start:end].copy().view(dtype).reshape(shape)
    return storage.rebuilt(tree, arrays)
