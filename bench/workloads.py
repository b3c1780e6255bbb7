"""Every row of the benchmark, by its short name."""

from bench import generation, layers, ops, papers, steps, sweep, variants

WORKLOADS = ops.WORKLOADS | steps.WORKLOADS | generation.WORKLOADS
SUITES = {
    "main": WORKLOADS | steps.WITHOUT_JIT,
    "papers": papers.WORKLOADS,
    "variants": variants.WORKLOADS,
    "layers": layers.WORKLOADS,
    "sweep": sweep.WORKLOADS,
}
TITLES = {
    "main": "Main workloads",
    "papers": "Ops from papers",
    "variants": "Attention variants and the like",
    "layers": "Convolutions, recurrences and experts",
    "sweep": "Shapes and layouts",
}
EVERY = {name: x for suite in SUITES.values() for name, x in suite.items()}
