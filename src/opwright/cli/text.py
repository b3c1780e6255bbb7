"""A text file of any size as token ids on disk."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright import data
from opwright.files import check_text
from opwright.gpt import Tokenizer

_BLOCK = 1 << 18
_LONGEST_ACCENTED_LETTER = 32
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


def pieces_of(path: Path) -> Iterator[str]:
    """UTF-8, with or without a byte-order mark, with plain newlines and composed accents.

    Pieces end where words do, so that they give the same tokens as the whole text would.
    """
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        rest, line = "", 1
        while block := file.read(_BLOCK):
            check_text(block, str(path), line)
            line += block.count("\n")
            text = unicodedata.normalize("NFC", rest + block)
            word = _UP_TO_LAST_WORD_END.match(text)
            cut = word.end() if word else -_LONGEST_ACCENTED_LETTER
            yield text[:cut]
            rest = text[cut:]
        yield rest


def rereadable(path: Path, scratch: Path) -> Path:
    """A pipe can be read only once, and the vocabulary needs a pass of its own."""
    if path.is_file():
        return path
    with (scratch / "text").open("w", encoding="utf-8") as copy:
        copy.writelines(pieces_of(path))
    return scratch / "text"


def mapped_tokens(pieces: Iterable[str], tokenizer: Tokenizer, scratch: Path) -> NDArray[Any]:
    path = scratch / "tokens.npy"
    data.write_tokens(path, map(tokenizer.encode, pieces), max(tokenizer.vocab_size, 1))
    tokens: NDArray[Any] = np.load(path, mmap_mode="r")
    return tokens
