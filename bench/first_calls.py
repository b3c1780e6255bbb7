"""The first forward and backward pass of `transformers` models, each in a new process."""

import argparse
import gc
import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence

from bench.architectures import ARCHITECTURES, built
from bench.costs import in_new_process
from bench.lengths import DOORS
from bench.report import print_table

_OURS = ("from_torch", "the backend")


def _first_call(name: str, door: str) -> float:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["OPWRIGHT_CACHE_DIR"] + "/inductor"
    eager, inputs = built(name)
    eager(**inputs).loss.backward()  # Loads PyTorch's own parts.
    model = DOORS[door](eager)
    gc.collect()  # The imports leave a full collection due, at a time that is down to chance.
    with warnings.catch_warnings(record=True) as caught:
        started = time.perf_counter()
        model(**inputs).loss.backward()
        seconds = time.perf_counter() - started
    return math.nan if any("runs unfused" in str(x.message) for x in caught) else seconds


def _mean(ratios: Sequence[float]) -> float:
    return statistics.geometric_mean([x for x in ratios if not math.isnan(x)] or [math.nan])


def _rows(names: Sequence[str]) -> Iterator[list[str]]:
    ratios = []
    for name in names:
        peer, cells, found = in_new_process(_first_call, name, "Inductor"), [], []
        for door in _OURS:
            with tempfile.TemporaryDirectory() as cache:
                cold, warm = (in_new_process(_first_call, name, door, cache=cache) for _ in "12")
            cells += [f"{cold:.1f}", f"{peer / cold:.1f}", f"{warm / cold:.2f}"]
            found += [peer / cold, warm / cold]
        ratios.append(found)
        yield [name, f"{peer:.1f}", *("unfused" if x == "nan" else x for x in cells)]
    a, b, c, d = map(_mean, zip(*ratios, strict=True))
    yield ["**Geometric mean**", "", "", f"{a:.1f}", f"{b:.2f}", "", f"{c:.1f}", f"{d:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.first_calls", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    ours = [y for x in _OURS for y in (f"{x}, s", "Sooner", "Warm")]
    print_table(["First call", "Inductor, s", *ours], list(_rows(parser.parse_args().rows)))


if __name__ == "__main__":
    main()
