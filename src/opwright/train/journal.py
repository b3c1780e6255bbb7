"""The folder of a run: its checkpoint and its log. Only the first process touches it."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import opwright as ow
from opwright.errors import ArgumentError
from opwright.files import remove_drafts, replacing

CHECKPOINT, LOG, PLOT = "checkpoint.safetensors", "log.jsonl", "loss.png"
FORMAT = 1
_KEYS = {
    "format",
    "step",
    "seed",
    "accumulate",
    "best",
    "notes",
    "model",
    "optimizer",
    "loader",
    "scaler",
}

Record = dict[str, Any]


def read_checkpoint(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / CHECKPOINT).exists():
        return None
    state = ow.load(path)
    if isinstance(state, dict) and state.get("format", FORMAT) != FORMAT:
        raise ArgumentError(
            f"{path} has format {state['format']}, and this release reads {FORMAT}."
        )
    if not isinstance(state, dict) or not state.keys() >= _KEYS:
        raise ArgumentError(f"{path} is not a Trainer's checkpoint.")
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
        if step == 0 and self._log.exists():
            self._log.replace(self._log.with_suffix(".old.jsonl"))
        records = [x for x in self._records() if x["step"] <= step]
        with replacing(self._log) as draft:
            draft.write_text("".join(map(_line, records)), encoding="utf-8")
        return records

    def _records(self) -> Iterator[Record]:
        for line in self._log.read_bytes().splitlines() if self._log.exists() else ():
            try:
                record = json.loads(line)
            except ValueError:  # A kill can leave half a line.
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record

    def append(self, record: Record) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(_line(record))

    def save(self, state: dict[str, Any]) -> None:
        ow.save({"format": FORMAT} | state, self.checkpoint)


def _line(record: Record) -> str:
    """JSON has no NaN, so a metric that is not finite is null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None)) + "\n"
