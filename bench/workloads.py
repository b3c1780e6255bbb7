"""Every row of the benchmark, by its short name."""

from bench import ops, steps

WORKLOADS = ops.WORKLOADS | steps.WORKLOADS
