"""Text to token ids and back."""

import operator
import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from opwright.errors import ArgumentError, BoundsError, abridged
from opwright.gpt import bpe, folders

Ids = NDArray[np.int32]
MOST_TOKENS = 1 << 20
_BYTES = 256
_IS_BEFORE_1_0 = tokenizers.__version__.startswith("0.")
"""`transformers` still requires such a release of the library, and 1.0 changed its interface."""


class Tokenizer(ABC):
    """Turns text into ids below `vocab_size`, and back."""

    vocab_size: int
    end_of_text: int | None = None
    """The token that separates documents, if there is one."""

    @abstractmethod
    def encode(self, text: str) -> Ids:
        """The ids of a text, as int32."""

    @abstractmethod
    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text, piece by piece as the ids arrive. A character is never cut in two."""

    @abstractmethod
    def to_dict(self) -> dict[str, str]:
        """What `from_dict` takes."""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids."""
        return "".join(self.stream(ids))

    @staticmethod
    def from_dict(facts: Mapping[str, str]) -> "Tokenizer":
        """The tokenizer that gave this `to_dict`."""
        match facts:
            case {"bpe": str(definition)}:
                return BPETokenizer(definition)
            case {"characters": str(characters)}:
                return CharTokenizer(characters)
        raise ArgumentError("A tokenizer is a dictionary with a text under 'bpe' or 'characters'.")

    @staticmethod
    def from_pretrained(name_or_folder: str | os.PathLike[str]) -> "Tokenizer":
        """The one that goes with `GPT.from_pretrained(name_or_folder)`."""
        with folders.reading(name_or_folder):
            return Tokenizer.from_dict(folders.read_tokenizer(name_or_folder))

    def _checked(self, ids: Iterable[int]) -> Iterator[int]:
        for token in map(operator.index, ids):
            if not 0 <= token < self.vocab_size:
                raise BoundsError(f"The id {token} is outside a vocabulary of {self.vocab_size}.")
            yield token


def _pieces(texts: str | Iterable[str]) -> Iterable[str]:
    return [texts] if isinstance(texts, str) else texts


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class CharTokenizer(Tokenizer):
    """One token for each of `characters`. An accented letter is one, however it was typed."""

    def __init__(self, characters: str) -> None:
        if len(set(characters)) < len(characters):
            raise ArgumentError("A character appears twice. For a text, use CharTokenizer.train.")
        self.characters, self.vocab_size = characters, len(characters)
        points = _code_points(characters)
        self._ids = np.full(points.max(initial=0) + 2, -1, np.int32)
        self._ids[points] = np.arange(len(points))

    @classmethod
    def train(cls, texts: str | Iterable[str]) -> Self:
        """Of the characters that occur in `texts`, in the order of their code points."""
        found: set[str] = set()
        for text in _pieces(texts):
            found.update(unicodedata.normalize("NFC", text))
        return cls("".join(sorted(found)))

    def encode(self, text: str) -> Ids:
        text = unicodedata.normalize("NFC", text)
        ids = self._ids.take(_code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            raise ArgumentError(
                f"The character {text[ids.argmin()]!r} was not in the training text."
            )
        return ids

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        return (self.characters[token] for token in self._checked(ids))

    def to_dict(self) -> dict[str, str]:
        return {"characters": self.characters}


@contextmanager
def _blaming_the_definition() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except BaseException as error:
        # The library raises a bare Exception, or a panic whose class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ArgumentError(abridged(f"The tokenizer's definition is damaged: {error}")) from None


def _compiled(definition: str) -> Any:
    """The library's tokenizer, which neither pads nor truncates."""
    inner: Any = tokenizers.Tokenizer.from_str(definition)
    if _IS_BEFORE_1_0:
        inner.no_truncation()
        inner.no_padding()
        return inner
    inner.truncation = inner.padding = None
    return inner.compile()


def _decoder(inner: Any) -> Any:
    """Takes the next id, and gives its text, or None while a character is incomplete."""
    if _IS_BEFORE_1_0:
        return partial(tokenizers.decoders.DecodeStream(skip_special_tokens=False).step, inner)
    return inner.decode_stream(skip_special_tokens=False).step


class BPETokenizer(Tokenizer):
    """Byte-pair encoding, from the JSON `definition` of the `tokenizers` library."""

    def __init__(self, definition: str) -> None:
        with _blaming_the_definition():
            self._inner = _compiled(definition)
        self._definition = definition  # The library would rewrite it in its own newest format.
        self.vocab_size = max(self._inner.get_vocab().values(), default=-1) + 1  # Ids may skip.
        if self.vocab_size > MOST_TOKENS:
            raise ArgumentError(
                f"The tokenizer has the id {self.vocab_size - 1:,}, and ids must be below "
                f"{MOST_TOKENS:,}."
            )
        self.end_of_text = self._inner.token_to_id(bpe.END_OF_TEXT)

    @classmethod
    def train(cls, texts: str | Iterable[str], vocab_size: int) -> Self:
        """It starts from all 256 bytes, so it can spell any text, and merges up to `vocab_size`."""
        if not _BYTES <= vocab_size <= MOST_TOKENS:
            raise ArgumentError(
                f"vocab_size must be from {_BYTES} to {MOST_TOKENS}, not {vocab_size}."
            )
        return cls(bpe.trained(_pieces(texts), vocab_size))

    def encode(self, text: str) -> Ids:
        text.encode()  # Names a lone surrogate, which the library would call a wrong type.
        with _blaming_the_definition():
            return np.array(self._inner.encode(text, add_special_tokens=False).ids, np.int32)

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        step, waiting = _decoder(self._inner), []
        for token in self._checked(ids):
            waiting.append(token)
            with _blaming_the_definition():
                piece = step(token)
            if piece is not None:
                waiting.clear()
                yield piece
        if waiting:
            with _blaming_the_definition():
                piece = self._inner.decode(waiting, skip_special_tokens=False)
            yield piece

    def to_dict(self) -> dict[str, str]:
        return {"bpe": self._definition}
