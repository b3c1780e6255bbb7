"""`opwright check` for a blueprint."""

import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opwright import blueprint
from opwright.errors import ArgumentError

SAMPLE_LENGTH = 32


def check(path: Path, sizes: list[str], draw: str | None, as_json: bool) -> None:
    try:
        _report(path, dict(map(_size, sizes)), draw, as_json)
    except blueprint.BlueprintError as error:
        if as_json:
            print(json.dumps({"error": error.to_dict()}))
        sys.exit(f"opwright: {error.message} [{error.code}]")


def _size(text: str) -> tuple[str, int]:
    if not (parts := re.fullmatch(r"(\w+)=([0-9]{1,18})", text)):
        raise ArgumentError(f"--size takes a name and a length, as in batch=8, and not {text!r}.")
    return parts[1], int(parts[2])


def _names(shapes: dict[str, Any]) -> list[str]:
    lengths = (str(x) for shape in shapes.values() for x in shape or () if x is not None)
    return list(dict.fromkeys(filter(str.isidentifier, lengths)))


def _report(path: Path, sizes: dict[str, int], draw: str | None, as_json: bool) -> None:
    model = blueprint.load(path, **sizes)
    if sizes:
        known = _names(blueprint.load(path).shapes())
        if unknown := sizes.keys() - known:
            raise ArgumentError(f"The model has no length named {min(unknown)!r}. It has {known}.")
    if draw:
        print(model.draw(draw), end="")  # type: ignore[arg-type]
        return
    shapes = model.shapes(**sizes)
    assumed = dict.fromkeys(_names(shapes), SAMPLE_LENGTH)
    try:
        cost = asdict(model.cost(**assumed, **sizes))
    except blueprint.BlueprintError as error:
        cost = {}
        print(f"For its cost, give --size. {error.message}", file=sys.stderr)
    if as_json:
        facts = {"hash": model.hash(), "shapes": shapes, "sizes": assumed | sizes, "cost": cost}
        print(json.dumps(facts))
        return
    print(model)
    if cost:
        lengths = ", ".join(f"{name}={n}" for name, n in (assumed | sizes).items())
        counts = ", ".join(f"{count:,} {what}" for what, count in cost.items())
        print(f"\n{counts}" + f", at {lengths}" * bool(lengths))
