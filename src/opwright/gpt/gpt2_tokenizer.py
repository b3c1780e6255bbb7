"""Reading a tokenizer that `transformers` saved, as the text of a `tokenizer.json`."""

from collections.abc import Iterator, Mapping
from typing import Any

from opwright.errors import ArgumentError
from opwright.gpt import bpe
from opwright.gpt.sources import Source, holds, object_in, text_in

_CLASSES = (None, "GPT2Tokenizer", "GPT2TokenizerFast")
"""Other tokenizers have the same two files, and split a text by other rules."""
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
"""In the order in which `transformers` gives ids to new special tokens."""
_USUAL_ROLES = dict.fromkeys(("bos_token", "eos_token", "unk_token"), bpe.END_OF_TEXT)


def read(source: Source) -> str:
    if holds(source, "tokenizer.json") or not holds(source, "vocab.json"):
        return text_in(source, "tokenizer.json")
    settings = _optional(source, "tokenizer_config.json")
    if (kind := settings.get("tokenizer_class")) not in _CLASSES:
        raise ArgumentError(f"its tokenizer_class is {kind!r}, which needs a tokenizer.json.")
    if settings.get("split_special_tokens"):
        raise ArgumentError("its split_special_tokens is True, where a Tokenizer needs False.")
    vocabulary = object_in(source, "vocab.json")
    for token, number in vocabulary.items():
        if type(number) is not int:
            raise ArgumentError(f"its vocab.json gives {token!r} the id {number!r}.")
    ids = dict(vocabulary)
    added: dict[str, dict[str, Any]] = {}
    for entry in _added_tokens(source, settings):
        text = entry["content"]
        added.setdefault(text, {"id": ids.setdefault(text, len(ids))} | entry)
    return bpe.definition(
        vocabulary,
        list(_merges(text_in(source, "merges.txt"))),
        list(added.values()),
        add_prefix_space=settings.get("add_prefix_space") or False,
    )


def _optional(source: Source, name: str) -> dict[str, Any]:
    return object_in(source, name) if holds(source, name) else {}


def _merges(text: str) -> Iterator[list[str]]:
    if not text.strip():  # Even a tokenizer with no merges has the line with the version.
        raise ArgumentError("its merges.txt is empty.")
    for number, line in enumerate(text.splitlines(), 1):
        if (pair := line.split()) and not line.startswith("#version"):
            if len(pair) != 2:
                raise ArgumentError(f"line {number} of its merges.txt is not two tokens: {line!r}.")
            yield pair


def _added_tokens(source: Source, settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The added tokens in the order of their ids, and then the special tokens."""
    if "added_tokens_decoder" in settings:
        numbered = {int(n): token for n, token in settings["added_tokens_decoder"].items()}
    else:  # Early releases of `transformers` kept these in files of their own.
        numbered = {n: text for text, n in _optional(source, "added_tokens.json").items()}
        settings = {**settings, **_optional(source, "special_tokens_map.json")}
    special = [_entry(token, special=True) for token in _special_tokens(settings) if token]
    texts = {token["content"] for token in special}
    for _, token in sorted(numbered.items()):
        yield _entry(token, special=isinstance(token, str) and token in texts)
    yield from special


def _special_tokens(settings: Mapping[str, Any]) -> Iterator[Any]:
    named = {f"{role}_token": None for role in _ROLES} | _USUAL_ROLES
    named |= {name: x for name, x in settings.items() if name.endswith("_token")}
    yield from (x for x in named.values() if isinstance(x, str | dict))  # Not `add_bos_token`.
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    yield from more.values() if isinstance(more, dict) else more


def _entry(token: str | dict[str, Any], *, special: bool) -> dict[str, Any]:
    """A token, given as its text or as its fields, in the form of `tokenizer.json`."""
    given: dict[str, Any] = {"content": token} if isinstance(token, str) else token
    special = given.get("special", special)
    usual = dict.fromkeys(("single_word", "lstrip", "rstrip"), False) | {"normalized": not special}
    flags = {name: given.get(name, value) for name, value in usual.items()}
    return {"content": given["content"], **flags, "special": special}
