"""A model as flat data: steps, and the named edges between them.

The builder and the JSON reader both make one of these, and everything else reads it.
"""

from __future__ import annotations

import heapq
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError, refusal, shown
from opwright.blueprint.format import options, sizes
from opwright.blueprint.format.entries import CatalogueEntry, entries
from opwright.blueprint.format.weights import Start
from opwright.ir.dtypes import DType, as_dtype

Role: TypeAlias = Literal["data", "parameter", "state"]
Pattern: TypeAlias = tuple[int | str | None, ...]
"""For each axis, a length, a name, or None to leave it open."""


def pattern_of(shape: Any, owner: str | None) -> Pattern:
    def length(x: Any) -> int | str | None:
        if x is None or (isinstance(x, str) and re.fullmatch(r"[^\W\d]\w{0,99}", x)):
            return x
        if hasattr(x, "__index__") and not isinstance(x, bool) and operator.index(x) >= 0:
            return operator.index(x)
        raise refusal(
            "shape",
            owner,
            f"The shape of {owner!r} has {shown(x)}. A length is a whole number from 0 up, a "
            "name such as 'batch', or nothing.",
        )

    if not isinstance(shape, list | tuple):
        raise refusal("shape", owner, f"The shape of {owner!r} is {shown(shape)}, not a list.")
    if len(shape) > limits.AXES:
        raise BlueprintError("limit", owner, f"{owner!r} has more than {limits.AXES} axes.")
    return tuple(map(length, shape))


class Number(NamedTuple):
    """A constant among the inputs of an op that takes any number of them."""

    value: Any


Wired: TypeAlias = str | tuple[str | Number, ...]


@dataclass(frozen=True, eq=False)
class Foreign:
    """An op that only a backend's own function can compute."""

    name: str
    ports: tuple[str, ...]
    """The function's arguments, in order."""
    weights: tuple[str, ...]
    untrained: tuple[str, ...]
    """The function gets copies of these, and may update them."""
    results: int
    layer: Any


@dataclass(frozen=True, eq=False)
class FlowStep:
    id: str
    op: CatalogueEntry | Foreign
    inputs: dict[str, Wired]
    options: dict[str, Any]
    outputs: dict[int, str]
    """The edges of the results that have one."""
    spelling: str
    """The op's name as it was written."""
    is_single: bool = False
    """Something uses its result without saying which one."""
    scopes: tuple[str, ...] = ("",)
    """The prefixes of the models around it, the innermost first. They name its sizes."""
    sizes: Mapping[str, str] = field(default_factory=dict)
    """For each name in its options, the size that it means. `with_sizes` finds them."""
    within: str | None = None
    """The id of the scan whose body it is in."""

    @staticmethod
    def copy_of(node: str, source: str, edge: str) -> FlowStep:
        return FlowStep(node, entries()["clone"], {"x": source}, {}, {0: edge}, "clone")

    @cached_property
    def edges(self) -> list[str]:
        wired = (y for x in self.inputs.values() for y in ([x] if isinstance(x, str) else x))
        return [x for x in wired if isinstance(x, str)]

    @property
    def formulas(self) -> list[str]:
        op = self.op
        return options.formulas(op, self.options) if isinstance(op, CatalogueEntry) else []

    @property
    def names(self) -> list[str]:
        """The named sizes that its options use."""
        return list(self.sizes.values())

    @cached_property
    def weights(self) -> dict[str, str]:
        """The edges at those of its ports that take weights."""
        if isinstance(self.op, Foreign):
            ports: Iterable[str] = (*self.op.weights, *self.op.untrained)
        else:
            ports = self.op.weights.starts if self.op.weights else ()
        return {port: x for port in ports if isinstance(x := self.inputs.get(port), str)}

    @property
    def updated(self) -> list[str]:
        """The edges that one of the library's ops writes to."""
        rule = self.op.weights if isinstance(self.op, CatalogueEntry) else None
        ports = rule.state if rule and self.options.get("training", True) else ()
        return [self.weights[port] for port in ports if port in self.weights]

    def arguments(
        self, value_of: Callable[[str], Any], length_of: Callable[[str], int], training: bool
    ) -> dict[str, Any]:
        """What its op is called with, by name."""
        found = dict(self.options)
        if isinstance(self.op, CatalogueEntry):
            for name, value in self.options.items() if self.names else ():
                found[name] = options.with_lengths(
                    self.op, name, value, lambda x: self.length(x, length_of)
                )
            if "training" in self.op.options:
                found.setdefault("training", training)
            if "dropout" in found and not training:
                found["dropout"] = 0.0
        elif "training" in found and not training:
            found["training"] = False
        for port, x in self.inputs.items():
            found[port] = (
                value_of(x)
                if isinstance(x, str)
                else tuple(y.value if isinstance(y, Number) else value_of(y) for y in x)
            )
        return found

    def length(self, formula: str, length_of: Callable[[str], int]) -> int:
        return sizes.evaluate(formula, lambda name: length_of(self.sizes[name]))


