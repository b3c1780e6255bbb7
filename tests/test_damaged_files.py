"""One input for each kind of fault that a reader must name, and the readers' stated limits."""

import hashlib
import json
import os
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import trainees
from fuzz.mutations import joined_safetensors

import opwright as ow
from opwright import blueprint, cortex, data
from opwright.cli import language
from opwright.gpt import GPT, BPETokenizer, Tokenizer
from opwright.registry import LayerRegistry

FIXTURES = Path(__file__).parent / "fixtures"
ENTRY = "layers/demo/first/1.0.0"
GPT2 = {"vocab_size": 2, "n_positions": 2, "n_layer": 1, "n_head": 1, "n_embd": 2}


def refused(words, read, *args, **options):
    with pytest.raises(ow.Error, match=words) as caught:
        read(*args, **options)
    assert len(caught.value.message) < 1500


def changed(path, keys, value):
    """With checksums that fit, as after an edit by hand."""
    state = holder = ow.load(path)
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value
    ow.save(state, path)


def grow(path, size):
    """Most disks give the zeros no room."""
    os.truncate(path, size)


# Stored state


def test_a_dtype_that_tensors_lack_is_named(tmp_path):
    header = {"w": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}
    (tmp_path / "a").write_bytes(joined_safetensors(header, bytes(2)))
    refused("'w' holds F8_E4M3", ow.load, tmp_path / "a")


def test_a_header_over_the_limit_is_refused(tmp_path):
    with pytest.raises(OSError, match=r"(?i)too ?large"):
        ow.save("x" * 100_000_000, tmp_path / "a")
    (tmp_path / "a").write_bytes(struct.pack("<Q", 100_000_001))
    grow(tmp_path / "a", 100_000_009)
    refused("(?i)too ?large", ow.load, tmp_path / "a")


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opwright.train.run.plot", lambda *_: None)
        trainees.train(folder, steps=3)
        yield folder


@pytest.mark.parametrize(
    ("keys", "value", "words"),
    [
        (["step"], "3", "not a Trainer's checkpoint.*step"),
        (["best", "loss"], [], "not a Trainer's checkpoint.*best.loss"),
        (["optimizer", "param_groups"], 0.5, "damaged checkpoint"),
        (["scheduler", "T_max"], "40", "scheduler.T_max is no number"),
        (["optimizer", "state", 0, "more"], 7, "'more' is no tensor"),
        (["scheduler", "last_epoch"], None, "no learning rate after step 4"),
        (["scheduler", "T_max"], 0, "no learning rate after step 4"),
    ],
)
def test_a_checkpoint_of_the_wrong_form(saved_run, tmp_path, keys, value, words):
    shutil.copytree(saved_run, tmp_path, dirs_exist_ok=True)
    changed(tmp_path / "checkpoint.safetensors", keys, value)
    refused(words, trainees.train, tmp_path, steps=4, resume=True)


def test_lines_of_a_log_that_are_no_records_are_dropped(saved_run, tmp_path):
    shutil.copytree(saved_run, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "log.jsonl").open("a", encoding="utf-8") as log:
        log.write('{"step": 1}\n{"step": 2, "loss": 1, "validation": 3}\n' + "[" * 10**5)
    with pytest.warns(UserWarning, match="loses 2 lines, from line 4"):
        history = trainees.train(tmp_path, steps=3, resume=True).history
    assert [x["step"] for x in history] == [1, 2, 3]


@pytest.mark.parametrize(
    ("notes", "words"),
    [
        ({"recipe": 7}, "is damaged"),
        ({"recipe": {"precision": "float8"}}, "precision"),
        ({"recipe": {"layers": 10**9}}, "sizes do not match"),
        ({"tokenizer": {"characters": 7}}, "A tokenizer is"),
    ],
)
def test_the_commands_notes_in_a_checkpoint(saved_run, tmp_path, notes, words):
    path = shutil.copy(saved_run / "checkpoint.safetensors", tmp_path)
    changed(path, ["notes"], {"recipe": {}, "tokenizer": {"characters": "a"}, "text": 0} | notes)
    refused(words, language.load, str(tmp_path))
    refused(words, language.train, tmp_path / "text", tmp_path, {}, True, "cpu")


# Models and tokens


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b"[" * 10**5, "config.json is not JSON.*recursion"),
        ("config.json", json.dumps(GPT2 | {"resid_pdrop": None}).encode(), "dropout must be"),
        ("config.json", b"{}", "lacks 'vocab_size'"),
        ("config.json", None, "larger than 256 MiB"),
        ("tokenizer.json", b" " * 10**5 + b"\xff", "can't decode byte 0xff"),
        ("tokenizer.json", None, "larger than 256 MiB"),
    ],
    ids=["deep", "null", "empty", "large", "not text", "large tokenizer"],
)
def test_the_json_of_a_gpt2(tmp_path, name, content, words):
    (tmp_path / "model.safetensors").write_bytes(joined_safetensors({}, b""))
    (tmp_path / name).write_bytes(content or b"")
    if content is None:
        grow(tmp_path / name, (256 << 20) + 1)
    refused(words, (GPT if name == "config.json" else Tokenizer).from_pretrained, tmp_path)


def word_level(vocabulary, **more):
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    return BPETokenizer(json.dumps({"model": model} | more))


