"""Byte-pair training, against the trainer that the `tokenizers` library had before 1.0."""

import random

import pytest
import tokenizers

from opwright.gpt import BPETokenizer

LETTERS = "aaab  \n\t\r'sx1²Ⅷ語🙂é\u0301\x1c\x85\xa0\u2028\0_.\"\\\ufeff"


def trained_by_the_library(texts, vocab_size):
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.normalizer = tokenizers.normalizers.NFC()
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    theirs.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False
    )
    theirs.train_from_iterator(texts, trainer)
    return theirs.to_str()


@pytest.mark.skipif(not hasattr(tokenizers, "trainers"), reason="tokenizers 1.0 cannot train")
def test_training_gives_the_definition_that_the_library_does():
    """To the letter, since a resumed run compares it with the one in its checkpoint."""
    rng = random.Random(0)
    for _ in range(150):
        letters, size = rng.sample(LETTERS, rng.randint(1, 12)), rng.randint(256, 400)
        texts = ["".join(rng.choices(letters, k=rng.randrange(200))) for _ in range(3)]
        ours = BPETokenizer.train(iter(texts), size)
        assert ours.to_dict() == {"bpe": trained_by_the_library(texts, size)}, texts
