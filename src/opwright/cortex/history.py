"""Inside `jit`, a derivative sees no history from before the call. It refuses if that matters."""

import math
from collections.abc import Callable
from contextvars import ContextVar

from opwright.autodiff.reverse import varying
from opwright.errors import GradientError
from opwright.frontend.tensor import tape
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.state import StatefulTrace, tracks_gradient
from opwright.ir.graph import ordered
from opwright.runtime.context import recording_gradients

ARGUMENTS: ContextVar[list[Tensor] | None] = ContextVar("arguments", default=None)
"""The tensors that the running `jit[f]` was given, which are its program's first inputs."""


def demand_independence(trace: StatefulTrace, y: Tensor, variables: list[Tensor]) -> None:
    """On this call and on each later one, no other input of `y` may stem from a variable."""
    with recording_gradients(True):
        result = trace.read(y)
    own, nodes = {id(trace.stand_in(x)) for x in variables}, ordered([result])
    inputs = {n: _reader(trace, n) for n in range(len(trace.slots))}
    targets = [n for n in inputs if id(trace.slots[n].stand_in) in own]
    used = [
        n
        for n in inputs
        if tracks_gradient(trace.slots[n].first_value)
        and result in varying(nodes, {trace.inputs[n]})
    ]

    def are_related() -> bool:
        return _any_stems_from({n: inputs[n]() for n in used}, {n: inputs[n]() for n in targets})

    if are_related():
        raise GradientError(
            "In a compiled function, this derivative would miss a part: the result uses a tensor "
            "from outside that is the variable under another name, or was computed from it. "
            "Compute that tensor inside the function, or .detach[] it."
        )
    trace.guard(are_related, are_related)


def _reader(trace: StatefulTrace, position: int) -> Callable[[], Tensor]:
    if trace.slots[position].source is None and ARGUMENTS.get() is not None:
        return lambda: (ARGUMENTS.get() or [])[position]
    tensor = trace.slots[position].first_value
    return lambda: tensor


def _any_stems_from(tensors: dict[int, Tensor], variables: dict[int, Tensor]) -> bool:
    """Both are by position among the inputs, where a variable does not count as its own source."""
    goals: dict[tape.Edge | None, list[int]] = {}
    for n, x in variables.items():
        if edge := _edge_of_base(x):
            goals.setdefault(edge, []).append(n)
    pending = []
    for m, x in tensors.items():
        pending.append(edge := _edge_of_base(x))
        if any(m != n and _overlap(x, variables[n]) for n in goals.get(edge, ())):
            return True
    # What is older than every variable cannot stem from one, so a long history is not walked.
    oldest = min((getattr(x.entry, "serial", -1) for x in goals if x), default=math.inf)
    seen = set()
    while pending:
        entry = (edge := pending.pop()) and edge.entry
        if isinstance(entry, tape.Entry) and entry.serial > oldest and entry not in seen:
            if any(x in goals for x in entry.edges):
                return True
            seen.add(entry)
            pending += entry.edges
    return False


def _edge_of_base(x: Tensor) -> tape.Edge | None:
    return tape.edge_of(x if x._base is None else x._base) if tracks_gradient(x) else None


def _overlap(a: Tensor, b: Tensor) -> bool:
    return bool(a._span[0] < b._span[1] and b._span[0] < a._span[1])
