"""`Scan`: a model that repeats another along a sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opwright.blueprint.builder.model import Model, edge_named
from opwright.blueprint.builder.wiring import Board
from opwright.blueprint.errors import BlueprintError, shown
from opwright.blueprint.format.flow import Flow, Free
from opwright.blueprint.format.scans import scan_steps
from opwright.errors import DTypeError


class Scan(Model):
    """Runs `body` for each slice along `axis` of the inputs in `slices`, and stacks its outputs.

    `carries` map an input of the body to the edge that it becomes in the next step. Its port takes
    the first value, and `<name>_last` gives the last. `slices` is the first other input by default.
    """

    def __init__(
        self,
        body: Model,
        carries: Mapping[str, str] | None = None,
        slices: Sequence[str] | None = None,
        *,
        axis: int = 0,
        length: int | str | None = None,
        reverse: bool = False,
        checkpoint_every: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if not isinstance(body, Model):
            raise DTypeError(f"The body of a Scan is a Model, not {shown(body)}.")
        inner, carries = body._flow(), dict(carries or {})
        data = sorted(inner.having("data"), key=lambda port: port != "input")
        if slices is None:
            slices = [port for port in data if port not in carries][:1]
        slices = [slices] if isinstance(slices, str) else slices
        _check_variables(inner, [*slices, *carries], name)

        taken = {*inner.edges_by_key(), *(step.id for step in inner.steps)}

        def fresh(stem: str) -> str:
            return fresh(f"{stem}_") if stem in taken else stem

        scan, ids = fresh("scan"), {port: fresh(f"{port}_step") for port in (*slices, *carries)}
        edges = {port: f"{x}.0" for port, x in ids.items()}
        outputs = sorted(inner.outputs, key=lambda port: inner.outputs[port] != body._board.last)
        following = {port: edge_named(inner, key) for port, key in carries.items()}
        results = [*(fresh(f"{port}_last") for port in carries), *outputs]
        *variables, last = scan_steps(
            scan,
            {ids[port]: port for port in slices},
            {ids[port]: (port, edges.get(x, x)) for port, x in following.items()},
            [edges.get(inner.outputs[port], inner.outputs[port]) for port in outputs],
            {
                "axis": axis,
                "length": length,
                "reverse": reverse,
                "checkpoint_every": checkpoint_every,
            },
            {n: f"{scan}.{n}" for n in range(len(results))},
        )
        flow = Flow(variables, {port: Free("data") for port in ids})
        rest = {edge: x for edge, x in inner.free.items() if edge not in ids}
        flow.absorb(replace(inner, free=rest), "", edges, within=scan)
        flow.steps.append(last)
        ports = dict(zip(results, last.outputs.values(), strict=True))
        flow.outputs = {port: ports[port] for port in outputs} | ports
        self._board = Board(flow)


def _check_variables(body: Flow, ports: list[str], name: str | None) -> None:
    for port in ports:
        if port not in body.having("data") or ports.count(port) > 1:
            message = f"A Scan cannot slice or carry {shown(port)}. It takes each of its body's "
            raise BlueprintError("wiring", name, f"{message}inputs once: {body.having('data')}.")
    for edge in (edge for edge, x in body.free.items() if x.next):
        message = f"The body of a Scan cannot have state, as {edge!r} is. Make it a carry."
        raise BlueprintError("wiring", name, message)
