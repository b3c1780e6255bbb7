"""What changing lengths and new processes cost a PyTorch model. It needs `transformers`."""

import argparse
import gc
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

import opwright as ow
from bench import rounds
from bench.costs import in_new_process
from bench.report import print_table

_BATCHES, _EARLY = 200, 10
DOORS: dict[str, Callable[[Any], Any]] = {
    "from_torch": ow.from_torch,
    "the backend": lambda model: torch.compile(model, backend="opwright"),
    "Inductor": torch.compile,
}


def _encoder_step(door: str) -> Callable[[int], None]:
    """Forward plus backward, at a length."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    encoder(torch.randn(1, 2, 256)).sum().backward()  # Loads PyTorch's own parts.
    model = DOORS[door](encoder)
    return lambda length: model(torch.randn(8, length, 256)).sum().backward()


def _new_length() -> float:
    """In steady calls at that same length."""
    step, ratios = _encoder_step("from_torch"), []
    for length in random.Random(0).sample(range(33, 129), 43):
        first = rounds.seconds(step, length)
        ratios.append(first / statistics.median(rounds.seconds(step, length) for _ in range(3)))
    return statistics.median(ratios[3:])


def _first_call(door: str) -> float:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["OPWRIGHT_CACHE_DIR"] + "/inductor"
    step = _encoder_step(door)
    gc.collect()  # The imports leave a full collection due, at a time that is down to chance.
    return rounds.seconds(step, 64)


def _batches(door: str) -> list[float]:
    """All seconds, those after the first batches, and eager's for those, taken in turns."""
    import transformers

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["OPWRIGHT_CACHE_DIR"] + "/inductor"
    eager = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    model, rng, times = DOORS[door](eager), random.Random(0), []
    for _ in range(_BATCHES):
        length = rng.randint(8, 128)
        ids = torch.randint(1000, 20_000, (8, length))
        kept = torch.tensor([length, *(rng.randint(4, length) for _ in range(7))])
        mask = (torch.arange(length) < kept[:, None]).long()
        with torch.no_grad():
            times.append([rounds.seconds(x, ids, mask) for x in (model, eager)])
    ours, theirs = zip(*times, strict=True)
    return [sum(ours), sum(ours[_EARLY:]), sum(theirs[_EARLY:])]


def _rows() -> Iterator[list[str]]:
    yield ["A new length for the encoder, in steady calls", f"{in_new_process(_new_length):.2f}"]
    for door in DOORS:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (in_new_process(_first_call, door, cache=cache) for _ in range(2))
        yield [
            f"Its first call under {door}: empty cache, then warm",
            f"{cold:.1f} s, {warm:.1f} s",
        ]
    for door in DOORS:
        total, later, eager = in_new_process(_batches, door)
        text = f"{total:.1f} s; {later:.1f} s, and eager {eager:.1f} s"
        yield [f"MiniLM under {door}: {_BATCHES} batches; all but the first {_EARLY}", text]


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.lengths", description=__doc__).parse_args()
    print_table(["Cost", "Measured"], list(_rows()))


if __name__ == "__main__":
    main()
