"""Forward plus backward of `transformers` models, under the `opwright` backend and its peers."""

import argparse
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from bench.beside_eager import Outcome, all_agree, compare, report, tensors_in

_VOCABULARY, _BATCH, _LENGTH = 1000, 8, 128
_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT = _SIZES | {"vocab_size": _VOCABULARY}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 64, "use_cache": False}
_LAYERS = {"layers": 2, "attention_heads": 4, "ffn_dim": 768}
_BOTH_WAYS = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in _LAYERS.items()}


def _tokens() -> dict[str, torch.Tensor]:
    ids = torch.randint(_VOCABULARY, (_BATCH, _LENGTH))
    return {"input_ids": ids, "labels": ids}


def _images() -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(_BATCH, 3, 112, 112), "labels": torch.arange(_BATCH) % 2}


def _spectra() -> dict[str, torch.Tensor]:
    return {"input_features": torch.randn(_BATCH, 80, 2 * _LENGTH), "labels": _tokens()["labels"]}


def _waves() -> dict[str, torch.Tensor]:
    return {"input_values": torch.randn(_BATCH, 16_000), "labels": torch.arange(_BATCH) % 2}


class Architecture(NamedTuple):
    model: str
    settings: dict[str, Any]
    inputs: Callable[[], dict[str, torch.Tensor]] = _tokens


ARCHITECTURES = {
    "Llama": Architecture("LlamaForCausalLM", _DECODER),
    "Qwen3": Architecture("Qwen3ForCausalLM", _DECODER),
    "Gemma2": Architecture("Gemma2ForCausalLM", _DECODER),
    "GPT-2": Architecture(
        "GPT2LMHeadModel",
        {"vocab_size": _VOCABULARY, "n_embd": 256, "n_layer": 2, "n_head": 4, "use_cache": False},
    ),
    "BERT": Architecture("BertForMaskedLM", _TEXT),
    "T5": Architecture(
        "T5ForConditionalGeneration",
        {"vocab_size": _VOCABULARY, "d_model": 256, "d_ff": 768, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0, "use_cache": False},
    ),
    "Mixtral": Architecture("MixtralForCausalLM", _DECODER | {"num_local_experts": 4}),
    "Mamba": Architecture(
        "MambaForCausalLM",
        {"vocab_size": _VOCABULARY, "hidden_size": 128, "num_hidden_layers": 1, "use_cache": False},
    ),
    "ViT": Architecture(
        "ViTForImageClassification", _SIZES | {"image_size": 112, "patch_size": 8}, _images
    ),
    "Swin": Architecture(
        "SwinForImageClassification",
        {"image_size": 112, "embed_dim": 64, "depths": [2, 2], "num_heads": [2, 4]},
        _images,
    ),
    "ConvNeXt": Architecture(
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [64, 128], "depths": [2, 2]},
        _images,
    ),
    "ResNet": Architecture(
        "ResNetForImageClassification", {"hidden_sizes": [128, 256], "depths": [2, 2]}, _images
    ),
    "Whisper": Architecture(
        "WhisperForConditionalGeneration",
        _BOTH_WAYS
        | {"vocab_size": _VOCABULARY, "d_model": 256, "max_source_positions": _LENGTH}
        | {"pad_token_id": 0, "decoder_start_token_id": 1, "use_cache": False},
        _spectra,
    ),
    "Wav2Vec2": Architecture(
        "Wav2Vec2ForSequenceClassification", _SIZES | {"conv_dim": [64] * 7}, _waves
    ),
}
HELD_OUT = {
    "GPT-NeoX": Architecture("GPTNeoXForCausalLM", _TEXT | {"use_cache": False}),
    "DeBERTa": Architecture("DebertaV2ForMaskedLM", _TEXT | {"relative_attention": True}),
    "BART": Architecture(
        "BartForConditionalGeneration",
        _BOTH_WAYS | {"vocab_size": _VOCABULARY, "d_model": 256, "use_cache": False},
    ),
    "PoolFormer": Architecture("PoolFormerForImageClassification", {"depths": [1] * 4}, _images),
    "SegFormer": Architecture("SegformerForImageClassification", {"depths": [1] * 4}, _images),
    "RegNet": Architecture(
        "RegNetForImageClassification", {"hidden_sizes": [128, 192], "depths": [2, 2]}, _images
    ),
}
"""Nothing was tuned on these. One that gets profiled moves to the others."""
SUITES = {"models": ARCHITECTURES, "held-out": HELD_OUT}


def built(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """In `eval` mode, so that no dropout stands between the two sides' gradients."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    architecture = (ARCHITECTURES | HELD_OUT)[name]
    kind, inputs = getattr(transformers, architecture.model), architecture.inputs()
    return kind(kind.config_class(**architecture.settings)).eval(), inputs


def measure(name: str, rounds: int, with_inductor: bool) -> Outcome:
    eager, inputs = built(name)

    def step(model: Any) -> list[torch.Tensor]:
        model.zero_grad()
        model(**inputs).loss.backward()
        return tensors_in([x.grad for x in model.parameters()])

    return compare(eager, step, rounds, with_inductor)


def outcomes(names: Iterable[str], rounds: int, with_inductor: bool) -> dict[str, Outcome | str]:
    return report((x, partial(measure, x, rounds, with_inductor)) for x in names)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.architectures", description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ARCHITECTURES | HELD_OUT, default=ARCHITECTURES
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--inductor", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    sys.exit(not all_agree(outcomes(options.rows, options.rounds, options.inductor)))


if __name__ == "__main__":
    main()
