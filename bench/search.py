"""Evolution beside random search and hand-made models, on data that none of them has seen.

python -m bench.search DATA [DATA ...] [--seeds 5] [--candidates 60] [--folder KEEP]

DATA is a folder of MNIST's four files, or a text. All three get the same FLOPs for one example, the
same steps and the same validation set. Both searches try the same 20 founders first, four of
which are usual designs. A kept folder lets a run go on where it stopped.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from opwright import search
from opwright.search import Gene, Genome
from opwright.search.genomes import RATES


def _conv(channels: int, taps: int, stride: int) -> Gene:
    return Gene("conv2d", channels=channels, taps=taps, stride=stride, norm=True, activation="relu")


def _hidden(width: int) -> Gene:
    return Gene("hidden", width=width, norm=True, activation="relu")


_FLAT, _LAST, _POOL = Gene("flatten"), Gene("last", count=1), Gene("pool2d", op="max_pool2d")
_BLOCK = [Gene("attention", width=16), Gene("feed_forward", width=128, activation="gelu")]

# The usual designs, each about as large as the budget allows.
IMAGE_DESIGNS = [
    [_FLAT, _hidden(200), _hidden(160)],
    [_conv(8, 5, 2), _conv(16, 3, 2), _FLAT, _hidden(112)],
    [_conv(6, 3, 1), _POOL, _conv(9, 3, 1), _POOL, _FLAT, _hidden(48)],
    [Gene("recurrence", cell="gru", width=34), _LAST],
]
TEXT_DESIGNS = [
    [Gene("embedding", width=24), _FLAT, _hidden(256), _hidden(256)],
    [Gene("embedding", width=24), Gene("recurrence", cell="gru", width=48), _LAST],
    [Gene("embedding", width=24), Gene("recurrence", cell="lstm", width=42), _LAST],
    [
        Gene("embedding", width=24),
        *[Gene("conv1d", width=48, taps=3, activation="relu")] * 2,
        _LAST,
    ],
    [Gene("embedding", width=32), *_BLOCK, Gene("norm", op="layer_norm"), _LAST],
]


def compare(path: Path, seeds: int, candidates: int, folder: Path) -> None:
    is_text = not path.is_dir()
    task = search.Task.from_text(path.read_text("utf-8")) if is_text else search.Task.load(path)
    designs = [Genome(x, rate) for x in (IMAGE_DESIGNS, TEXT_DESIGNS)[is_text] for rate in RATES]
    ways = {
        "Hand-made": {"start": designs, "candidates": len(designs)},
        "Random search": {"evolve": False, "candidates": candidates},
        "Evolution": {"candidates": candidates},
    }
    found: dict[str, list[search.Score]] = {way: [] for way in ways}
    for seed in range(seeds):
        for way, settings in ways.items():
            own = folder / f"{path.stem} {way} {seed}"
            result = search.run(task, seed=seed, folder=own, resume=own.exists(), **settings)
            found[way].append(result.test)
            print(path.name, seed, way, result.test, result.best.genome, file=sys.stderr)
    print(f"\n| {path.name} | Test accuracy, by seed | Mean | Mean loss | Evolution wins |")
    print("| --- | --- | --: | --: | --: |")
    for way, scores in found.items():
        each = ", ".join(f"{100 * x.accuracy:.1f}" for x in scores)
        loss, accuracy = map(statistics.mean, zip(*scores, strict=True))
        wins = sum(x.accuracy > y.accuracy for x, y in zip(found["Evolution"], scores, strict=True))
        tally = "" if way == "Evolution" else f"{wins} of {seeds}"
        print(f"| {way} | {each} | {accuracy:.2%} | {loss:.3f} | {tally} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--candidates", type=int, default=60)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for source in options.data:
            compare(source, options.seeds, options.candidates, options.folder or Path(scratch))
