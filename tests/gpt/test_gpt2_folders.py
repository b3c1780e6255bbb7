"""The ways in which `transformers` stores a GPT-2, each against what it reads from that folder."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import assert_close, assert_equal

import opwright as ow
from opwright.gpt import GPT, BPETokenizer, Tokenizer

IDS = np.arange(40).reshape(2, 20) % 23
TABLE, HEAD = "transformer.wte.weight", "lm_head.weight"
TEXT = "añ 語🙂 and<|endoftext|>back <pad> and <new>s, <a><b>\n"


def their_model(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "n_positions": 20, "n_embd": 36, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, layer_norm_epsilon=0.01, initializer_range=0.3, bos_token_id=0, eos_token_id=0
    )
    config.update(settings)
    return transformers.GPT2LMHeadModel(config).eval()


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_json(path, facts):
    path.write_text(json.dumps(facts), "utf-8")


def assert_agrees(folder, *, generates=False):
    """Also after our own save and load."""
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
    first = GPT.from_pretrained(folder)
    ours = GPT.from_pretrained(first.save_pretrained(folder / "ours").parent)
    assert ours.config == first.config
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))
    for model in (first, ours):
        assert_close(model(IDS), theirs(torch.tensor(IDS)).logits, 1e-5)
    if generates:
        prompt = torch.tensor(IDS[:1, 1:6])
        expected = theirs.generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=None)
        assert_equal(ours.generate(prompt.numpy(), 12, temperature=0), expected)


def test_a_replaced_head_is_kept(tmp_path):
    model = their_model()
    model.lm_head = torch.nn.Linear(36, 23, bias=False)
    model.save_pretrained(tmp_path)
    assert_agrees(tmp_path, generates=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": False},
        {"n_inner": 20, "activation_function": "swish"},
        {"scale_attn_weights": False, "initializer_range": 0.1},
        {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
        {"activation_function": "gelu_fast"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_is_honoured(tmp_path, settings):
    their_model(**settings).save_pretrained(tmp_path)
    assert_agrees(tmp_path, generates="scale_attn_by_inverse_layer_idx" in settings)


def test_a_synonym_overrides_the_usual_name(tmp_path):
    their_model().save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    write_json(path, json.loads(path.read_bytes()) | {"num_attention_heads": 1})
    assert_agrees(tmp_path)


@pytest.mark.parametrize("name", ["embd_pdrop", "attn_pdrop", "resid_pdrop"])
def test_each_dropout_has_its_own_rate(tmp_path, name):
    """At a rate of 1, nothing is left to chance."""
    theirs = their_model(**{"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0, name: 1})
    for x in theirs.parameters():
        torch.nn.init.normal_(x, std=0.3)
    theirs.save_pretrained(tmp_path)
    GPT.from_pretrained(tmp_path).save_pretrained(tmp_path / "ours")
    ours = GPT.from_pretrained(tmp_path / "ours")
    assert_close(ours.train()(IDS), theirs.train()(torch.tensor(IDS)).logits, 1e-5)


@pytest.mark.parametrize(
    "edit",
    [lambda x: x.update({HEAD: x.pop(TABLE)}), lambda x: x.update({HEAD: x[TABLE].clone()})],
    ids=["under the head's name", "under both"],
)
def test_a_tied_pair_stays_tied(tmp_path, edit):
    their_model().save_pretrained(tmp_path)
    edit_tensors(tmp_path, edit)
    assert_agrees(tmp_path)


def test_sharded_weights(tmp_path):
    model = their_model(tie_word_embeddings=False).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert_agrees(tmp_path)
    shards[1].unlink()
    with pytest.raises(ow.Error, match=f"holds no {shards[1].name}"):
        GPT.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("lm_head.bias", torch.ones(23), "Unexpected: ..lm_head.bias"),
        ("score.weight", torch.ones(2, 36), "Unexpected: ..score.weight"),
        (HEAD, torch.ones(5, 36), "'lm_head.weight' needs shape"),
        ("wte.weight", torch.ones(23, 36), "holds wte.weight twice"),
        (TABLE, torch.ones(23, 36, dtype=torch.int8), "wte.weight holds int8"),
    ],
    ids=["bias", "classifier", "narrow head", "twice", "integers"],
)
def test_a_tensor_that_has_no_place_is_named(tmp_path, name, tensor, message):
    their_model().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensor}))
    with pytest.raises(ow.Error, match=message):
        GPT.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_config.json"])
def test_a_file_that_is_not_read_is_named(tmp_path, name):
    their_model().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / name)
    with pytest.raises(ow.Error, match=name):
        GPT.from_pretrained(tmp_path)


@pytest.fixture
def two_files(tmp_path):
    model = json.loads(BPETokenizer.train(TEXT, 285).to_dict()["bpe"])["model"]
    write_json(tmp_path / "vocab.json", model["vocab"] | {"<|endoftext|>": len(model["vocab"])})
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (tmp_path / "merges.txt").write_text("\n".join(lines), "utf-8", newline="\r\n")
    return tmp_path


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config": {"add_prefix_space": True, "add_bos_token": False}},
        {"tokenizer_config": {"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<pad>"}},
        {
            "added_tokens": {"<pad>": 287, "<new>": 286},
            "special_tokens_map": {"pad_token": "<pad>", "sep_token": {"content": "<a>"}},
        },
        {
            "tokenizer_config": {
                "added_tokens_decoder": {
                    "287": {"content": "<new>", "special": False},
                    "286": {"content": "<pad>", "lstrip": True, "special": True},
                }
            }
        },
    ],
    ids=["alone", "prefix space", "special tokens", "early files", "added tokens"],
)
def test_a_vocabulary_with_merges_and_no_model(two_files, files):
    for name, facts in files.items():
        write_json(two_files / f"{name}.json", facts)
    theirs = transformers.GPT2Tokenizer.from_pretrained(two_files)
    theirs.save_pretrained(two_files / "one file")
    ids = theirs.encode(TEXT)
    for folder in (two_files, two_files / "one file"):
        ours = Tokenizer.from_dict(Tokenizer.from_pretrained(folder).to_dict())
        assert ours.encode(TEXT).tolist() == ids
        assert ours.decode(ids) == theirs.decode(ids)
        assert (ours.vocab_size, ours.end_of_text) == (len(theirs), theirs.eos_token_id)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("merges.txt", "a n\na b c\n", "line 2 of its merges.txt"),
        ("merges.txt", "", "merges.txt is empty"),
        ("vocab.json", '{"a": "0"}', "vocab.json gives 'a' the id '0'"),
        ("vocab.json", "[]", "vocab.json is not a JSON object"),
        ("tokenizer_config.json", '{"tokenizer_class": "Qwen2Tokenizer"}', "Qwen2Tokenizer"),
    ],
    ids=["merges", "no merges", "id", "vocabulary", "class"],
)
def test_two_files_that_are_not_gpt2s_are_refused(two_files, name, text, message):
    (two_files / name).write_text(text, "utf-8")
    with pytest.raises(ow.Error, match=message):
        Tokenizer.from_pretrained(two_files)
