"""Files of token ids, and the windows of them that a language model trains on."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from opwright.data.collate import as_numpy, contiguous
from opwright.data.datasets import Dataset, position_in
from opwright.data.order import Indices
from opwright.errors import ArgumentError, BoundsError, DTypeError, ShapeError, abridged
from opwright.files import replacing
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.ir.dtypes import DType
from opwright.ops.checks import at_least

_LARGEST_VOCABULARY = 2**31
"""Windows are int32."""
_CHUNK = 2**20


def write_tokens(path: str | os.PathLike[str], pieces: Iterable[Array], vocab_size: int) -> int:
    """Writes the pieces end to end as one `.npy` array, and returns the number of tokens."""
    if at_least("write_tokens", "vocab_size", vocab_size, 1) > _LARGEST_VOCABULARY:
        raise ArgumentError(f"write_tokens needs a vocab_size of at most 2**31, not {vocab_size}.")
    dtype, count = np.dtype("<u2" if vocab_size <= 2**16 else "<u4"), 0
    with replacing(Path(path)) as draft, draft.open("wb") as file:
        _write_header(file, dtype, 0)
        for ids in _chunks(pieces):
            if ids.min() < 0 or ids.max() >= vocab_size:
                at = int(np.argmax((ids < 0) | (ids >= vocab_size)))
                raise BoundsError(
                    f"write_tokens got the id {ids[at]} as token {count + at}, which is outside "
                    f"a vocabulary of {vocab_size}."
                )
            file.write(ids.astype(dtype).data)
            count += len(ids)
        # NumPy pads a header so that the length can grow in place.
        file.seek(0)
        _write_header(file, dtype, count)
    return count


def _write_header(file: BinaryIO, dtype: DType, count: int) -> None:
    npy.write_array_header_1_0(
        file, {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
    )


def _chunks(pieces: Iterable[Array]) -> Iterator[NDArray[Any]]:
    """A piece may itself be mapped from a file that is larger than memory."""
    for piece in pieces:
        ids = _as_ids("write_tokens", "each piece", piece)
        for start in range(0, len(ids), _CHUNK):
            yield ids[start : start + _CHUNK]


def _as_ids(op: str, what: str, data: Any) -> NDArray[Any]:
    if isinstance(data, str | bytes):
        raise DTypeError(f"{op} needs {what} to hold token ids, not text. Encode it first.")
    ids = as_numpy(data) if hasattr(data, "__dlpack__") else np.asarray(data)
    if ids.ndim != 1:
        raise ShapeError(f"{op} needs {what} to have one axis, not shape {ids.shape}.")
    if ids.dtype.kind not in "iu" and ids.size:
        raise DTypeError(f"{op} needs {what} to hold integers, not {ids.dtype}.")
    return ids


class TokenDataset(Dataset[tuple[Tensor, Tensor]]):
    """Item n is the `context` tokens from `n * stride` on, and the token that follows each.

    `tokens` is an array, or a file that is mapped into memory: `.npy`, or bare ids of `dtype`.
    """

    def __init__(
        self,
        tokens: str | os.PathLike[str] | Array,
        context: int,
        *,
        stride: int | None = None,
        dtype: Any = None,
    ) -> None:
        op, source = "TokenDataset", "the tokens"
        self.context = at_least(op, "context", context, 1)
        self.stride = self.context if stride is None else at_least(op, "stride", stride, 1)
        dtype = None if dtype is None else _integer_dtype(dtype)
        if isinstance(tokens, str | os.PathLike):
            source, tokens = os.fspath(tokens), _mapped(Path(tokens).expanduser(), dtype)
        self.tokens = _as_ids(op, source, tokens)
        if dtype is not None and dtype != self.tokens.dtype:
            raise DTypeError(
                f"{op} got dtype={dtype}, but found {self.tokens.dtype} in {source}. Leave dtype "
                f"out: only a file without a header needs it."
            )
        if len(self.tokens) <= self.context:
            raise ArgumentError(
                f"{op} needs at least {self.context + 1} tokens for a context of {self.context} "
                f"and its targets, but found only {len(self.tokens)} in {source}."
            )
        self._windows = sliding_window_view(self.tokens, self.context + 1)[:: self.stride]

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return _inputs_and_targets(self._windows[position_in(self, index, len(self._windows))])

    def _stacked_items(self, indices: Indices) -> tuple[Tensor, Tensor]:
        return _inputs_and_targets(self._windows[indices])


def _inputs_and_targets(windows: NDArray[Any]) -> tuple[Tensor, Tensor]:
    if not np.can_cast(windows.dtype, np.int32):
        for token in (int(windows.min()), int(windows.max())):
            if not -_LARGEST_VOCABULARY <= token < _LARGEST_VOCABULARY:
                # Not an IndexError, which a `for` over the dataset would take for its end.
                raise ArgumentError(
                    f"TokenDataset read the id {token}, which does not fit in int32. Are the "
                    f"tokens really {windows.dtype}?"
                )
    inputs, targets = windows[..., :-1], windows[..., 1:]
    return contiguous(inputs.astype(np.int32)), contiguous(targets.astype(np.int32))


def _integer_dtype(spec: Any) -> DType:
    try:
        dtype: DType = np.dtype(spec)
        if dtype.kind in "iu":
            return dtype
    except TypeError:
        pass
    raise DTypeError(f'TokenDataset needs an integer dtype, such as "uint16", not {spec!r}.')


def _mapped(path: Path, dtype: DType | None) -> Any:
    with path.open("rb") as file:
        has_header = file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
    if has_header:
        try:
            return np.load(path, mmap_mode="r")
        except OSError:
            raise
        except Exception as error:  # The header is Python, and NumPy passes on its parser's errors.
            message = f"{path} is cut short or is no array of ids: {error}."
            raise ArgumentError(abridged(message)) from None
    if dtype is None:
        raise ArgumentError(
            f"{path} is not a .npy file, so the type of its tokens is unknown. If it holds bare "
            f'ids, as nanoGPT\'s .bin files do, pass their dtype, such as dtype="uint16". If it '
            f"is text, encode it and use write_tokens."
        )
    if (size := path.stat().st_size) % dtype.itemsize:
        raise ArgumentError(f"{path} has {size} bytes, which is no whole number of {dtype} ids.")
    return np.memmap(path, dtype, "r") if size else np.empty(0, dtype)
