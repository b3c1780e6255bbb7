"""A model as text: a table, or the source of a Mermaid or Graphviz picture."""

import re
from collections.abc import Iterator
from typing import Any

from opwright.blueprint.format.flow import FlowStep
from opwright.blueprint.format.options import as_json
from opwright.blueprint.format.scans import SCAN, enclosing
from opwright.blueprint.shapes.solver import Solution
from opwright.frontend.tools.explain import table
from opwright.ops.checks import one_of

_MOST_RESULTS = 4


def listed(solution: Solution) -> str:
    flow, rows = solution.flow, [("name", "op", "gives", "weights")]
    in_steps = {edge for step in flow.steps for edge in step.weights.values()}
    for edge, free in flow.free.items():
        if free.role == "data" or edge not in in_steps:
            role = "input" if free.role == "data" else free.role
            rows.append((edge, f"({role})", solution.text(edge), ""))
    for step, scans in enclosing(flow).items():
        results = [solution.text(edge) for _, edge in sorted(step.outputs.items())]
        shown = ", ".join(results[:_MOST_RESULTS]) + ", ..." * (len(results) > _MOST_RESULTS)
        weights = (f"{port} {solution.text(edge)}" for port, edge in step.weights.items())
        rows.append(("| " * len(scans) + step.id, _call(step), shown, ", ".join(weights)))
    rows += [(name, "(output)", solution.text(edge), "") for name, edge in flow.outputs.items()]
    return "\n".join(table(rows))


def _call(step: FlowStep) -> str:
    options = ", ".join(f"{name}={as_json(x)}" for name, x in step.options.items())
    return f"{step.spelling}({options})" if options else step.spelling


def drawn(solution: Solution, style: str) -> str:
    one_of("draw", "style", style, ("mermaid", "graphviz"))
    boxes, arrows = _picture(solution)
    return "\n".join((_mermaid if style == "mermaid" else _graphviz)(boxes, arrows)) + "\n"


_Box = tuple[list[str], bool]
"""Its lines, and whether it is a node."""
_Arrow = tuple[int, int, str]


def _picture(solution: Solution) -> tuple[list[_Box], list[_Arrow]]:
    flow, boxes, arrows, sources = solution.flow, list[_Box](), list[_Arrow](), {}
    own = {f"{step.id}.{port}" for step in flow.steps for port in step.weights}
    for edge, free in flow.free.items():
        if edge not in own or free.role == "data":
            sources[edge] = len(boxes)
            boxes.append(([edge] + [str(free.role)] * (free.role != "data"), False))

    def into_last(edges: list[str]) -> None:
        arrows.extend((sources[x], len(boxes) - 1, solution.text(x)) for x in edges if x in sources)

    for step in flow.steps:
        place = [f"in {step.within}"] * (step.within is not None)
        boxes.append(([step.id, _call(step), *place], True))
        ports: Any = step.inputs
        if step.op is SCAN:
            into_last(list(dict.fromkeys((*ports["following"], *ports["stacked"]))))
            pairs = zip(ports["following"], ports["carries"], strict=True)
            arrows += [(sources[x], sources[y], "next") for x, y in pairs if x in sources]
        else:
            into_last(step.edges)
        sources |= dict.fromkeys(step.outputs.values(), len(boxes) - 1)
    for name, edge in flow.outputs.items():
        boxes.append(([name], False))
        into_last([edge])
    arrows += [(sources[x.next], sources[y], "next") for y, x in flow.free.items() if x.next]
    return boxes, arrows


def _mermaid(boxes: list[_Box], arrows: list[_Arrow]) -> Iterator[str]:
    def quoted(*lines: str) -> str:
        escaped = (re.sub(r"[^\w .,=()\[\]*+?-]", lambda x: f"#{ord(x[0])};", x) for x in lines)
        return '"' + "<br>".join(escaped) + '"'

    yield "flowchart TD"
    for n, (lines, is_node) in enumerate(boxes):
        yield f"  n{n}[{quoted(*lines)}]" if is_node else f"  n{n}([{quoted(*lines)}])"
    yield from (f"  n{start} -->|{quoted(label)}| n{end}" for start, end, label in arrows)


def _graphviz(boxes: list[_Box], arrows: list[_Arrow]) -> Iterator[str]:
    def quoted(*lines: str) -> str:
        escaped = (re.sub(r'["\\]', r"\\\g<0>", x).replace("&", "&amp;") for x in lines)
        return '"' + "\\n".join(escaped) + '"'

    yield "digraph {"
    for n, (lines, is_node) in enumerate(boxes):
        yield f"  n{n} [label={quoted(*lines)}, shape={'box' if is_node else 'oval'}];"
    yield from (f"  n{start} -> n{end} [label={quoted(label)}];" for start, end, label in arrows)
    yield "}"
