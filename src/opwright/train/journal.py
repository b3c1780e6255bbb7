"""The folder of a run: its checkpoint and its log. Only the first process touches it."""

import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

import opwright as ow
from opwright import storage
from opwright.errors import ArgumentError
from opwright.files import remove_drafts, replacing

CHECKPOINT, LOG, PLOT = "checkpoint.safetensors", "log.jsonl", "loss.png"
FORMAT = 1

Record = dict[str, Any]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Best(msgspec.Struct, forbid_unknown_fields=True):
    loss: float
    step: _Count
    checks_since: _Count
    weights: dict[str, ow.Tensor] | None


class _Checkpoint(msgspec.Struct):
    format: int
    step: _Count
    seed: Annotated[int, msgspec.Meta(ge=0)]
    accumulate: _Count
    best: _Best
    notes: Any
    model: dict[str, ow.Tensor]
    optimizer: dict[Any, Any]
    loader: dict[Any, Any]
    scaler: dict[Any, Any]
    settings: dict[Any, Any] = {}


class _Scores(msgspec.Struct):
    loss: float


class _Line(_Scores):
    step: _Count
    validation: _Scores = msgspec.field(default_factory=lambda: _Scores(0))


def converted(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:  # Older releases do not make it a ValueError.
        raise ValueError(str(error)) from None


def read_checkpoint(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / CHECKPOINT).exists():
        return None
    state: dict[str, Any] = ow.load(path)
    with storage.reading(path, "is not a Trainer's checkpoint"):
        if isinstance(state, dict) and state.get("format", FORMAT) != FORMAT:
            raise ArgumentError(
                f"{path} has format {state['format']}, and this release reads {FORMAT}."
            )
        converted(state, _Checkpoint)
    return state


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoint, self._log = folder, folder / CHECKPOINT, folder / LOG

    def saved_state(self, resume: bool) -> dict[str, Any] | None:
        """Fails now, and not hours later, if the folder cannot be used."""
        if self.checkpoint.exists() and not resume:
            raise ArgumentError(
                f"{self.folder} already holds a checkpoint. Resume it, or choose another folder."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.folder).close()
        return read_checkpoint(self.folder)

    def rewind(self, step: int) -> list[Record]:
        """Cuts the log back to a checkpoint's step, since the later ones will be taken again."""
        for name in (CHECKPOINT, LOG, PLOT):
            remove_drafts(self.folder / name)
        if step == 0 and self._log.exists() and self._log.stat().st_size:
            self._log.replace(self._log.with_suffix(".old.jsonl"))
        records = [x for x in self._records() if x["step"] <= step]
        with replacing(self._log) as draft:
            draft.write_text("".join(map(_line, records)), encoding="utf-8")
        return records

    def _records(self) -> Iterator[Record]:
        lines = self._log.read_bytes().splitlines(keepends=True) if self._log.exists() else []
        dropped = []
        for number, line in enumerate(lines, 1):
            try:
                converted(record := json.loads(line), _Line)
            except (ValueError, RecursionError):
                # A kill or a full disk can leave half a line at the end.
                dropped += [number] if line.endswith(b"\n") and line.strip() else []
            else:
                yield record
        if dropped:
            warnings.warn(
                f"{self._log} loses {len(dropped)} lines, from line {dropped[0]} on, that are not "
                "JSON objects with a whole step and a loss.",
                stacklevel=1,
            )

    def append(self, record: Record) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(_line(record))

    def save(self, state: dict[str, Any]) -> None:
        ow.save({"format": FORMAT} | state, self.checkpoint)


def _line(record: Record) -> str:
    """JSON has no NaN, so a metric that is not finite is null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None)) + "\n"
