"""The benchmark's results, as Markdown tables and as a chart."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bench.contenders import PEERS
from bench.workloads import SUITES, TITLES, WORKLOADS

_CONTENDERS = {"opwright": "Opwright", **PEERS}


class Row(NamedTuple):
    """Times are in seconds, by contender."""

    name: str
    title: str
    medians: dict[str, float]
    first_calls: dict[str, float]
    limit: float
    error: float

    @property
    def ratio(self) -> float:
        peers = (time for who, time in self.medians.items() if who in PEERS)
        return min(peers, default=math.nan) / self.medians["opwright"]

    def cells(self) -> list[str]:
        times = [_milliseconds(self.medians.get(who)) for who in _CONTENDERS]
        limit, error = _milliseconds(self.limit), f"{self.error:.0e}"
        return [self.title, f"{self.ratio:.2f}", *times, limit, error]


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.09995 else f"{1e3 * seconds:#.3g}"


def _by_suite(rows: Sequence[Row]) -> dict[str, list[Row]]:
    found = {TITLES[key]: [x for x in rows if x.name in suite] for key, suite in SUITES.items()}
    return {title: members for title, members in found.items() if members}


def print_table(header: list[str], lines: list[list[str]]) -> None:
    print()
    for cells in (header, ["---", *["--:"] * (len(header) - 1)], *lines):
        print(f"| {' | '.join(cells + [''] * (len(header) - len(cells)))} |")


def print_tables(rows: Sequence[Row]) -> None:
    lines = []
    for title, members in _by_suite(rows).items():
        mean = statistics.geometric_mean(row.ratio for row in members)
        lines += [[f"**{title}**", f"**{mean:.2f}**"], *(row.cells() for row in members)]
    names = list(_CONTENDERS.values())
    print_table(["Milliseconds per call", "Ratio", *names, "Limit", "Error"], lines)
    waits = [
        [x.title, *(f"{x.first_calls[n]:.2f}" if n in x.first_calls else "" for n in _CONTENDERS)]
        for x in rows
        if x.name in WORKLOADS
    ]
    if waits:
        print_table(["Seconds for the first call", *names], waits)


class Bar(NamedTuple):
    title: str
    ratio: float
    at_limit: float = math.nan
    """What the ratio would be if Opwright ran at the limit."""


def bars_of(rows: Sequence[Row]) -> dict[str, list[Bar]]:
    return {
        title: [Bar(x.title, x.ratio, x.ratio * x.medians["opwright"] / x.limit) for x in members]
        for title, members in _by_suite(rows).items()
    }


def draw(suites: Mapping[str, Sequence[Bar]], path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(bars) for bars in suites.values()]
    figure = Figure(figsize=(9, 1.5 + 0.18 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(suites), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, bars) in zip(panels, suites.items(), strict=True):
        places = range(len(bars))
        colours = ["tab:blue" if x.ratio >= 1 else "tab:red" for x in bars]
        panel.barh(places, [x.ratio - 1 for x in bars], left=1, color=colours)
        panel.plot([x.at_limit for x in bars], places, "k|", label="At the limit")
        panel.set_yticks(places, [x.title for x in bars], fontsize=8)
        panel.set(xscale="log", xlim=(0.1, 40), ylim=(len(bars) - 0.4, -0.6))
        panel.set_title(title, fontsize=10, loc="left")
        panel.axvline(1, color="black", linewidth=0.8)
    ticks = [0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32]
    panels[0].legend(loc="upper left", fontsize=8)
    panels[-1].set_xticks(ticks, [f"{x}\N{MULTIPLICATION SIGN}" for x in ticks])
    panels[-1].set_xlabel("Opwright's speed beside the fastest peer")
    panels[-1].minorticks_off()
    figure.savefig(path, dpi=100)
