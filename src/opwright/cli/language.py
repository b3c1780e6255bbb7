"""Training a GPT on a text, and printing what it writes."""

import math
import sys
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import data, distributed, optim, storage
from opwright.cli.text import mapped_tokens, pieces_of, rereadable
from opwright.errors import ArgumentError
from opwright.files import remove_drafts, scratch_beside
from opwright.gpt import GPT, BPETokenizer, CharTokenizer, GPTConfig, Tokenizer
from opwright.gpt.folders import FILE_NAME, check_sizes
from opwright.train import Trainer
from opwright.train.journal import CHECKPOINT, converted, read_checkpoint

_TOKENS = "tokens"
_WARM_UP_STEPS = 100
_FINAL_RATE = 0.1
_VALIDATION_SHARE = 0.1
_MOST_VALIDATION_TOKENS = 1 << 18
_FREE_ON_RESUME = (
    "steps",
    "batch",
    "patience",
    "validate_every",
    "checkpoint_every",
    "gradient_checkpointing",
)
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `opwright train`."""

    steps: _Count = 2000
    batch: _Count = 12
    accumulate: _Count = 1
    lr: float = 1e-3
    seed: int = 0
    layers: int = GPTConfig.layers
    heads: int = GPTConfig.heads
    width: int = GPTConfig.width
    context: int = GPTConfig.context
    dropout: float = GPTConfig.dropout
    bpe: int | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    gradient_checkpointing: bool = False
    patience: int | None = None
    validate_every: int = 500
    checkpoint_every: int | None = None

    def config(self, vocab_size: int) -> GPTConfig:
        shared = {x.name: getattr(self, x.name) for x in fields(GPTConfig) if hasattr(self, x.name)}
        return GPTConfig(vocab_size=vocab_size, **shared)

    def rate_factor(self, step: int) -> float:
        """A linear warm-up, then half a cosine down to a tenth."""
        warm_up = min(_WARM_UP_STEPS, self.steps // 10)
        if step < warm_up:
            return (step + 1) / warm_up
        progress = (step - warm_up) / (self.steps - warm_up)
        return _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2


def make_optimizer(model: GPT, lr: float) -> optim.AdamW:
    """Only matrices decay: a norm's gain should not be pulled toward zero."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return optim.AdamW(groups, lr=lr, betas=(0.9, 0.99))


def split(tokens: NDArray[Any], recipe: Recipe) -> tuple[data.DataLoader, data.DataLoader]:
    """Every window of the first 90% for training, and spaced ones of the rest for validation."""
    context, cut = recipe.context, int(len(tokens) * (1 - _VALIDATION_SHARE))
    if (held_out := len(tokens) - cut) <= context:
        raise ArgumentError(
            f"The text has {len(tokens)} {'tokens' if recipe.bpe else 'characters'}, but a context "
            f"of {context} needs at least {round(context / _VALIDATION_SHARE) + 1}, since a tenth "
            "is kept for validation."
        )
    training = data.TokenDataset(tokens[:cut], context, stride=1)
    stride = context * math.ceil(held_out / _MOST_VALIDATION_TOKENS)
    return (
        data.DataLoader(training, recipe.batch, shuffle=True, seed=recipe.seed),
        data.DataLoader(data.TokenDataset(tokens[cut:], context, stride=stride), recipe.batch),
    )


def fit(
    model: GPT,
    training: data.DataLoader,
    validation: data.DataLoader,
    recipe: Recipe,
    before_checkpoint: Callable[[], object] | None = None,
    **saving: Any,
) -> float:
    """Returns the validation loss."""
    count = sum(x.size for x in model.parameters())
    _tell(f"{count:,} parameters, {len(training.dataset):,} windows of text")
    optimizer = make_optimizer(model, recipe.lr)
    trainer = Trainer(
        model,
        optimizer,
        ow.cross_entropy,
        scheduler=optim.lr_scheduler.LambdaLR(optimizer, recipe.rate_factor),
        max_grad_norm=1.0,
        precision=recipe.precision,
    )
    trainer._before_checkpoint = before_checkpoint
    names = ("steps", "accumulate", "validate_every", "patience", "checkpoint_every")
    trainer.fit(training, validation, **{x: getattr(recipe, x) for x in names}, **saving)
    return trainer.evaluate(validation)["loss"]


