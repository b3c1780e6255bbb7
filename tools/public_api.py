"""Writes the API reference from docstrings, the list of public signatures and the JSON schema.

python tools/public_api.py
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import typer

from opwright import blueprint, cli
from opwright.frontend.tensor.methods import METHODS

ROOT = Path(__file__).parents[1]
REFERENCE, PROMISES = ROOT / "docs/reference/api.md", ROOT / "tests/fixtures/public-api.txt"
SCHEMA = ROOT / "docs/blueprint.schema.json"

PACKAGES = [
    "opwright",
    *(
        f"opwright.{name}"
        for name in """
            telemetry nn nn.init nn.utils optim optim.lr_scheduler data metrics distributed train
            gpt clifford clifford.torch blueprint blueprint.models networks registry blending cortex
            search
        """.split()  # noqa: SIM905
    ),
]
RETURNED = {
    "frontend.tracing.primitive.Primitive": ["defvjp", "register"],
    "frontend.tools.explain.Report": None,
    "frontend.tools.explain.KernelReport": None,
    "frontend.tools.compare.Comparison": None,
    "frontend.tools.profile.Profile": None,
    "frontend.tools.profile.KernelTime": None,
    "ops.sparse.SparseTensor": None,
    "targets.llvm.cache.Stats": None,
    "telemetry.Record": None,
}
"""Classes that users get but never name. Their public members are these, or else all."""

_PREFACE = """\
# API

These names are public, with whatever else the reference pages name. The changelog gives an upgrade
step for any break. All the rest is private.
`tools/public_api.py` writes this page from the docstrings.
"""


class Entry(NamedTuple):
    name: str
    parameters: str
    """Empty for what cannot be called."""
    doc: str
    members: tuple["Entry", ...] = ()


class _Spelled(str):
    def __repr__(self) -> str:
        return str(self)


def _default(value: Any) -> Any:
    """The same text in every process, and on every version of Python."""
    if value is inspect.Parameter.empty:
        return value
    if callable(value) and hasattr(value, "__name__"):
        return _Spelled(value.__name__)
    return _Spelled("..." if "<" in (text := repr(value)) else text)


def _parameters(function: Any, *, skip: int = 0) -> str:
    given = list(inspect.signature(function).parameters.values())[skip:]
    plain = [x.replace(annotation=x.empty, default=_default(x.default)) for x in given]
    return str(inspect.Signature(plain))


def _member(kind: type, name: str) -> Entry | None:
    static, value = inspect.getattr_static(kind, name), getattr(kind, name)
    if isinstance(static, property | functools.cached_property):
        readable = getattr(static, "fget", True)
        return Entry(name, "", inspect.getdoc(value) or "") if readable else None
    if not (inspect.isroutine(value) and callable(value)):
        return None
    if value.__qualname__.startswith("method."):  # A tensor's, which stands for a function.
        value = METHODS[value.__name__]
    skip = not isinstance(static, staticmethod | classmethod)
    doc = value.__doc__ if name == "forward" else inspect.getdoc(value)
    return Entry(name, _parameters(value, skip=skip), doc or "")


def _class(name: str, kind: type, public: set[Any], only: list[str] | None = None) -> Entry:
    """A member that it inherits from a public class is listed there."""
    above = [base for base in kind.__mro__[1:] if base in public]
    known = {x for base in above for x in dir(base)}
    if issubclass(kind, enum.Enum):
        members = [Entry(x, "", "") for x in kind.__members__]
        return Entry(name, "", inspect.getdoc(kind) or "", tuple(members))
    ours = [base for base in kind.__mro__ if base.__module__.startswith("opwright")]
    own = {x for base in ours for x in vars(base)} - known
    unlisted = [base for base in ours if not any(issubclass(x, base) for x in above)]
    if any("forward" in vars(base) for base in unlisted):
        own.add("forward")  # Its parameters differ from class to class.
    names = only or sorted(x for x in own if x[0] != "_")
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    data = [x.name for x in fields] or list(getattr(kind, "__match_args__", ()))
    members = [Entry(x, "", "") for x in data if x[0] != "_"]
    members += [x for x in (_member(kind, x) for x in names if x not in data) if x]
    is_made = kind in public and not issubclass(kind, BaseException)
    return Entry(
        name, _parameters(kind) if is_made else "", inspect.getdoc(kind) or "", (*members,)
    )


def _entry(name: str, value: Any, public: set[Any]) -> Entry:
    if isinstance(value, type):
        return _class(name, value, public)
    if callable(value):
        return Entry(name, _parameters(value), inspect.getdoc(value) or "")
    is_module = isinstance(value, ModuleType)
    return Entry(name, "", (inspect.getdoc(value) or "").partition("\n")[0] if is_module else "")


def sections() -> Iterator[tuple[str, list[Entry]]]:
    modules = {name: importlib.import_module(name) for name in PACKAGES}
    values = {name: {x: getattr(m, x) for x in m.__all__} for name, m in modules.items()}
    public = {x for group in values.values() for x in group.values() if isinstance(x, type)}
    homes: dict[int, str] = {}
    for package, group in values.items():
        entries = []
        for name, value in sorted(group.items()):
            home = homes.setdefault(id(value), here := f"{package}.{name}")
            is_alias = home != here and callable(value)
            entries.append(
                Entry(name, "", f"`{home}`.") if is_alias else _entry(name, value, public)
            )
        yield package, entries
    returned = []
    for path, only in RETURNED.items():
        module, _, name = f"opwright.{path}".rpartition(".")
        returned.append(_class(name, getattr(importlib.import_module(module), name), public, only))
    yield "Results", returned


def _commands(name: str, command: Any) -> Iterator[str]:
    words = (x.name.upper() if x.opts[0][0] != "-" else " ".join(x.opts) for x in command.params)
    yield " ".join([name, *words])
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(f"{name} {word}", inner)


def promises() -> str:
    lines = []
    for section, entries in sections():
        for entry in entries:
            lines.append(f"{section}.{entry.name}{entry.parameters}")
            lines += [f"{section}.{entry.name}.{x.name}{x.parameters}" for x in entry.members]
    return "\n".join([*lines, *_commands("$ opwright", typer.main.get_command(cli.app)), ""])


def _item(entry: Entry, indent: str) -> Iterator[str]:
    doc = re.sub(r"\s+", " ", entry.doc)
    yield (
        f"{indent}- **`{entry.name}`**"
        + f"`{entry.parameters}`" * bool(entry.parameters)
        + (f": {doc}" * bool(doc))
    )
    if plain := [f"`{x.name}`" for x in entry.members if not (x.parameters or x.doc)]:
        yield f"{indent}  - {', '.join(plain)}"
    for member in entry.members:
        if member.parameters or member.doc:
            yield from _item(member, indent + "  ")


def reference() -> str:
    lines = [_PREFACE]
    for section, entries in sections():
        lines += [f"## {section}\n", *(x for entry in entries for x in _item(entry, "")), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
    PROMISES.write_text(promises(), "utf-8")
    SCHEMA.write_text(json.dumps(blueprint.schema(), indent=1) + "\n", "utf-8")
