"""The GPT: against `transformers`, its generation, its tokenizers and its files."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import assert_close, assert_equal

import opwright as ow
from opwright.gpt import GPT, BPETokenizer, CharTokenizer, GPTConfig, Tokenizer
from opwright.gpt.decoding import Sampler

NAME = "distilbert/distilgpt2"
TEXT = "añ 語🙂 and back.\n"
WORDS = ["añ", " 語", "🙂", " and", " back", ".", "\n"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def small_gpt(**options):
    """Its weights are large, so that the choice of token depends on all of the window."""
    ow.seed(0)
    config = GPTConfig(vocab_size=23, context=20, layers=2, heads=2, width=36, bias=True)
    model = GPT(config, **options).eval()
    model.load_state_dict(
        {name: x * (40 if ".c_" in name else 1) for name, x in model.state_dict().items()}
    )
    return model


def test_distilgpt2_gives_the_logits_and_the_text_of_transformers():
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ours, tokenizer = GPT.from_pretrained(NAME), Tokenizer.from_pretrained(NAME)
    prompt = "Señor 語🙂 told reporters on Monday that the company"
    ids = tokenizer.encode(prompt)
    assert ids.tolist() == their_tokenizer.encode(prompt)
    batch = torch.tensor(ids[None].astype(np.int64))
    with torch.no_grad(), ow.no_grad():
        assert np.abs(ours(ids[None]).numpy() - theirs(batch).logits.numpy()).max() < 1e-3
    expected = theirs.generate(batch, max_new_tokens=30, do_sample=False)[0]
    found = ours.generate(ids, 30, temperature=0)
    assert_equal(found, expected)
    assert tokenizer.decode(found) == their_tokenizer.decode(expected)
    assert len(set(expected[len(ids) :].tolist())) > 10


@pytest.fixture(scope="module")
def their_folder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "n_positions": 20, "n_embd": 36, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, layer_norm_epsilon=0.01, initializer_range=0.3, bos_token_id=0, eos_token_id=0
    )
    model, folder = transformers.GPT2LMHeadModel(config).eval(), tmp_path_factory.mktemp("theirs")
    model.save_pretrained(folder)
    return model, folder


def test_a_folder_of_transformers_loads_and_saves_as_ours(their_folder, tmp_path):
    theirs, folder = their_folder
    ids = np.arange(40).reshape(2, 20) % 23
    GPT.from_pretrained(folder).save_pretrained(tmp_path / "ours")
    for source in (folder, str(tmp_path / "ours")):
        assert_close(GPT.from_pretrained(source)(ids), theirs(torch.tensor(ids)).logits, 1e-5)
    with pytest.raises(ow.Error, match="saved without a tokenizer"):
        Tokenizer.from_pretrained(tmp_path / "ours")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "its model_type is 'llama'"),
        ({"tie_word_embeddings": False}, "Missing: ..lm_head.weight"),
        ({"is_causal": False}, "its is_causal is False"),
        ({"sliding_window": 4}, "its sliding_window is 4"),
        ({"quantization_config": {"bits": 4}}, "its quantization_config is"),
        ({"transformers_weights": "../model.safetensors"}, "outside its folder"),
        ({"n_inner": 10**12}, "sizes do not match"),
        ({"scale_attn_weights": "no"}, "must be True or False"),
        ({"activation_function": "mish"}, "pass activation=, since it was trained with 'mish'"),
        ({"n_layer": 10**9}, "sizes do not match"),
        ({"n_layer": 1}, "Unexpected"),
        ({"n_head": None}, "heads must be a positive integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_would_compute_something_else_is_refused(
    their_folder, tmp_path, change, message
):
    config = shutil.copytree(their_folder[1], tmp_path / "changed") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ow.Error, match=f"(?s)changed.*{message}"):
        GPT.from_pretrained(config.parent)


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(ow.Error, match="nowhere is not a folder"):
        GPT.from_pretrained(tmp_path / "nowhere")
    small_gpt(activation=ow.tanh).save_pretrained(tmp_path)
    with pytest.raises(ow.Error, match="pass activation="):
        GPT.from_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"no folder gpt2.*opwright\[hub\]"):
        GPT.from_pretrained("gpt2")


@pytest.mark.parametrize("name", ["model-format-1", "model-format-2"])
def test_a_model_of_each_format_still_opens(name):
    model, tokenizer = (kind.from_pretrained(FIXTURES / name) for kind in (GPT, Tokenizer))
    ids = model.generate(tokenizer.encode(TEXT), 45, temperature=0)
    assert tokenizer.decode(ids).startswith(TEXT * 3)


@pytest.mark.parametrize("shape", [(1,), (11,), (3, 5), (20,), (26,)])
def test_the_cache_gives_what_the_whole_window_would(shape):
    model, ids = small_gpt(), np.random.default_rng(0).integers(23, size=shape)
    expected = np.atleast_2d(ids)
    for _ in range(25):
        window = expected[:, -20:]
        logits = model(np.pad(window, [(0, 0), (0, 20 - window.shape[1])])).numpy()
        expected = np.column_stack([expected, logits[:, window.shape[1] - 1].argmax(-1)])
    assert len(np.unique(expected[:, -25:])) > 3
    assert_equal(model.generate(ids, 25, temperature=0), expected.reshape(*shape[:-1], -1))


def test_a_token_compiles_nothing_and_moves_little_more_than_the_weights():
    model = GPT(GPTConfig(vocab_size=300, context=512, layers=2, heads=2, width=128))
    tokens = model.stream([1, 2, 3], 500)
    next(tokens), next(tokens)
    before = ow.stats()
    with ow.profile() as profile:
        assert len([token for token, _ in zip(tokens, range(100), strict=False)]) == 100
    assert ow.stats() == before
    weights = sum(x.size for x in model.parameters()) - model.wpe.weight.size
    cache = 2 * 2 * 512 * 128
    assert sum(x.bytes for x in profile.kernels) / 101 < 1.1 * 4 * (weights + cache)
    assert not any("matmul" in kernel.kind for kernel in profile.kernels)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, None, 1), (0.5, 3, 1), (2, None, 0.7), (1.5, 5, 0.8), (1, 99, 0.01)],
)
def test_tokens_are_drawn_with_the_probabilities_that_transformers_gives(temperature, top_k, top_p):
    logits = np.float32([0.3, 2, -1, 1.2, -np.inf, 0.9, -0.2, 1.5])
    warped = torch.tensor(logits[None]) / temperature
    for warp in (transformers.TopKLogitsWarper(top_k or 8), transformers.TopPLogitsWarper(top_p)):
        warped = warp(None, warped)
    expected = warped.softmax(-1)[0].numpy()
    drawn = Sampler(temperature, top_k, top_p, seed=0)(np.tile(logits, (10_000, 1)))
    found = np.bincount(drawn, minlength=8) / len(drawn)
    assert_equal(found > 0, expected > 0)
    assert_close(found, expected, 0.015)


def test_seeds_and_the_stop_token():
    model, prompts = small_gpt(), [[1, 2, 3, 4, 5], [5, 4, 3, 2, 1], [7, 7, 7, 7, 7]]

    def sampled(**options):
        return model.generate(prompts, 15, temperature=3, **options).numpy()[:, 5:]

    assert_equal(free := sampled(seed=1), sampled(seed=1))
    assert (sampled() != sampled()).any()
    assert_equal(*((ow.seed(4), sampled())[1] for _ in range(2)))
    stop = int(free[0, 2])
    ended = np.maximum.accumulate(free == stop, 1)
    stopped = sampled(seed=1, stop=stop)
    assert_equal(stopped, np.where(ended, stop, free)[:, : stopped.shape[1]])
    alone = list(model.stream(prompts[0], 15, temperature=0))
    assert (
        list(model.stream(prompts[0], 15, temperature=0, stop=alone[3]))
        == alone[: alone.index(alone[3]) + 1]
    )


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "at least one token"),
        ("text", {}, "tokenizer's encode"),
        ([1, 23], {}, "id 23 is outside"),
        ([1], {"temperature": -1}, "temperature"),
        ([[1, 2], [3]], {}, "one length"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_k": 2.0}, "whole number"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"top_p": 0}, "top_p"),
    ],
)
def test_a_bad_request_fails_before_the_first_token(ids, options, message):
    with pytest.raises(ow.Error, match=message):
        small_gpt().stream(ids, 5, **options)


def test_a_list_of_ids_is_refused_with_advice():
    with pytest.raises(ow.Error, match=r"ow\.tensor"):
        small_gpt()([[1, 2]])


def test_checkpointed_blocks_give_the_same_gradients_in_less_memory():
    config = GPTConfig(vocab_size=23, context=32, layers=6, width=64, dropout=0.1)
    ids, results = np.arange(12 * 32).reshape(12, 32) % 23, []
    for recomputes in (False, True):
        ow.seed(0)
        model = GPT(config, gradient_checkpointing=recomputes)
        with ow.profile() as profile:
            ow.jit(lambda model=model: ow.cross_entropy(model(ids), ids).backward())()
        results.append((profile.peak_bytes, [x.grad for x in model.parameters()]))
    (plain_bytes, expected), (fewer_bytes, found) = results
    assert fewer_bytes < plain_bytes / 2
    for ours, plain in zip(found, expected, strict=True):
        assert_close(ours, plain)


def test_a_stream_of_single_bytes_never_shows_half_a_character():
    tokenizer = BPETokenizer.train("", 256)
    ids = tokenizer.encode("añ語🙂")
    assert len(ids) == len("añ語🙂".encode())
    assert list(tokenizer.stream(iter(ids))) == list("añ語🙂")
    assert tokenizer.decode(ids[:-1]) == "añ語\N{REPLACEMENT CHARACTER}"
    odd = "\N{REPLACEMENT CHARACTER}a\N{REPLACEMENT CHARACTER}"
    assert tokenizer.decode(tokenizer.encode(odd)) == odd


@pytest.mark.parametrize("train", [CharTokenizer.train, lambda text: BPETokenizer.train(text, 280)])
def test_a_tokenizer_gives_its_text_back(train):
    tokenizer = Tokenizer.from_dict(train([TEXT] * 9).to_dict())
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    assert_equal(tokenizer.encode(TEXT.replace("ñ", "n\N{COMBINING TILDE}")), ids)
    assert len(ids) == (len(TEXT) if isinstance(tokenizer, CharTokenizer) else len(WORDS))
    with pytest.raises(IndexError, match="id -1 is outside"):
        tokenizer.decode([-1])