def train(text: Path, out: Path, options: dict[str, Any], resume: bool, device: str) -> float:
    """`options` are those that the user gave. Returns the validation loss."""
    ow.zeros(0, device=device)  # A missing GPU should be named before a long text is read.
    out = out.expanduser()
    earlier = distributed.on_first(lambda: _earlier_notes(out, resume))
    recipe = _resumed(earlier["recipe"], options, out) if earlier else Recipe(**options)
    if resume and not earlier:
        _tell(f"{out} holds no checkpoint yet, so this starts from the beginning")
    recipe.config(1)  # Bad sizes should fail before a long text is read.
    out.mkdir(parents=True, exist_ok=True)
    # Not in the system's temporary folder, which may be held in memory.
    with scratch_beside(out / _TOKENS) as scratch:
        text = rereadable(text, scratch)
        tokenizer = _tokenizer(text, recipe)
        tokens = mapped_tokens(pieces_of(text), tokenizer, scratch)
    notes = {
        "recipe": asdict(recipe),
        "tokenizer": tokenizer.to_dict(),
        "text": zlib.crc32(tokens.data),
    }
    if any(other != notes["text"] for other in distributed.gather(notes["text"])):
        raise ArgumentError("The job's processes were given different texts.")
    if earlier and any(earlier[x] != notes[x] for x in ("text", "tokenizer")):
        raise ArgumentError(f"Cannot resume from {out}: it was trained on another text.")
    loaders = split(tokens, recipe)
    ow.seed(recipe.seed)
    model = GPT(
        recipe.config(tokenizer.vocab_size), gradient_checkpointing=recipe.gradient_checkpointing
    )
    save = partial(model.to(device).save_pretrained, out, tokenizer)
    # The model of an earlier finish must keep up with the checkpoints, even if this run is killed.
    refresh = save if (out / FILE_NAME).exists() else None
    loss = fit(model, *loaders, recipe, refresh, folder=out, resume=resume, notes=notes)
    _tell(f"Saved {distributed.on_first(lambda: str(save()))}")
    return loss


def _tokenizer(text: Path, recipe: Recipe) -> Tokenizer:
    pieces = pieces_of(text)
    return BPETokenizer.train(pieces, recipe.bpe) if recipe.bpe else CharTokenizer.train(pieces)


def _earlier_notes(out: Path, resume: bool) -> dict[str, Any] | None:
    checkpoint = read_checkpoint(out)
    if (out / FILE_NAME).exists() and not (resume and checkpoint):
        raise ArgumentError(f"{out} already holds a model. Choose another folder, or remove it.")
    if checkpoint and not resume:
        raise ArgumentError(
            f"{out} holds an unfinished run. Add --resume, or choose another folder."
        )
    remove_drafts(out / _TOKENS)
    remove_drafts(out / FILE_NAME)
    return checkpoint and _notes_of(checkpoint, out)


def _notes_of(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    notes = checkpoint["notes"]
    if not isinstance(notes, dict) or notes.keys() != {"recipe", "tokenizer", "text"}:
        raise ArgumentError(f"The checkpoint in {folder} is not from `opwright train`.")
    with storage.reading(folder / CHECKPOINT):
        recipe = converted(notes["recipe"], Recipe)
        vocab_size = Tokenizer.from_dict(notes["tokenizer"]).vocab_size
        check_sizes(recipe.config(vocab_size), checkpoint["model"])
    return notes | {"recipe": asdict(recipe)}


def _resumed(saved: dict[str, Any], options: dict[str, Any], out: Path) -> Recipe:
    for name, value in options.items():
        if name not in _FREE_ON_RESUME and value != saved[name]:
            raise ArgumentError(
                f"Cannot resume from {out} with --{name} {value}: it has {saved[name]}."
            )
    return Recipe(**saved | options)


def load(source: str) -> tuple[GPT, Tokenizer]:
    """A finished model, or the latest checkpoint of a run that has not finished."""
    folder = Path(source).expanduser()
    checkpoint = _unfinished(folder) if (folder / FILE_NAME).exists() else read_checkpoint(folder)
    if not checkpoint:
        return GPT.from_pretrained(source), Tokenizer.from_pretrained(source)
    notes = _notes_of(checkpoint, folder)
    tokenizer = Tokenizer.from_dict(notes["tokenizer"])
    model = GPT(Recipe(**notes["recipe"]).config(tokenizer.vocab_size))
    with storage.reading(folder / CHECKPOINT):
        model.load_state_dict(checkpoint["model"])
    _tell(f"The run is not finished. Using its checkpoint of step {checkpoint['step']}")
    return model.eval(), tokenizer


def _unfinished(folder: Path) -> dict[str, Any] | None:
    """The checkpoint, if it is of a run that went on after it had written its model."""
    try:
        if not (checkpoint := read_checkpoint(folder)):
            return None
        recipe = Recipe(**_notes_of(checkpoint, folder)["recipe"])
    except (ow.Error, OSError) as error:
        _tell(f"Using {folder / FILE_NAME}. {getattr(error, 'message', error)}")
        return None
    has_patience = checkpoint["best"]["checks_since"] < (recipe.patience or math.inf)
    return checkpoint if checkpoint["step"] < recipe.steps and has_patience else None


def write(
    model: GPT, tokenizer: Tokenizer, prompt: str | None, count: int, **sampling: Any
) -> None:
    """Prints the prompt, and then each token as it comes."""
    stop = tokenizer.end_of_text
    if prompt is None:
        characters = tokenizer.characters if isinstance(tokenizer, CharTokenizer) else "\n"
        prompt = "" if stop is not None else "\n" if "\n" in characters else characters[0]
    ids = tokenizer.encode(prompt) if prompt or stop is None else np.array([stop])
    tokens = model.stream(ids, count, stop=stop, **sampling)
    print(prompt, end="", flush=True)
    for piece in tokenizer.stream(token for token in tokens if token != stop):
        print(piece, end="", flush=True)
    print()


def _tell(text: str) -> None:
    if distributed.get_rank() == 0:
        print(text, file=sys.stderr)
