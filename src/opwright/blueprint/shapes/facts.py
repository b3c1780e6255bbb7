"""What is known so far of each edge's shape and dtype, and who said so."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from opwright.blueprint.errors import BlueprintError, Code, refusal
from opwright.blueprint.format.flow import Flow
from opwright.blueprint.shapes.lengths import Length, Names
from opwright.ir.dtypes import DType


class Unknown:
    """A length, a dtype or a list of axes. Those found to be equal share a root, which holds it."""

    __slots__ = ("_parent", "source", "value", "watchers")

    def __init__(self, value: Any = None, source: str = "") -> None:
        self.value, self.source = value, source
        self._parent = self
        self.watchers: dict[Hashable, None] = {}

    @property
    def root(self) -> Unknown:
        found = self
        while found._parent is not found:
            found._parent = found._parent._parent
            found = found._parent
        return found


class Facts:
    def __init__(self, flow: Flow, names: Names) -> None:
        self.names = names
        self.shapes: dict[str, Unknown] = defaultdict(Unknown)
        self.dtypes: dict[str, Unknown] = defaultdict(Unknown)
        self.named: dict[str, Unknown] = defaultdict(Unknown)
        self.woken: OrderedDict[Any, None] = OrderedDict()
        """Those who watch something that has since been learned."""
        self._ids = {x.id for x in flow.steps} | {x.id for x in flow.constraints}

    def axes(self, edge: str) -> list[Unknown] | None:
        found = self.shapes[edge].value
        return None if found is None else [axis.root for axis in found]

    def shape(self, edge: str) -> list[Length] | None:
        """If all of it is known."""
        axes = self.axes(edge)
        return None if axes is None or not all(x.value for x in axes) else [x.value for x in axes]

    def dtype(self, edge: str) -> DType | None:
        found: DType | None = self.dtypes[edge].value
        return found

    def watch(self, watcher: Hashable, edges: Iterable[str]) -> None:
        for edge in edges:
            for unknown in (self.shapes[edge], self.dtypes[edge], *(self.axes(edge) or ())):
                if unknown.value is None:
                    unknown.watchers[watcher] = None

    # Learning

    def fix(self, unknown: Unknown, value: Any, source: str) -> None:
        unknown.value, unknown.source = value, source
        self.woken.update(unknown.watchers)
        unknown.watchers = {}

    def equate(self, a: Unknown, b: Unknown) -> bool:
        """Whether two lengths can be equal. From now on they are."""
        a, b = a.root, b.root
        if a is b or (a.value and b.value):
            return a is b or bool(a.value.equals(b.value))
        if a.value or (not b.value and len(a.watchers) > len(b.watchers)):
            a, b = b, a
        a._parent = b
        self.woken.update(a.watchers)
        if not b.value:
            b.watchers.update(a.watchers)
        return True

    def set_shape(self, edge: str, axes: Sequence[Unknown], by: str) -> None:
        whole, before = self.shapes[edge], self.axes(edge)
        if before is None:
            self.fix(whole, list(axes), by)
            return
        texts, sources = (self.text(before), self.text(axes)), [whole.source]
        if len(before) == len(axes):
            pairs = zip(before, axes, strict=True)
            if (clash := next((x for x in pairs if not self.equate(*x)), None)) is None:
                return
            sources += [x.root.source for x in clash]
        raise self._conflict("shape", edge, by, sources, *texts)

    def set_dtype(self, edge: str, dtype: DType, by: str) -> None:
        known = self.dtypes[edge]
        if known.value is None:
            self.fix(known, dtype, by)
        elif known.value != dtype:
            raise self._conflict("dtype", edge, by, [known.source], known.value.name, dtype.name)

    # Telling

    def _conflict(
        self, code: Code, edge: str, by: str, sources: list[str], old: str, new: str
    ) -> BlueprintError:
        first, *others = sources
        message = f"The {code} of {edge!r} is {old} by {self.who(first)}, but {new} by "
        message += f"{self.who(by)}.{self.origins(others, (first, by))}"
        return refusal(code, by, message)

    def origins(self, sources: Iterable[str], named: Iterable[str]) -> str:
        others = [x for x in dict.fromkeys(sources) if x and x not in named][:4]
        return f" Its lengths come from {' and '.join(map(self.who, others))}." if others else ""

    def who(self, source: str) -> str:
        return f"node {source!r}" if source in self._ids else f"the declaration of {source!r}"

    def lengths(self, axes: Iterable[Unknown]) -> tuple[int | str | None, ...]:
        return tuple(x.root.value and self.names.describe(x.root.value) for x in axes)

    def text(self, axes: Iterable[Unknown]) -> str:
        return "[" + ", ".join("?" if x is None else str(x) for x in self.lengths(axes)) + "]"
