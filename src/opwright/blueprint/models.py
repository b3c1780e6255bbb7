"""A layer class for each op of the catalogue: `Linear`, `LayerNorm`, `Relu` or `ReLU`, ..."""

import functools
from typing import Any

from opwright.blueprint.builder.layers import PrimitiveModel
from opwright.blueprint.builder.model import Model
from opwright.blueprint.builder.scanning import Scan
from opwright.blueprint.errors import suggestion
from opwright.blueprint.format.entries import CatalogueEntry, entries
from opwright.errors import DTypeError

__all__ = ["Model", "Scan"]


def __getattr__(name: str) -> type[PrimitiveModel]:
    # An exact spelling goes first, since `TopK` and `Topk` are two ops.
    for op, entry in sorted(entries().items(), key=lambda x: _class_name(x[0]) != name):
        if name[:1].isupper() and op.replace("_", "").lower() == name.lower():
            return _class_for(op, entry)
    raise AttributeError(f"The catalogue has no op for {name!r}.{suggestion(name, __dir__())}")


def __dir__() -> list[str]:
    return [*__all__, *map(_class_name, entries())]


def _class_name(op: str) -> str:
    return "".join(word.capitalize() for word in op.split("_"))


@functools.cache
def _class_for(op: str, entry: CatalogueEntry) -> type[PrimitiveModel]:
    def construct(
        self: PrimitiveModel, *args: Any, name: str | None = None, **options: Any
    ) -> None:
        given = dict(zip(entry.options, args, strict=False))
        if len(args) > len(given) or given.keys() & options.keys():
            takes = ", ".join(entry.options) or "no options"
            raise DTypeError(f"{_class_name(op)} takes {takes}, each once.")
        if name and "name" in entry.options:
            given.setdefault("name", name)
        PrimitiveModel.__init__(self, entry, name=name)
        self._declare(given | options)
        self.formula_key = op

    members = {"__init__": construct, "__doc__": entry.function.__doc__, "__module__": __name__}
    return type(_class_name(op), (PrimitiveModel,), members)
