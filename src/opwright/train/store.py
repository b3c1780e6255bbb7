"""A trained model on disk: one safetensors file, laid out as `docs/reference/command.md` says."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import safetensors
import safetensors.numpy

from opwright.errors import ArgumentError, Error
from opwright.gpt import GPT, GPTConfig
from opwright.train.text import Alphabet

FILE_NAME = "model.safetensors"
FORMAT = 1


def prepare(folder: Path) -> None:
    """Fails now, and not after the training, if a model cannot be saved in `folder`."""
    if (folder / FILE_NAME).exists():
        raise ArgumentError(f"{folder} already holds a model. Choose another folder, or remove it.")
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def save(folder: Path, model: GPT, alphabet: Alphabet) -> Path:
    facts = {"format": FORMAT, "config": asdict(model.config), "characters": alphabet.characters}
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, FILE_NAME)
        draft.write_bytes(safetensors.numpy.save(arrays, {"opwright": json.dumps(facts)}))
        return draft.replace(folder / FILE_NAME)


def load(folder: Path) -> tuple[GPT, Alphabet]:
    path = folder / FILE_NAME
    if not path.is_file():
        raise ArgumentError(f"{folder} holds no {FILE_NAME}. Make one with `opwright train`.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            facts = json.loads(file.metadata()["opwright"])
            if facts["format"] != FORMAT:
                raise ArgumentError(
                    f"it has format {facts['format']}, and this release reads {FORMAT}"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        config, alphabet = GPTConfig(**facts["config"]), Alphabet(facts["characters"])
        # Checked before the model is built, so that a damaged size cannot ask for all memory.
        needed = config.width * (len(alphabet) + config.context + 12 * config.width * config.layers)
        if len(alphabet) != config.vocab_size or needed > sum(x.size for x in arrays.values()):
            raise ArgumentError("its sizes do not match its contents")
        model = GPT(config)
        model.load_state_dict(arrays)
    except Error as error:
        raise ArgumentError(f"Cannot load {path}: {error.message}") from None
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ArgumentError(f"{path} is damaged, or not from `opwright train`: {error}") from None
    return model, alphabet
