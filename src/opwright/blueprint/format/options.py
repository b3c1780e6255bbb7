"""The values that a node fixes: its op's options, and numbers in the place of inputs."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError, shown, suggestion
from opwright.blueprint.format import sizes
from opwright.blueprint.format.entries import REQUIRED, CatalogueEntry, schema_of
from opwright.frontend.tensor.trees import leaves, map_leaves

_LENGTHS = frozenset(
    {"shape", "index", "start", "stop", "num", "size", "length", "n", "k", "N", "M"}
)
"""The options that may be formulas of named sizes. No op loops or allocates by these."""
_INFINITIES = ("inf", "-inf")


def checked(node: str, entry: CatalogueEntry, given: Mapping[str, Any]) -> dict[str, Any]:
    """With tuples for lists, so that they can be hashed."""
    found = {}
    for name, value in given.items():
        if name not in entry.options and name not in entry.inputs:
            known = ", ".join(entry.options) or "none"
            raise BlueprintError(
                "option",
                node,
                f"Node {node!r} has the option {shown(name)}, but those of {entry.name} are: "
                f"{known}.{suggestion(name, list(entry.options))}",
            )
        found[name] = _Checker(node, entry, name).checked(value)
    for name, option in entry.options.items():
        if option.default is REQUIRED and name not in given:
            raise BlueprintError(
                "option", node, f"Node {node!r} needs the option {name!r} of {entry.name}."
            )
    return found


class _Checker:
    def __init__(self, node: str, entry: CatalogueEntry, name: str) -> None:
        self.node, self.entry, self.name = node, entry, name
        self.kind = entry.options[name].type if name in entry.options else bool | float | None
        self.items = self.total = 0

    def checked(self, given: Any) -> Any:
        value = self._frozen(given, 0)
        if self.total > limits.OPTION_TOTAL and self.name in self.entry.options:
            raise self._too_large(f"whole numbers that add up to over {limits.OPTION_TOTAL:,}")
        plain = with_lengths(self.entry, self.name, value, lambda formula: 1)
        try:
            msgspec.convert(plain, self.kind)
        except msgspec.ValidationError as error:
            if schema_of(self.kind):
                raise self._refused(given, str(error)) from None
        except TypeError:  # An annotation that msgspec cannot read is left to the op.
            pass
        is_length = self.entry.weights and self.name not in self.entry.parameters
        if is_length and value is not None and min(leaves(value)) < 1:
            raise self._refused(given, "It must be 1 or more")
        return value

    def _frozen(self, value: Any, depth: int) -> Any:
        self.items += 1
        if depth > limits.OPTION_DEPTH or self.items > limits.OPTION_ITEMS:
            raise self._too_large(
                f"over {limits.OPTION_ITEMS} items or {limits.OPTION_DEPTH} levels"
            )
        if isinstance(value, list | tuple):
            return tuple([self._frozen(item, depth + 1) for item in value])
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, np.dtype):
            return value.name
        if isinstance(value, str):
            if len(value) > limits.NAME_LENGTH:
                raise self._too_large(f"a text of over {limits.NAME_LENGTH} characters")
            return float(value) if value in _INFINITIES and self.kind is not str else value
        if isinstance(value, dict) or (isinstance(value, float) and math.isnan(value)):
            raise self._refused(value, "No option holds that")
        if isinstance(value, int):
            self.total += abs(value)
            if value.bit_length() > 63:
                raise self._too_large("a number of over 63 bits")
        return value

    def _refused(self, value: Any, why: str) -> BlueprintError:
        message = f"Node {self.node!r} cannot have {shown(value)} as {self.name!r}. {why}."
        return BlueprintError("option", self.node, message)

    def _too_large(self, what: str) -> BlueprintError:
        message = f"The option {self.name!r} of node {self.node!r} has {what}."
        return BlueprintError("limit", self.node, message)


def _is_formula(entry: CatalogueEntry, name: str, value: Any) -> bool:
    allowed = name in entry.inputs or (name in _LENGTHS and not entry.is_users)
    return isinstance(value, str) and allowed and bool(sizes.names_in(value))


def with_lengths(entry: CatalogueEntry, name: str, value: Any, length: Callable[[str], Any]) -> Any:
    """An option's value, with `length(formula)` for each formula."""
    return map_leaves(lambda x: length(x) if _is_formula(entry, name, x) else x, value)


def formulas(entry: CatalogueEntry, options: Mapping[str, Any]) -> list[str]:
    return [x for name, y in options.items() for x in leaves(y) if _is_formula(entry, name, x)]


def divisors(options: Mapping[str, Any]) -> list[int]:
    """What an op with these options may need a length to be a multiple of, or at least."""
    given = (leaves(options.get(name)) for name in ("shape", "sections", "num_groups", "k"))
    return [math.prod(x for x in numbers if type(x) is int and x > 0) for numbers in given]


def as_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    return str(value) if isinstance(value, float) and math.isinf(value) else value
