"""A search's folder: its settings and trials so far, rewritten whole after each trial."""

import math
from pathlib import Path
from typing import Any, Literal

import msgspec

from opwright.errors import ArgumentError
from opwright.files import replacing
from opwright.search.genomes import Genome
from opwright.search.trials import Score, Trial

FILE = "search.json"


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """What the trials depend on."""

    data: str
    flops: int
    steps: int
    batch: int
    seed: int
    evolve: bool


class _Genome(msgspec.Struct):
    genes: list[tuple[str, dict[str, bool | int | float | str]]]
    rate: float


class _Entry(msgspec.Struct):
    genome: _Genome
    flops: int
    loss: float | None
    """JSON has no infinity."""
    accuracy: float


class _Journal(msgspec.Struct):
    format: Literal[1]
    settings: Settings
    trials: list[_Entry]


def write(folder: Path, settings: Settings, trials: list[Trial]) -> None:
    entries = [_Entry(_Genome(**x.genome.to_dict()), x.flops, *x.validation) for x in trials]
    with replacing(folder / FILE) as draft:
        draft.write_bytes(msgspec.json.encode(_Journal(1, settings, entries)))


def read(folder: Path) -> tuple[Settings, list[Trial]]:
    try:
        found = msgspec.json.decode((folder / FILE).read_text("utf-8-sig"), type=_Journal)
    except FileNotFoundError:
        raise ArgumentError(f"{folder} has no search to resume.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ArgumentError(f"{folder / FILE} is not the journal of a search: {error}.") from None

    def trial(x: _Entry) -> Trial:
        genome: Any = msgspec.structs.asdict(x.genome)
        loss = math.inf if x.loss is None else x.loss
        return Trial(Genome.from_dict(genome), x.flops, Score(loss, x.accuracy))

    return found.settings, list(map(trial, found.trials))
