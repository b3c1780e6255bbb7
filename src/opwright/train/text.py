"""Text as token ids, one for each character."""

import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError

Ids = NDArray[np.int32]
MOST_BYTES = 1 << 28
_VALIDATION_SHARE = 0.1


class Alphabet:
    def __init__(self, text: str) -> None:
        self.characters = "".join(sorted(set(text)))
        self._ids = {character: n for n, character in enumerate(self.characters)}

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> Ids:
        try:
            return np.fromiter(map(self._ids.__getitem__, text), np.int32, len(text))
        except KeyError as unknown:
            raise ArgumentError(f"The character {unknown} was not in the training text.") from None


def composed(text: str) -> str:
    """An accented letter is one character, however it was typed."""
    return unicodedata.normalize("NFC", text)


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark. Every kind of line ending becomes a newline."""
    if path.stat().st_size > MOST_BYTES:
        raise ArgumentError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(
            f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ArgumentError(
            f"{path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8."
        )
    return composed(text)


def split(ids: Ids, context: int) -> tuple[Ids, Ids]:
    """The first 90% for training, and the rest for validation."""
    cut = int(len(ids) * (1 - _VALIDATION_SHARE))
    if len(ids) - cut <= context:
        raise ArgumentError(
            f"The text has {len(ids)} characters, but a context of {context} needs at least "
            f"{round(context / _VALIDATION_SHARE) + 1}, since a tenth is kept for validation."
        )
    return ids[:cut], ids[cut:]
