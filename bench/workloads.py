"""Every row of the benchmark, by its short name."""

from bench import generation, ops, steps

WORKLOADS = ops.WORKLOADS | steps.WORKLOADS | generation.WORKLOADS