def test_a_tokenizer_that_fails_late_or_panics():
    refused("definition is damaged", word_level({"a": 0}).encode, "b")
    normalizer = {"type": "Precompiled", "precompiled_charsmap": ""}
    refused("definition is damaged", word_level, {"a": 0}, normalizer=normalizer)


def test_a_tokenizers_ids_are_below_its_size():
    tokenizer = word_level({"a": 0, "b": 2**20 - 1})
    assert tokenizer.vocab_size == 2**20 and tokenizer.decode(tokenizer.encode("b")) == "b"
    refused("must be below 1,048,576", word_level, {"a": 2**20})


@pytest.mark.parametrize("shape", ["(40,", f"({2**64},)", "(" * 500, "(40,), 1: 2"])
def test_the_header_of_a_token_file(tmp_path, shape):
    line = f"{{'descr': '<u2', 'fortran_order': False, 'shape': {shape}}}".encode()
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(line)) + line)
    refused("no array of ids", data.TokenDataset, tmp_path / "a.npy", 4)


# The registry


def resealed(folder, name, edit):
    entry = shutil.copytree(FIXTURES / "registry-format-1", folder / "registry") / ENTRY
    (entry / name).write_text(json.dumps(edit(json.loads((entry / name).read_bytes()))), "utf-8")
    manifest = json.loads((entry / "entry.json").read_bytes())
    manifest["files"][name] = hashlib.sha256((entry / name).read_bytes()).hexdigest()
    del manifest["checksum"]
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (entry / "entry.json").write_text(json.dumps(manifest | {"checksum": checksum}), "utf-8")
    return LayerRegistry(folder / "registry")


def test_a_small_entry_cannot_ask_for_a_large_blueprint(tmp_path):
    def edit(document):
        document["parameters"]["large"] = {"shape": [1 << 24]}
        return document | {"outputs": ["large"]}

    registry = resealed(tmp_path, "blueprint.json", edit)
    refused("has 16,777,216 weights", registry.import_layer, "demo:first", as_blueprint=True)


def test_a_small_entry_cannot_ask_for_a_large_network(tmp_path):
    def edit(config):
        config["layers"][-1]["neurons"][0]["output_size"] = 1 << 22
        return config

    refused("neurons need", resealed(tmp_path, "config.json", edit).import_layer, "demo:first")


def exported(path, method=zipfile.ZIP_DEFLATED, **claims):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted((FIXTURES / "registry-format-1" / ENTRY).iterdir()):
            archive.writestr(f"{ENTRY}/{file.name}", file.read_bytes())
        for field, value in claims.items():
            setattr(archive.infolist()[-1], field, value)
    return path


def test_an_archive_unpacks_within_bounds(tmp_path):
    path, read = tmp_path / "a.zip", LayerRegistry(tmp_path / "registry").import_archive
    refused("neither stored nor deflated", read, exported(path, zipfile.ZIP_BZIP2))
    refused("limit of 256 GiB", read, exported(path, file_size=256 << 30))
    refused("weights.safetensors is missing", read, exported(path, header_offset=2**63))
    assert read(exported(path)) == ["demo:first:1.0.0"]


# Blueprints and Cortex


def with_parameter(name="p", **facts):
    return {"format": 1, "inputs": {}, "parameters": {name: facts}, "nodes": [], "outputs": [name]}


def test_text_among_first_values():
    for start in (["x" * 10**6] + [1] * 10**6, ["inf", None], [[1, "inf"], [2]]):
        refused("do not form an array", blueprint.load, with_parameter(start=start))
    built = blueprint.load(with_parameter(start=[[1, "-inf"]])).build()
    assert built.state_dict()["p"].tolist() == [[1, -np.inf]]


def joining(count):
    node = {"id": "y", "op": "stack", "inputs": ["p"] * count}
    return with_parameter(shape=[1]) | {"nodes": [node]}


def naming(count):
    inputs = {f"x{n}": {"shape": [f"n{n}"]} for n in range(count)}
    return with_parameter(shape=[1]) | {"inputs": inputs}


@pytest.mark.parametrize(
    ("most", "document"),
    [
        (16, lambda n: with_parameter(shape=[1] * n)),
        (200, lambda n: with_parameter("p" * n, shape=[1])),
        (2**34, lambda n: with_parameter(shape=[n])),
        (2**40, lambda n: with_parameter(shape=[1]) | {"inputs": {"x": {"shape": [n]}}}),
        (1024, joining),
        (32, naming),
    ],
)
def test_a_blueprints_limits_are_exact(most, document):
    assert len(blueprint.load(document(most)).hash()) == 64
    with pytest.raises(blueprint.BlueprintError) as caught:
        blueprint.load(document(most + 1))
    assert caught.value.code == "limit"


def test_a_programs_limits(tmp_path):
    run = cortex.Interpreter().run
    assert run("7" + " " * 3_999_999) == 7
    (tmp_path / "a.ctx").touch()
    grow(tmp_path / "a.ctx", 1 << 28)
    refused("over 4,000,000 characters", run, tmp_path / "a.ctx")
    # The rest of the program is not read.
    refused("1:401: This is nested more than 400 deep", run, "(" * 10**6)
    refused("is not defined", run, f"let {'a' * 10**5} := 1; {'a' * 10**5}b")
    assert [x.line for x in cortex.check("a\n" * 500)] == list(range(1, 101))
