"""The IDX format: two zero bytes, a type code, the number of axes, their lengths, the elements."""

import gzip
import io
import math
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError

_GZIP_MAGIC = b"\x1f\x8b"
_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 64
"""NumPy's limit."""
_MOST_BYTES = 2**30
_CHUNK = 2**20


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in an IDX file, gzipped or not, of up to 1 GiB. int16 becomes int32."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        if not file.peek(2).startswith(_GZIP_MAGIC):
            return _parsed(file, path)
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _parsed(unpacked, path)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ArgumentError(f"{path} is a damaged gzip file: {error}.") from None


def _parsed(file: io.BufferedIOBase, path: Path) -> NDArray[Any]:
    magic = _exactly(4, "magic number", file, path)
    if any(magic[:2]) or magic[2] not in _DTYPES or magic[3] > _MOST_AXES:
        raise ArgumentError(
            f"{path} is not an IDX file: its magic number is {magic.hex(' ')}, where that of "
            f"MNIST's images, for one, is 00 00 08 03."
        )
    dtype, axes = np.dtype(_DTYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{axes}I", _exactly(4 * axes, "shape", file, path))
    # An empty axis must not hide lengths that no array can have.
    if math.prod(filter(None, shape)) * dtype.itemsize > _MOST_BYTES:
        raise ArgumentError(
            f"{path} claims the shape {shape} of {dtype.name}, which is over read_idx's limit of "
            f"1 GiB."
        )
    data = _exactly(math.prod(shape) * dtype.itemsize, f"data of shape {shape}", file, path)
    # Reaching the end is also what makes gzip compare its checksum.
    if file.read(1):
        raise ArgumentError(f"{path} has trailing bytes after its data of shape {shape}.")
    native = np.int32 if dtype.name == "int16" else dtype.newbyteorder("=")
    return np.frombuffer(data, dtype).reshape(shape).astype(native, copy=False)


def _exactly(size: int, what: str, file: io.BufferedIOBase, path: Path) -> bytearray:
    """Memory grows with the bytes that are there, not with those that a header promises."""
    data = bytearray()
    while chunk := file.read(min(size - len(data), _CHUNK)):
        data += chunk
    if len(data) < size:
        raise ArgumentError(f"{path} is cut short: its {what} has {len(data)} of {size} bytes.")
    return data
