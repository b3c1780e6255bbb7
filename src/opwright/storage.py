"""`save` and `load`: nested state as one safetensors file. See `docs/reference/files.md`."""

import json
import math
import os
import zlib
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from opwright.errors import ArgumentError, DTypeError, Error, MissingExtraError, abridged
from opwright.files import replacing
from opwright.frontend.tensor.probabilities import Kind, kind_of, marked_as
from opwright.frontend.tensor.tensor import Tensor
from opwright.ir.dtypes import SUPPORTED, as_dtype
from opwright.runtime.array_libraries import library_of, settled

FORMAT = 1
DEEPEST = 100
_KEY = "opwright.save"
_KEY_TYPES = (str, int, float, bool, type(None))
_ITEM_SIZES = {"BOOL": 1, "BF16": 2, "C64": 8} | {
    f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype.itemsize
    for dtype in SUPPORTED.builtin
    if dtype.kind in "iuf"
}
"""By safetensors' name for each dtype that tensors have."""
_SIGNS_OF_DAMAGE = (
    safetensors.SafetensorError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Stores arrays, numbers, strings and None, nested in dictionaries, lists and tuples.

    A failure or a crash on the way leaves what was at `path` before.
    """
    tree, arrays = flattened(obj)
    checksums = {name: _checksum(array) for name, array in arrays.items()}
    facts = {"format": FORMAT, "tree": tree, "crc32": [zlib.crc32(tree.encode()), checksums]}
    with replacing(Path(path)) as draft:
        draft.touch()
        usual_mode = draft.stat().st_mode  # The library would let only the owner read it.
        try:
            safetensors.numpy.save_file(arrays, draft, {_KEY: json.dumps(facts)})
            with safetensors.safe_open(draft, "numpy"):
                pass  # Before 0.7, the library writes headers that are too large for it to read.
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        draft.chmod(usual_mode)


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` stored, with tensors for its arrays. Any other safetensors file gives a dict."""
    path = os.path.expanduser(path)
    Path(path).open("rb").close()  # The library's own errors name neither the path nor the cause.
    with reading(path, "is damaged, or not a safetensors file"):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: _array_in(file, name) for name in file.keys()}  # noqa: SIM118
        if _KEY not in metadata:
            return {
                name: Tensor(array.view(as_dtype(array.dtype))) for name, array in arrays.items()
            }
        return rebuilt(_verified_tree(json.loads(metadata[_KEY]), arrays), arrays)


def _array_in(file: Any, name: str) -> NDArray[Any]:
    part = file.get_slice(name)
    if (dtype := part.get_dtype()) not in _ITEM_SIZES:
        raise DTypeError(f"{name!r} holds {dtype}, which tensors do not. Convert it first.")
    if dtype == "BF16":
        as_dtype("bfloat16")  # The library asks NumPy for it by name.
    # Where memory runs out, the library panics and NumPy raises.
    np.empty(math.prod(part.get_shape()) * _ITEM_SIZES[dtype], np.uint8)
    array: NDArray[Any] = file.get_tensor(name)
    return array


@contextmanager
def reading(source: object, fault: str = "is damaged", verb: str = "load") -> Iterator[None]:
    """Makes whatever a file's contents set off in the block one short error that names the file."""
    try:
        yield
    except MissingExtraError:
        raise
    except Error as error:
        start = f"Cannot {verb} {source}"
        is_named = error.message.startswith((start, f"{source} ", f"{source}{os.sep}"))
        raise ArgumentError(abridged(f"{start}: " * (not is_named) + error.message)) from None
    except _SIGNS_OF_DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(abridged(f"{source} {fault}: {cause}")) from None


def flattened(obj: Any) -> tuple[str, dict[str, NDArray[Any]]]:
    """Its structure as JSON, and its arrays by name."""
    packer = _Packer()
    return json.dumps(packer.pack(obj, ())), packer.arrays


def rebuilt(tree: str, arrays: dict[str, NDArray[Any]]) -> Any:
    """What `flattened` was given."""
    return _unpack(json.loads(tree), arrays, {})


