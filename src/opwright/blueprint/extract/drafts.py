"""One blueprint for all lengths and both modes, from recordings that each know only one.

Each option that differs between the recordings must be one formula of the named lengths.
"""

from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.extract.recording import unrecordable
from opwright.blueprint.format.sizes import evaluate, formula_for, line_through
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tensor.trees import map_leaves
from opwright.ir.node import Shape


class BlueprintDraft(NamedTuple):
    """The blueprint for one set of lengths."""

    lengths: dict[str, int]
    document: dict[str, Any]
    weights: dict[str, Array]
    shapes: dict[str, Shape]


def generalised(drafts: list[BlueprintDraft]) -> dict[str, Any]:
    def merged(items: list[Any], where: str) -> Any:
        first = items[0]
        if isinstance(first, dict) and all(
            isinstance(x, dict) and x.keys() == first.keys() for x in items
        ):
            where = f"its {getattr(first['op'], 'name', first['op'])}" if "op" in first else where
            return {key: merged([x[key] for x in items], where) for key in first}
        is_list = all(isinstance(x, list | tuple) for x in items)
        if is_list and all(len(x) == len(first) for x in items):
            return [merged(list(column), where) for column in zip(*items, strict=True)]
        if all(x == first for x in items):
            return first
        if all(isinstance(x, int | np.integer) for x in items) and (
            line := line_through(list(map(int, items)), [x.lengths for x in drafts])
        ):
            return formula_for([line[:2]], line[2])
        raise unrecordable(_varies(where, drafts[0].lengths))

    general: dict[str, Any] = merged([x.document for x in drafts], "what it computes")
    for name, array in drafts[0].weights.items():
        for other in (x.weights[name] for x in drafts if x.weights[name] is not array):
            if not np.array_equal(ow.tensor(array), ow.tensor(other), equal_nan=True):
                raise unrecordable(_varies("one of its constants", drafts[0].lengths))
    return general


def check_holds(
    general: dict[str, Any], drafts: list[BlueprintDraft], other: BlueprintDraft
) -> None:
    """The other must need no new formula, since some formula fits any two values."""
    try:
        holds = generalised([*drafts, other]) == general
    except BlueprintError as error:
        raise other_branch(other.lengths, error.message) from None
    if not holds:
        raise other_branch(other.lengths)


def other_branch(lengths: dict[str, int], why: str = "") -> BlueprintError:
    at = ", ".join(f"{name}={n}" for name, n in lengths.items())
    why = why or unrecordable(_varies("what it computes", lengths)).message
    return BlueprintError("unknown_op", None, f"{why} It computes something else at {at}.")


def _varies(what: str, lengths: dict[str, int]) -> str:
    names = ", ".join(lengths)
    return f"No formula says how {what} depends on {names}. Give the inputs fixed lengths."


def merge_modes(
    general: dict[str, Any], training: BlueprintDraft, evaluating: BlueprintDraft
) -> None:
    """A blueprint's mode switches dropout and batch norm, so nothing else may differ."""
    # Dropout that stays on in evaluation is kept as it is, and must then match call by call.
    is_off = not any(x["options"]["training"] for x in _nodes(evaluating.document, "dropout"))
    trained, evaluated = (
        _without_dropout(x.document) if is_off else x.document for x in (training, evaluating)
    )
    nodes = {x["id"]: x for x in general["nodes"]}
    follow = [x for x in _nodes(general, "dropout") if is_off and x["options"].get("training")]
    for ours, theirs in zip(trained["nodes"], evaluated["nodes"], strict=False):
        options, others = ours["options"], theirs["options"]
        if options.get("training") and not others.get("training", True):
            follow.append(nodes[ours["id"]])
            options["training"] = False
            options["momentum"] = others["momentum"] = None
        if ours["op"] == "attention":
            options.pop("dropout", None)
    for node in follow:
        node["options"].pop("training", None)
    if _numbered(trained) != _numbered(evaluated):
        raise unrecordable("More than its dropout and batch norm differs between train and eval.")


def _nodes(document: dict[str, Any], op: str) -> list[dict[str, Any]]:
    return [x for x in document["nodes"] if x["op"] == op]


def _without_dropout(document: dict[str, Any]) -> dict[str, Any]:
    sources: dict[str, str] = {}
    for node in _nodes(document, "dropout"):
        sources[node["id"]] = sources.get(node["inputs"][0], node["inputs"][0])
    kept = [x for x in document["nodes"] if x["id"] not in sources]
    return _renamed(document | {"nodes": kept}, sources)


def _numbered(document: dict[str, Any]) -> dict[str, Any]:
    return _renamed(document, {x["id"]: f"#{n}" for n, x in enumerate(document["nodes"])})


def _renamed(document: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    def renamed(x: Any) -> Any:
        node, dot, result = x.partition(".") if isinstance(x, str) else (None, "", "")
        return names[node] + dot + result if node in names else x

    nodes = [
        x | map_leaves(renamed, {key: x[key] for key in ("id", "inputs", "within")})
        for x in document["nodes"]
    ]
    rest: dict[str, Any] = map_leaves(renamed, {key: document[key] for key in ("outputs", "state")})
    return document | rest | {"nodes": nodes}


def take_from_tables(general: dict[str, Any], drafts: list[BlueprintDraft]) -> None:
    """`table[:time]` has `time` rows only while the table lasts. `take` has them, or else fails."""
    for node in [x for x in general["nodes"] if x["op"] == "getitem"]:
        index = node["options"]["index"]
        shapes = [x.shapes[node["inputs"][0]] for x in drafts]
        axes = [item for item in index if item is not None]
        for n, item in enumerate(axes):
            axis = n - len(axes) if "..." in axes[:n] else n
            is_table = isinstance(item, list) and len({x[axis] for x in shapes}) == 1
            if is_table and item[2] is None and isinstance(item[1], str):
                if min(evaluate(str(x or 0), drafts[0].lengths.__getitem__) for x in item) < 0:
                    continue
                rows, taken = f"{node['id']}_rows_{n}", f"{node['id']}_take_{n}"
                bounds = {"start": item[0] or 0, "stop": item[1]}
                inputs = [node["inputs"][0], rows]
                general["nodes"] += [
                    node | {"id": rows, "op": "arange", "inputs": [], "options": bounds},
                    node | {"id": taken, "op": "take", "inputs": inputs, "options": {"axis": axis}},
                ]
                node["inputs"], item[:] = [taken], [None] * 3