class Declared(NamedTuple):
    """What someone has said of an edge."""

    edge: str
    shape: Pattern | None
    dtype: DType | None
    by: str
    """A node's id, or the edge's own name."""
    scope: str = ""


class Free(NamedTuple):
    """An edge that no step makes."""

    role: Role | None = None
    start: Start = None
    next: str | None = None
    """For state: the edge that holds its value for the next call."""


@dataclass(frozen=True, eq=False)
class Constraint:
    """A layer whose `set_constraints` relates the edges at its ports."""

    id: str
    layer: Any
    edges: dict[str, str]


@dataclass
class Flow:
    steps: list[FlowStep] = field(default_factory=list)
    free: dict[str, Free] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    """For each public name, its edge."""
    declared: list[Declared] = field(default_factory=list)
    constraints: list[Constraint] = field(default_factory=list)

    def copy(self) -> Flow:
        return Flow(*(x.copy() for x in vars(self).values()))

    def having(self, role: Role) -> list[str]:
        return [edge for edge, x in self.free.items() if x.role == role]

    def producers(self) -> dict[str, FlowStep]:
        return {edge: step for step in self.steps for edge in step.outputs.values()}

    def edges_by_key(self) -> dict[str, str]:
        return {x: x for x in (*self.free, *self.producers())} | self.outputs

    def places(self) -> dict[str, tuple[str, int]]:
        """For each named size, the first edge and axis that have it."""
        found: dict[str, tuple[str, int]] = {}
        inner = {edge for x in self.steps if x.within for edge in x.outputs.values()}
        for x in sorted(self.declared, key=lambda x: (x.edge not in self.free, x.edge in inner)):
            for axis, name in enumerate(x.shape or ()):
                if isinstance(name, str):
                    found.setdefault(x.scope + name, (x.edge, axis))
        return found

    def absorb(
        self, inner: Flow, prefix: str, edges: Mapping[str, str], within: str | None = None
    ) -> None:
        """Adds another flow. Its edges that are not in `edges`, and its ids, get the prefix."""

        def outer(edge: Any) -> Any:
            if isinstance(edge, str):
                return edges.get(edge) or prefix + edge
            return edge if edge is None or isinstance(edge, Number) else tuple(map(outer, edge))

        def each(wired: Mapping[Any, Any]) -> dict[Any, Any]:
            return {port: outer(x) for port, x in wired.items()}

        self.steps += [
            replace(
                x,
                id=prefix + x.id,
                inputs=each(x.inputs),
                outputs=each(x.outputs),
                scopes=tuple(dict.fromkeys((*(prefix + y for y in x.scopes), ""))),
                within=within if x.within is None else prefix + x.within,
            )
            for x in inner.steps
        ]
        self.declared += [
            x._replace(edge=outer(x.edge), by=prefix + x.by, scope=prefix + x.scope)
            for x in inner.declared
        ]
        self.constraints += [
            Constraint(prefix + x.id, x.layer, each(x.edges)) for x in inner.constraints
        ]
        for edge, x in inner.free.items():
            self.meet(outer(edge), x._replace(next=outer(x.next)))

    def add(self, step: FlowStep) -> None:
        self.steps.append(step)
        for port, edge in step.weights.items():
            if isinstance(step.op, CatalogueEntry):
                is_state = step.op.inputs[port].kind == "state"
                self.meet(edge, Free("state" if is_state else "parameter"))

    def start_with(self, edge: str, start: Any) -> None:
        if isinstance(start, str | None) and start not in ("inf", "-inf"):
            if start not in ("uniform", "normal", None):
                message = f"{edge!r} can start as 'uniform', 'normal' or numbers, not {start!r}."
                raise BlueprintError("option", edge, message)
            self.meet(edge, Free(start=start))
            return
        values = _numbers(edge, start)
        self.meet(edge, Free(start=values if values.ndim else values.item()))
        if values.ndim:
            self.declared.append(Declared(edge, values.shape, None, edge))

    def constant(
        self, edge: str, value: Any, dtype: DType | None, is_trained: bool = False
    ) -> None:
        """State that nothing updates, or else a parameter's first value."""
        values = _numbers(edge, value)
        if dtype is None and (hasattr(value, "dtype") or values.dtype.kind != "f"):
            dtype = as_dtype(values.dtype)
        self.meet(edge, Free("parameter" if is_trained else "state", values))
        self.declared.append(Declared(edge, values.shape, dtype, edge))

    def meet(self, edge: str, free: Free) -> None:
        """Of several things said about one edge, the first holds."""
        pairs: Iterable[Any] = zip(self.free.get(edge, Free()), free, strict=True)
        self.free[edge] = Free(*(new if old is None else old for old, new in pairs))


