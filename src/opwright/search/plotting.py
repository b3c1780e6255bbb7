"""A picture of a search."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from opwright.extras import extra
from opwright.files import replacing
from opwright.search.evolution import ranked
from opwright.search.trials import Trial


def plot(trials: Sequence[Trial], path: Path) -> None:
    figure = extra("matplotlib.figure", "plot", "A plot").Figure((10, 4), layout="constrained")
    by_cost, by_count = figure.subplots(1, 2, sharey=True)
    flops, accuracies = np.array([(x.flops, x.validation.accuracy) for x in trials]).T
    order, best = np.argsort(flops), ranked(trials)[0]
    by_cost.plot(flops, accuracies, ".", color="silver", label="candidates")
    front = np.maximum.accumulate(accuracies[order])
    by_cost.step(flops[order], front, where="post", label="most accurate within a cost")
    by_cost.plot(best.flops, best.validation.accuracy, "*", markersize=12, label="least loss")
    by_cost.set(xlabel="FLOPs for one example", ylabel="validation accuracy", xscale="log")

    counts, leaders = range(1, len(trials) + 1), accumulate(trials, lambda *x: ranked(x)[0])
    by_count.plot(counts, accuracies, ".", color="silver")
    leading = [x.validation.accuracy for x in leaders]
    by_count.step(counts, leading, where="post", label="least loss so far")
    by_count.set(xlabel="candidates tried")
    # The few that learned nothing would flatten the rest.
    low, high = np.quantile(accuracies, 0.1), accuracies.max()
    by_count.set_ylim(low - 0.01, high + 0.01)
    for axes in (by_cost, by_count):
        axes.legend(loc="lower right")
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:] or "png")
