"""Byte-level byte-pair encoding: learning the merges, and writing them as a `tokenizer.json`.

The `tokenizers` library applies them. Since 1.0 it cannot learn them.
"""

import heapq
import json
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import regex

Pair = tuple[int, int]
END_OF_TEXT = "<|endoftext|>"
_GAP = -1
_WORD = regex.compile(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
"""GPT-2's split of a text. No token spans two words."""
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = bytes([*_VISIBLE, *sorted(set(range(256)) - set(_VISIBLE))])
"""In the order of their ids."""
_SPELLINGS = [*map(chr, _VISIBLE), *map(chr, range(256, 512 - len(_VISIBLE)))]
"""GPT-2 writes each byte as one visible character."""
_TO_IDS = bytes.maketrans(_BYTES, bytes(range(256)))


def trained(texts: Iterable[str], vocab_size: int) -> str:
    """The definition that merges the commonest pair, until it has `vocab_size` tokens or no pair.

    Of equally common pairs it takes the one with the lowest ids, as `tokenizers` 0.23 does.
    """
    words: Counter[str] = Counter()
    for text in texts:
        words.update(_WORD.findall(unicodedata.normalize("NFC", text)))
    corpus, spellings, merges = _Corpus(words), list(_SPELLINGS), []
    queue = [(-count, pair) for pair, count in corpus.counts.items()]
    heapq.heapify(queue)
    while queue and len(spellings) < vocab_size:
        priority, pair = heapq.heappop(queue)
        if corpus.counts[pair] == -priority:
            merges.append([spellings[token] for token in pair])
            spellings.append("".join(merges[-1]))
            changed = corpus.merge(pair)
        else:
            changed = {pair}  # Its count has fallen since it was queued.
        for pair in changed:
            if count := corpus.counts[pair]:
                heapq.heappush(queue, (-count, pair))
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    return definition(vocabulary, merges, composes_accents=True)


class _Corpus:
    """The distinct words in one row with gaps between them, and where each pair of tokens occurs.

    A token's id stands at its first byte and at its last, so both neighbours are one step away.
    """

    def __init__(self, words: Mapping[str, int]) -> None:
        self.counts: defaultdict[Pair, int] = defaultdict(int)
        self._starts: defaultdict[Pair, array[int]] = defaultdict(lambda: array("q"))
        self._tokens, self._repeats = array("i", [_GAP]), array("q", [0])
        self._lengths = [1] * len(_BYTES)
        for word, repeats in words.items():
            ids = [*word.encode().translate(_TO_IDS), _GAP]
            for start, pair in enumerate(pairwise(ids[:-1]), len(self._tokens)):
                self.counts[pair] += repeats
                self._starts[pair].append(start)
            self._tokens.extend(ids)
            self._repeats.extend([repeats] * len(ids))

    def merge(self, pair: Pair) -> set[Pair]:
        """Replaces the pair by a new token, from left to right. Gives the pairs that this makes."""
        tokens, lengths, counts = self._tokens, self._lengths, self.counts
        (first, second), new, made = pair, len(lengths), set()
        lengths.append(lengths[first] + lengths[second])
        for start in self._starts.pop(pair):
            middle, end = start + lengths[first], start + lengths[new]
            if tokens[start] != first or tokens[middle] != second:
                continue  # An earlier merge took one of the two.
            tokens[middle] = _GAP
            tokens[start] = tokens[end - 1] = new
            left, right, repeats = tokens[start - 1], tokens[end], self._repeats[start]
            for neighbour, before, after, at in (
                (left, (left, first), (left, new), start - lengths[left]),
                (right, (second, right), (new, right), start),
            ):
                if neighbour != _GAP:
                    counts[before] -= repeats
                    counts[after] += repeats
                    self._starts[after].append(at)
                    made.add(after)
        return made


def definition(
    vocabulary: Mapping[str, int],
    merges: Sequence[Sequence[str]],
    added_tokens: Sequence[Mapping[str, Any]] = (),
    *,
    composes_accents: bool = False,
    add_prefix_space: bool = False,
) -> str:
    """A `tokenizer.json` in its version 1.0, which every release of the library reads.

    A resumed run compares this text with its checkpoint's, so its spelling is fixed.
    """

    def byte_level(prefix: bool) -> dict[str, Any]:
        facts = {"type": "ByteLevel", "add_prefix_space": prefix}
        return facts | {"trim_offsets": True, "use_regex": True}

    unset = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")
    facts = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": added_tokens,
        "normalizer": {"type": "NFC"} if composes_accents else None,
        "pre_tokenizer": byte_level(add_prefix_space),
        "post_processor": None,
        "decoder": byte_level(True),
        "model": {
            "type": "BPE",
            **dict.fromkeys(unset),
            **dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False),
            "vocab": vocabulary,
            "merges": merges,
        },
    }
    return json.dumps(facts, ensure_ascii=False, separators=(",", ":"))
