"""Every row of the benchmark, by its short name."""

from bench import generation, ops, papers, steps, sweep

WORKLOADS = ops.WORKLOADS | steps.WORKLOADS | generation.WORKLOADS
SUITES = {"main": WORKLOADS, "papers": papers.WORKLOADS, "sweep": sweep.WORKLOADS}
EVERY = {name: x for suite in SUITES.values() for name, x in suite.items()}
