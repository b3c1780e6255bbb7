"""One blueprint for all lengths and both modes, from recordings that each know only one.

Each option that differs between the recordings must be one formula of the named lengths.
"""

import math
from fractions import Fraction
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.blueprint.recording import unrecordable
from opwright.blueprint.sizes import evaluate, formula_for
from opwright.frontend.tensor import Array
from opwright.ir.node import Shape

_MOST_FACTORS = 3


class Draft(NamedTuple):
    """The blueprint for one set of lengths."""

    lengths: dict[str, int]
    document: dict[str, Any]
    weights: dict[str, Array]
    shapes: dict[str, Shape]


def generalised(drafts: list[Draft]) -> dict[str, Any]:
    def merged(items: list[Any], where: str) -> Any:
        first = items[0]
        if isinstance(first, dict) and all(x.keys() == first.keys() for x in items):
            where = f"its {first['op']}" if "op" in first else where
            return {key: merged([x[key] for x in items], where) for key in first}
        is_list = all(isinstance(x, list | tuple) for x in items)
        if is_list and all(len(x) == len(first) for x in items):
            return [merged(list(column), where) for column in zip(*items, strict=True)]
        if all(x == first for x in items):
            return first
        if all(isinstance(x, int | np.integer) for x in items) and (
            formula := _formula(list(map(int, items)), [x.lengths for x in drafts])
        ):
            return formula
        raise unrecordable(_varies(where, drafts))

    general: dict[str, Any] = merged([x.document for x in drafts], "what it computes")
    for name, array in drafts[0].weights.items():
        for other in (x.weights[name] for x in drafts if x.weights[name] is not array):
            if not np.array_equal(ow.tensor(array), ow.tensor(other), equal_nan=True):
                raise unrecordable(_varies("one of its constants", drafts))
    return general


def _varies(what: str, drafts: list[Draft]) -> str:
    names = ", ".join(drafts[0].lengths)
    return f"No formula says how {what} depends on {names}. Give the inputs fixed lengths."


def _formula(values: list[int], points: list[dict[str, int]]) -> str | None:
    """A multiple of a product of names, plus a number."""
    at = next(n for n, value in enumerate(values) if value != values[0])
    for count in range(1, _MOST_FACTORS + 1):
        for names in combinations_with_replacement(points[0], count):
            products = [math.prod(point[x] for x in names) for point in points]
            if products[at] == products[0]:
                continue
            factor = Fraction(values[at] - values[0], products[at] - products[0])
            rests = {y - int(factor * x) for x, y in zip(products, values, strict=True)}
            if len(rests) == 1:
                return formula_for(factor, names, rests.pop())
    return None


def merge_modes(general: dict[str, Any], training: Draft, evaluating: Draft) -> None:
    """A blueprint's mode switches dropout and batch norm, so nothing else may differ."""
    nodes = (general["nodes"], training.document["nodes"], evaluating.document["nodes"])
    for node, trained, evaluated in zip(*nodes, strict=False):
        options = dict(trained["options"])
        if options.get("training") and not evaluated["options"].get("training", True):
            del node["options"]["training"]
            options["training"] = False
            options.pop("momentum", None)
            evaluated["options"].pop("momentum", None)
        if trained["op"] == "attention":
            options.pop("dropout", None)
        trained["options"] = options
    if training.document != evaluating.document:
        raise unrecordable("More than its dropout and batch norm differs between train and eval.")


def take_from_tables(general: dict[str, Any], drafts: list[Draft]) -> None:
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
                    {"id": rows, "op": "arange", "options": bounds},
                    {"id": taken, "op": "take", "inputs": inputs, "options": {"axis": axis}},
                ]
                node["inputs"], item[:] = [taken], [None] * 3
