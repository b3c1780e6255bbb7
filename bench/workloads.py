"""Every row of the benchmark, by its short name."""

from bench import generation, ops, papers, steps, sweep

WORKLOADS = ops.WORKLOADS | steps.WORKLOADS | generation.WORKLOADS
SUITES = {
    "main": WORKLOADS | steps.WITHOUT_JIT,
    "papers": papers.WORKLOADS,
    "sweep": sweep.WORKLOADS,
}
TITLES = {"main": "Main workloads", "papers": "Ops from papers", "sweep": "Shapes and layouts"}
EVERY = {name: x for suite in SUITES.values() for name, x in suite.items()}