def _numbers(edge: str, given: Any) -> NDArray[Any]:
    try:
        # JSON has infinities as text. An array of text would give each item the longest one's room.
        items = np.array(given if isinstance(given, list | str) else [], object)
        kinds = set(map(type, items.ravel()))
        if str in kinds or list in kinds:
            values = items.astype(float) if kinds <= {str, bool, int, float} else np.array(None)
        else:
            values = np.array(given)
    except (ValueError, OverflowError):
        values = np.array(None)
    if values.dtype.kind == "O":
        raise BlueprintError("option", edge, f"The values of {edge!r} do not form an array.")
    return values


def too_many_nodes() -> BlueprintError:
    return BlueprintError("limit", None, f"A model can have at most {limits.NODES:,} nodes.")


def in_order(flow: Flow) -> list[FlowStep]:
    """Each step after those that it needs, and otherwise as they were given."""
    if len(flow.steps) > limits.NODES:
        raise too_many_nodes()
    sources = needs(flow, with_bodies=True)
    position = {step: n for n, step in enumerate(flow.steps)}
    users: dict[FlowStep, list[FlowStep]] = {step: [] for step in flow.steps}
    for step, needed in sources.items():
        for source in needed:
            users[source].append(step)
    waiting = {step: len(needed) for step, needed in sources.items()}
    ready, order = [position[step] for step, count in waiting.items() if not count], []
    while ready:
        order.append(flow.steps[heapq.heappop(ready)])
        for user in users[order[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, position[user])
    if len(order) < len(flow.steps):
        raise _cycle_error(sources, {step for step, count in waiting.items() if count}, flow)
    return order


def needs(flow: Flow, with_bodies: bool = False) -> dict[FlowStep, list[FlowStep]]:
    """For each step, those whose results it reads, or whose lengths its options name.

    `with_bodies`, a scan needs every step of its body, even one that only has an effect.
    """
    producers, places = flow.producers(), flow.places()
    found = {
        step: [producers[x] for x in reads(step, places) if x in producers] for step in flow.steps
    }
    for step, scan in _scans_of(flow).items() if with_bodies else ():
        found[scan].append(step)
    return found


def reads(step: FlowStep, places: Mapping[str, tuple[str, int]]) -> list[str]:
    return [*step.edges, *(places[name][0] for name in step.names)]


def with_sizes(flow: Flow) -> Flow:
    """A name in an option means the size of the nearest model around it that has one so named."""
    places = flow.places()

    def size(step: FlowStep, name: str) -> str:
        if found := next((x + name for x in step.scopes if x + name in places), None):
            return found
        message = f"Node {step.id!r} uses the size {name!r}, which no shape has."
        raise BlueprintError("option", step.id, message)

    def resolved(step: FlowStep) -> FlowStep:
        names = [name for x in step.formulas for name in sizes.names_in(x)]
        return replace(step, sizes={x: size(step, x) for x in names}) if names else step

    return replace(flow, steps=list(map(resolved, flow.steps)))


def _scans_of(flow: Flow) -> dict[FlowStep, FlowStep]:
    by_id = {step.id: step for step in flow.steps}
    return {step: by_id[step.within] for step in flow.steps if step.within is not None}


def _cycle_error(
    sources: dict[FlowStep, list[FlowStep]], stuck: set[FlowStep], flow: Flow
) -> BlueprintError:
    step, path = next(x for x in flow.steps if x in stuck), {}
    while step not in path:
        path[step] = step.id
        step = next(x for x in sources[step] if x in stuck)
    ids = list(path.values())
    cycle = [step.id, *reversed(ids[ids.index(step.id) :])]
    listed = " -> ".join(map(repr, cycle[:12])) + " ..." * (len(cycle) > 12)
    return BlueprintError("cycle", step.id, f"These nodes feed each other: {listed}.")


def pruned(flow: Flow, effects: Iterable[FlowStep]) -> Flow:
    """Without the steps and weights that no output, state or probe depends on."""
    sources, producers = needs(flow), flow.producers()
    wanted = [*flow.outputs.values(), *(x.next for x in flow.free.values() if x.next)]
    live = {*effects, *(producers[edge] for edge in wanted if edge in producers)}
    scans = _scans_of(flow)
    for step in (x for x in flow.steps if x in live and x in scans):
        live.add(scans[step])
    for step in reversed(flow.steps):
        if step in live:
            live.update(sources[step])
    steps, places = [step for step in flow.steps if step in live], flow.places()
    used = {*wanted, *(edge for step in steps for edge in reads(step, places))}
    free = {edge: x for edge, x in flow.free.items() if edge in used or x.role == "data" or x.next}
    return replace(flow, steps=steps, free=free)
