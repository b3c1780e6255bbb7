"""What a solved model keeps from call to call: its checks, and its first values."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

import opwright as ow
from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError, refusal
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import FlowStep, Free
from opwright.blueprint.format.weights import Start
from opwright.blueprint.shapes.outcomes import Form
from opwright.blueprint.shapes.solver import Solution
from opwright.frontend.tensor.tensor import Tensor
from opwright.ir import dtypes
from opwright.runtime.generator import take_keys


def check_parameters(solution: Solution) -> None:
    for step in solution.flow.steps:
        for edge in step.updated:
            if solution.flow.free.get(edge, Free()).role != "state":
                message = f"Node {step.id!r} updates {edge!r}, which must therefore be state."
                raise BlueprintError("wiring", step.id, message)
    for edge in solution.flow.having("parameter"):
        if not dtypes.is_inexact(dtype := solution.form(edge).dtype):
            raise refusal("dtype", edge, f"A parameter cannot hold {dtype}, as {edge!r} does.")
    kept = {edge for edge, x in solution.flow.free.items() if x.role != "data"}
    for edge in kept:
        _check_start(solution, edge)
        groups = accumulate(edge.split(".")[:-1], lambda a, b: f"{a}.{b}")
        if group := next((x for x in groups if x in kept), None):
            message = f"{group!r} is a weight, so it cannot also hold {edge!r}."
            raise BlueprintError("duplicate", edge, message)
    if (total := kept_size(solution, kept)) > limits.PARAMETERS:
        message = f"The model keeps {total:,} numbers. The limit is {limits.PARAMETERS:,}."
        raise BlueprintError("limit", None, message)


def kept_size(solution: Solution, edges: Iterable[str]) -> int:
    """The numbers in these parameters and states, without their named lengths."""
    shapes = (solution.pattern(edge) or () for edge in edges)
    return sum(math.prod(x for x in shape if isinstance(x, int)) for shape in shapes)


def _check_start(solution: Solution, edge: str) -> None:
    start, dtype = solution.flow.free[edge].start, solution.facts.dtype(edge)
    if dtype is not None and not dtypes.is_inexact(dtype) and start is not None:
        with np.errstate(invalid="ignore"):
            fits = not isinstance(start, str) and np.all(np.array(start).astype(dtype) == start)
        if not fits:
            raise refusal("dtype", edge, f"The start of {edge!r} does not fit {dtype}.")


def starts(solution: Solution) -> dict[str, tuple[Start, FlowStep | None]]:
    """For each parameter and state, how it starts and the first step that has it as a weight."""
    flow, found = solution.live, {}
    users = {x: (step, port) for step in flow.steps[::-1] for port, x in step.weights.items()}
    for edge, free in flow.free.items():
        step, port = users.get(edge, (None, edge.rpartition(".")[2]))
        start = free.start
        if start is None and step and isinstance(step.op, CatalogueEntry) and step.op.weights:
            start = step.op.weights.starts[port]
        if start is None and free.role == "state":
            start = float(port == "running_var")
        if start is None:
            start = "uniform" if len(solution.pattern(edge) or ()) > 1 else float(port != "bias")
        found[edge] = start, step
    return found


def first_values(solution: Solution, edges: Sequence[str]) -> dict[str, Tensor]:
    """As PyTorch's layers start. They are drawn from the stream of `ow.seed`."""
    found, known = {}, starts(solution)
    for edge in edges:
        (shape, dtype), (start, step) = solution.form(edge), known[edge]
        if not isinstance(start, str):
            found[edge] = ow.tensor(np.broadcast_to(start, shape), dtype)
            continue
        # A bias is as small as its layer's weights.
        peers = (solution.pattern(x) or () for x in (step.weights.values() if step else ()))
        matrix: Any = next((x for x in (shape, *peers) if len(x) > 1), (1, *shape))
        fan = math.prod(x for x in matrix[1:] if isinstance(x, int))
        found[edge] = _drawn(start, Form(shape, dtype), 1 / math.sqrt(max(fan, 1)))
    return found


def _drawn(start: str, form: Form, bound: float) -> Tensor:
    """By NumPy, since a search would otherwise compile a kernel for each new shape."""
    generator = np.random.default_rng(take_keys(1).item())
    wide = np.float64 if dtypes.real_of(form.dtype) == dtypes.float64 else np.float32
    if start == "normal":
        return ow.tensor(generator.standard_normal(form.shape, wide), form.dtype)
    return ow.tensor((generator.random(form.shape, wide) * 2 - 1) * bound, form.dtype)