class _Packer:
    """Turns a tree into JSON in which every container and array is an object with one tag."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self._seen: dict[Hashable, tuple[Any, NDArray[Any]]] = {}

    def pack(self, value: Any, trail: tuple[Any, ...]) -> Any:
        if len(trail) > DEEPEST:
            raise ArgumentError(f"ow.save takes at most {DEEPEST} levels. Does it contain itself?")
        is_number = isinstance(value, np.generic) and value.dtype.kind not in "mM"
        value = settled(value.item() if is_number else value)
        if isinstance(value, np.ndarray) and np.ma.is_masked(value):
            raise DTypeError(f"ow.save cannot store the mask at {_place(trail)}. Use .filled().")
        if library := library_of(value):
            kind = kind_of(value)
            node = self._array(library.to_numpy(value), trail, kind)
            return {"probabilities": [node, *kind]} if kind else node
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(float(value))}
        if isinstance(value, _KEY_TYPES):
            return value
        if isinstance(value, list | tuple):
            items = [self.pack(item, (*trail, n)) for n, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        if isinstance(value, Mapping):
            pairs = value.items()
            for key in filter(_is_container, value):
                raise DTypeError(
                    f"ow.save cannot store the key {key!r} at {_place(trail)}, which would come "
                    "back as a list or a dictionary. Use a tuple."
                )
            return {
                "dict": [[self.pack(x, (*trail, key)) for x in (key, item)] for key, item in pairs]
            }
        raise DTypeError(
            f"ow.save cannot store the {type(value).__name__} at {_place(trail)}. Nothing is "
            "pickled: for a module or an optimizer, save its .state_dict()."
        )

    def _array(self, array: NDArray[Any], trail: tuple[Any, ...], kind: Kind | None) -> Any:
        """Tied weights are the same memory under two names, and are stored once."""
        try:
            dtype = as_dtype(array.dtype)  # No tensor could hold any other on loading.
        except DTypeError as error:
            problem = f"ow.save cannot store the array at {_place(trail)}. {error.message}"
            raise DTypeError(problem) from None
        # A file's name from `os.listdir` may be a key, and need not be valid Unicode.
        name = ".".join(map(str, trail)).encode(errors="backslashreplace").decode() or "tensor"
        memory = (array.ctypes.data, array.shape, array.strides, array.dtype, kind)
        if memory not in self._seen:
            while name in self.arrays or name == "__metadata__":
                name += "'"
            stored, tag = np.asarray(array, dtype, order="C"), "tensor"
            if stored.dtype.kind == "c":
                stored, tag = np.stack([stored.real, stored.imag], -1), "complex"
            self.arrays[name] = stored
            # The array is kept, so that no other can come to have its address.
            self._seen[memory] = ({tag: name}, array)
        return self._seen[memory][0]


def _is_container(key: Any) -> bool:
    return (
        any(map(_is_container, key)) if isinstance(key, tuple) else isinstance(key, list | Mapping)
    )


def _place(trail: tuple[Any, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in trail)


def _verified_tree(facts: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> str:
    if facts["format"] != FORMAT:
        raise ArgumentError(f"it has format {facts['format']}, and this release reads {FORMAT}.")
    of_tree, of_arrays = facts["crc32"]
    if zlib.crc32(facts["tree"].encode()) != of_tree:
        raise ValueError("its structure fails its checksum")
    for name, checksum in of_arrays.items():
        if _checksum(arrays[name]) != checksum:
            raise ValueError(f"'{name}' fails its checksum")
    return str(facts["tree"])


def _checksum(array: NDArray[Any]) -> int:
    form = zlib.crc32(f"{array.dtype.name} {array.shape}".encode())
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, form)


def _unpack(node: Any, arrays: dict[str, NDArray[Any]], made: dict[str, Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "float":
        return float(content)
    if tag in ("tensor", "complex"):
        if content not in made:
            array = arrays[content]
            if tag == "complex":
                array = array.view(f"c{2 * array.itemsize}")[..., 0]
            made[content] = Tensor(array)
        return made[content]
    if tag == "probabilities":
        return marked_as(Kind(*content[1:]), _unpack(content[0], arrays, made))
    if tag == "dict":
        return {_unpack(key, arrays, made): _unpack(item, arrays, made) for key, item in content}
    return {"list": list, "tuple": tuple}[tag](_unpack(item, arrays, made) for item in content)
