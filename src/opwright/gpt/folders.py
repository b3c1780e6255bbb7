"""Where models are kept: a folder of ours, a folder of `transformers`, or the Hugging Face hub."""

import json
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

import opwright as ow
from opwright import storage
from opwright.errors import ArgumentError
from opwright.gpt import gpt2_model, gpt2_tokenizer
from opwright.gpt.config import GPTConfig
from opwright.gpt.sources import Source

FILE_NAME = "model.safetensors"
FORMAT = 2
_ALWAYS_STORED = {"vocab_size", "context", "layers", "heads", "width", "bias", "dropout", "eps"}
"""Other fields are left out at their defaults, so that earlier releases open a usual GPT."""


class Stored(NamedTuple):
    config: GPTConfig
    activation: str
    weights: Mapping[str, Any]


def reading(source: Source) -> AbstractContextManager[None]:
    return storage.reading(os.fspath(source), "is damaged, or holds no GPT")


def write_model(folder: Path, stored: Stored, tokenizer: Mapping[str, str] | None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    defaults = {x.name: x.default for x in fields(GPTConfig) if x.name not in _ALWAYS_STORED}
    config = dict(item for item in asdict(stored.config).items() if item not in defaults.items())
    facts = {"format": FORMAT, "config": config, "tokenizer": tokenizer}
    ow.save(stored._asdict() | facts, folder / FILE_NAME)
    return folder / FILE_NAME


def read_model(source: Source) -> Stored:
    if ours := _our_contents(source):
        stored = Stored(GPTConfig(**ours["config"]), ours["activation"], ours["weights"])
    else:
        stored = Stored(*gpt2_model.read(source))
    check_sizes(stored.config, stored.weights)
    return stored


def check_sizes(config: GPTConfig, weights: Mapping[str, Any]) -> None:
    """Before the model is built, so that a damaged size cannot ask for all memory."""
    block = 4 * config.width + 2 * (config.mlp_width or 4 * config.width)
    needed = config.width * (config.vocab_size + config.context + block * config.layers)
    if needed > sum(x.size for x in weights.values()) or config.layers > len(weights):
        raise ArgumentError("its sizes do not match its contents.")


def read_tokenizer(source: Source) -> Mapping[str, str]:
    if not (ours := _our_contents(source)):
        return {"bpe": gpt2_tokenizer.read(source)}
    if not (facts := ours["tokenizer"]):
        raise ArgumentError("it was saved without a tokenizer.")
    return dict(facts)


def _our_contents(source: Source) -> dict[str, Any] | None:
    """In the present format, or None if another program wrote it."""
    if not (path := Path(source, FILE_NAME).expanduser()).is_file():
        return None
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
