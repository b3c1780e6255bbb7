"""Prints what gradient checkpointing and mixed precision do to a GPT step's memory and time.

python tools/measure_training.py
"""

import statistics
import timeit
from collections.abc import Callable

import opwright as ow
from opwright.gpt import GPT, GPTConfig

CONFIG = GPTConfig(vocab_size=65, context=256, layers=6, heads=6, width=384)
BATCH = 8
ROUNDS = 5


def backward_pass(compiled: bool, recomputes: bool, narrow: bool) -> Callable[[], None]:
    model = GPT(CONFIG, gradient_checkpointing=recomputes)
    ids = ow.randint(CONFIG.vocab_size, size=(BATCH, CONFIG.context))

    def run() -> None:
        with ow.autocast(enabled=narrow):
            loss = ow.cross_entropy(model(ids), ids)
        loss.backward()

    step = ow.jit(run) if compiled else run
    return lambda: step() or model.zero_grad()


def main() -> None:
    options = {
        "Plain": (False, False),
        "Checkpointed blocks": (True, False),
        "bfloat16": (False, True),
    }
    runs = {
        (name, x): backward_pass(x, *flags)
        for name, flags in options.items()
        for x in (True, False)
    }
    peaks = {}
    for key, run in runs.items():
        with ow.profile() as profile:
            run()
        peaks[key] = profile.peak_bytes
    rounds = [
        {key: timeit.timeit(run, number=1) for key, run in runs.items()} for _ in range(ROUNDS)
    ]
    print("| | Peak under `jit` | Time | Peak when eager | Time |\n| --- | --: | --: | --: | --: |")
    for name in options:
        cells = [
            f"{peaks[name, x] / 1e6:.0f} MB | {statistics.median(r[name, x] for r in rounds):.2f} s"
            for x in (True, False)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
