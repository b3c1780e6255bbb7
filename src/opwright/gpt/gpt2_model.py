"""Reading the settings and weights of a GPT-2 that `transformers` saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import opwright as ow
from opwright.errors import ArgumentError
from opwright.gpt.config import GPTConfig
from opwright.gpt.sources import Source, file_in, holds, object_in

_WEIGHTS = "model.safetensors"
_INDEX = ".index.json"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_TABLE, _HEAD = "wte.weight", "lm_head.weight"
_STORED_MASKS = (".attn.bias", ".attn.masked_bias")
"""Early releases of `transformers` stored these constants, and it now ignores them."""
_REQUIRED = {
    "model_type": "gpt2",
    "is_causal": True,
    "add_cross_attention": False,
    "pruned_heads": {},
    "sliding_window": None,
    "attention_chunk_size": None,
    "quantization_config": None,
    "auto_map": None,
}
"""With another value of one of these, `transformers` computes what GPT cannot."""
_SYNONYMS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
"""In `transformers`, each of these overrides GPT-2's own name."""
_SAME_ACTIVATIONS = {
    "gelu_accurate": "gelu_new",
    "gelu_fast": "gelu_new",
    "gelu_python": "gelu",
    "gelu_python_tanh": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "swish": "silu",
}


def read(source: Source) -> tuple[GPTConfig, str, dict[str, Any]]:
    """Its config, the name of its activation, and its weights as GPT's `state_dict`."""
    facts = _settings(source)
    weights = _renamed(_tensors(source, facts))
    # As in `transformers`, a head that differs from the table is kept, whatever the setting says.
    if (is_tied := facts.get("tie_word_embeddings", True)) and _HEAD in weights:
        is_tied = np.array_equal(weights.setdefault(_TABLE, weights[_HEAD]), weights[_HEAD])
        if is_tied:
            del weights[_HEAD]
    dropout = facts.get("resid_pdrop", 0.1)

    def own_rate(name: str) -> Any:
        return None if (rate := facts.get(name, 0.1)) == dropout else rate

    config = GPTConfig(
        vocab_size=facts["vocab_size"],
        context=facts["n_positions"],
        layers=facts["n_layer"],
        heads=facts["n_head"],
        width=facts["n_embd"],
        bias=True,
        dropout=dropout,
        eps=facts.get("layer_norm_epsilon", 1e-5),
        mlp_width=facts.get("n_inner"),
        tie_embeddings=is_tied,
        scale_by_head_width=facts.get("scale_attn_weights", True),
        scale_by_layer=facts.get("scale_attn_by_inverse_layer_idx", False),
        embedding_dropout=own_rate("embd_pdrop"),
        attention_dropout=own_rate("attn_pdrop"),
    )
    activation = facts.get("activation_function", "gelu_new")
    return config, _SAME_ACTIVATIONS.get(activation, activation), weights


def _settings(source: Source) -> dict[str, Any]:
    facts = object_in(source, "config.json")
    for name, value in _REQUIRED.items():
        if facts.get(name) not in (None, value):
            raise ArgumentError(f"its {name} is {facts[name]!r}, where GPT needs {value!r}.")
    if holds(source, "adapter_config.json"):
        raise ArgumentError(
            "it has an adapter, in adapter_config.json. Merge that into the weights with PEFT's "
            "merge_and_unload, and save the result in a new folder."
        )
    return facts | {usual: facts[name] for name, usual in _SYNONYMS.items() if name in facts}


def _tensors(source: Source, facts: Mapping[str, Any]) -> list[tuple[str, Any]]:
    name = facts.get("transformers_weights") or _weights_file(source)
    is_sharded = name.endswith(_INDEX)
    names = sorted(set(object_in(source, name)["weight_map"].values())) if is_sharded else [name]
    return [item for name in names for item in ow.load(file_in(source, name)).items()]


def _weights_file(source: Source) -> str:
    known = (_WEIGHTS, _WEIGHTS + _INDEX, *_PICKLED)
    if (name := next((x for x in known if holds(source, x)), _WEIGHTS)) in _PICKLED:
        raise ArgumentError(
            f"it has no {_WEIGHTS}, and its {name} is pickled, which could run code. Load it in "
            "transformers, and call save_pretrained."
        )
    return name


def _renamed(tensors: list[tuple[str, Any]]) -> dict[str, Any]:
    weights = {}
    for stored_name, x in tensors:
        if (name := stored_name.removeprefix("transformer.")) in weights:
            raise ArgumentError(f"it holds {name} twice.")
        if name.endswith(_STORED_MASKS):
            continue
        if x.dtype.kind in "biuc":
            raise ArgumentError(f"its {name} holds {x.dtype}, where GPT needs floats.")
        weights[name] = x.T if ".c_" in name else x  # Its blocks hold weights as (in, out).
    return weights
