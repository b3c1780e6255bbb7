"""Making one step of a catalogue op from what a node says, for the builder and for JSON alike."""

from collections.abc import Mapping
from typing import Any

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError, shown
from opwright.blueprint.format import options
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import FlowStep, Number, Wired


def checked_name(name: Any) -> str:
    """Dots group names, as they do a module's parameters."""
    if not isinstance(name, str) or not name.isprintable() or "" in name.split("."):
        message = (
            f"{shown(name)} cannot be a name. It must be text, with something around each dot."
        )
        raise BlueprintError("format", None, message)
    if len(name) > limits.NAME_LENGTH:
        message = f"The name {shown(name)} has more than {limits.NAME_LENGTH} characters."
        raise BlueprintError("limit", None, message)
    return name


def step_for(
    node: str,
    entry: CatalogueEntry,
    wiring: Mapping[str, Any],
    given: Mapping[str, Any],
    outputs: dict[int, str],
    spelling: str,
) -> FlowStep:
    """A weight that is not wired gets an edge of its own, unless an option switches it off."""
    numbers = {port: x.value for port, x in wiring.items() if isinstance(x, Number)}
    fixed = options.checked(node, entry, {**given, **numbers})
    inputs: dict[str, Wired] = {}
    for port, (kind, can_be_absent) in entry.inputs.items():
        wired, is_weight = wiring.get(port), kind in ("weight", "state")
        if is_weight and isinstance(fixed.get(port, 0), bool | None):
            if fixed.pop(port):
                wired = None
            elif can_be_absent:
                fixed[port] = None
            else:
                raise BlueprintError("option", node, f"Node {node!r} cannot do without {port!r}.")
        if port in fixed:
            continue
        if isinstance(wired, tuple) and len(wired) > limits.NODE_INPUTS:
            message = f"Node {node!r} has more than {limits.NODE_INPUTS} inputs."
            raise BlueprintError("limit", node, message)
        if wired and (isinstance(wired, str) or None not in wired):
            inputs[port] = wired
        elif is_weight:
            inputs[port] = f"{node}.{port}"
        elif kind != "optional":
            message = f"Node {node!r} lacks {port!r}. {entry.name} takes {', '.join(entry.inputs)}."
            raise BlueprintError("arity", node, message)
    return FlowStep(node, entry, inputs, fixed, outputs, spelling)
