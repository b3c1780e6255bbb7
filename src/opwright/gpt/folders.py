"""Where models are kept: a folder of ours, a folder of `transformers`, or the Hugging Face hub."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

import opwright as ow
from opwright import storage
from opwright.errors import ArgumentError
from opwright.extras import extra
from opwright.gpt.config import GPTConfig

Source = str | os.PathLike[str]
FILE_NAME = "model.safetensors"
FORMAT = 2
LARGEST_JSON = 256 << 20

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ASSUMED_OF_GPT2 = {
    "model_type": "gpt2",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_STORED_MASKS = (".attn.bias", ".attn.masked_bias")


class Stored(NamedTuple):
    config: GPTConfig
    activation: str
    weights: Mapping[str, Any]


def reading(source: Source) -> AbstractContextManager[None]:
    return storage.reading(os.fspath(source), "is damaged, or holds no GPT")


def write_model(folder: Path, stored: Stored, tokenizer: Mapping[str, str] | None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    facts = {"format": FORMAT, "config": asdict(stored.config), "tokenizer": tokenizer}
    ow.save(stored._asdict() | facts, folder / FILE_NAME)
    return folder / FILE_NAME


def read_model(source: Source) -> Stored:
    if ours := _our_contents(source):
        stored = Stored(GPTConfig(**ours["config"]), ours["activation"], ours["weights"])
    else:
        stored = _gpt2(source)
    check_sizes(stored.config, stored.weights)
    return stored


def check_sizes(config: GPTConfig, weights: Mapping[str, Any]) -> None:
    """Before the model is built, so that a damaged size cannot ask for all memory."""
    needed = config.width * (config.vocab_size + config.context + 12 * config.width * config.layers)
    if needed > sum(x.size for x in weights.values()) or config.layers > len(weights):
        raise ArgumentError("its sizes do not match its contents.")


def read_tokenizer(source: Source) -> Mapping[str, str]:
    if not (ours := _our_contents(source)):
        return {"bpe": _parsed(source, "tokenizer.json", lambda x: x.decode("utf-8-sig"))}
    if not (facts := ours["tokenizer"]):
        raise ArgumentError("it was saved without a tokenizer.")
    return dict(facts)


def _our_contents(source: Source) -> dict[str, Any] | None:
    """In the present format, or None if another program wrote it."""
    if not Path(source).is_dir():
        return None
    path = _file(source, FILE_NAME)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    if "opwright" in metadata:
        facts = json.loads(metadata["opwright"])
        if facts["format"] != 1:
            raise ArgumentError(f"it has format {facts['format']} in the layout of format 1.")
        tokenizer = {"characters": facts["characters"]}
        return dict(facts) | {
            "activation": "gelu",
            "tokenizer": tokenizer,
            "weights": ow.load(path),
        }
    if "opwright.save" not in metadata:
        return None
    contents: dict[str, Any] = ow.load(path)
    if contents["format"] != FORMAT:
        raise ArgumentError(f"it has format {contents['format']}, and this release reads {FORMAT}.")
    return contents


def _gpt2(source: Source) -> Stored:
    facts = _parsed(source, "config.json", json.loads)
    for name, value in (_ASSUMED_OF_GPT2 | {"n_inner": 4 * facts.get("n_embd", 0)}).items():
        if facts.get(name) not in (None, value):
            raise ArgumentError(f"its {name} is {facts[name]!r}, where GPT needs {value!r}.")
    config = GPTConfig(
        vocab_size=facts["vocab_size"],
        context=facts["n_positions"],
        layers=facts["n_layer"],
        heads=facts["n_head"],
        width=facts["n_embd"],
        bias=True,
        dropout=facts.get("resid_pdrop", 0.1),
        eps=facts.get("layer_norm_epsilon", 1e-5),
    )
    # Its linear layers hold their weights as (in, out), and the output layer is the token table.
    weights = {
        name.removeprefix("transformer."): x.T if ".c_" in name else x
        for name, x in ow.load(_file(source, FILE_NAME)).items()
        if not name.endswith((*_STORED_MASKS, "lm_head.weight"))
    }
    activation = facts.get("activation_function", "gelu_new")
    return Stored(config, activation.replace("gelu_pytorch_tanh", "gelu_new"), weights)


def _parsed(source: Source, name: str, parse: Callable[[bytes], Any]) -> Any:
    if (path := _file(source, name)).stat().st_size > LARGEST_JSON:
        raise ArgumentError(f"its {name} is larger than {LARGEST_JSON >> 20} MiB.")
    try:
        return parse(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"its {name} is not JSON: {error}.") from None


def _file(source: Source, name: str) -> Path:
    if Path(source).is_dir():
        if not Path(source, name).is_file():
            raise ArgumentError(f"{source} holds no {name}.")
        return Path(source, name)
    if not (isinstance(source, str) and _HUB_NAME.fullmatch(source)) or Path(source).exists():
        raise ArgumentError(f"{source} is not a folder.")
    hub = extra("huggingface_hub", "hub", f"There is no folder {source}, and a model from the hub")
    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:  # Its HTTP client's errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"{source} is no folder, and the hub gave no {name}: {cause}") from None
