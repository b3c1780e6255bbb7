"""`opwright search`."""

import sys
import time
from pathlib import Path
from typing import Any

import msgspec

from opwright import search
from opwright.cli.text import pieces_of
from opwright.errors import ArgumentError, MissingExtraError
from opwright.search import journal, running
from opwright.search.evolution import ranked

_TABLES = (".csv", ".tsv", ".npy", ".xlsx", ".parquet")


def run(data: Path, out: Path, candidates: int, given: dict[str, Any], resume: bool) -> None:
    """`given` has the settings that were typed. A resumed search keeps its own for the rest."""
    if data.is_dir() or data.suffix.lower() == ".npz":
        task = search.Task.load(data)
    elif data.suffix.lower() in _TABLES:
        raise ArgumentError(
            f"{data} would be read as running text. Save a table's columns with "
            "numpy.savez(path, inputs=..., labels=...), and pass that .npz file."
        )
    else:
        task = search.Task.from_text("".join(pieces_of(data)))
        print("The task is to predict the text's next character.", file=sys.stderr)
    print(task, file=sys.stderr)
    if resume:
        given = msgspec.structs.asdict(journal.read(out.expanduser())[0]) | given
        del given["data"]
    started, done = time.perf_counter(), 0

    def show(trials: list[search.Trial]) -> None:
        nonlocal done
        done += 1
        left = (time.perf_counter() - started) / done * (candidates - len(trials))
        mark = "*" if ranked(trials)[0] is trials[-1] else " "
        place = f"{len(trials):{len(str(candidates))}}/{candidates} {left:4.0f} s left"
        print(f"{place} {mark} {_described(trials[-1])}", file=sys.stderr)

    result = search.run(
        task, candidates=candidates, folder=out, resume=resume, progress=show, **given
    )
    reasons = ", ".join(f"{count:,} {why}" for why, count in result.rejected.items())
    print(f"Rejected without compiling: {reasons or 'none'}.", file=sys.stderr)
    try:
        result.plot(out / running.PLOT)
    except MissingExtraError as error:
        print(error.message, file=sys.stderr)
    print(f"best {_described(result.best)}")
    print(f"test loss {result.test.loss:.4f}, accuracy {result.test.accuracy:.2%}")


def _described(trial: search.Trial) -> str:
    loss, accuracy = trial.validation
    return f"loss {loss:.4f} {accuracy:6.1%} {trial.flops:9,} FLOPs  {trial.genome}"
