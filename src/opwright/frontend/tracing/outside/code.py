"""Whose a code object is, and which names it can reach the world by."""

import dis
import enum
import functools
import os
import sys
import sysconfig
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from opwright import errors
from opwright.errors import Origin

_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_OUR_MODELS = (
    *("blending", "data", "gpt", "metrics", "networks", "nn", "train"),
    *("optim/lr_scheduler", "optim/optimizer", "optim/rules", "optim/scaler"),
    *("blueprint/builder/grafting", "blueprint/run/module", "clifford/layer", "clifford/torch"),
)
_OUR_GRAPH_CODE = "nn/means"
_ARRAY_LIBRARIES = ("jax", "jaxlib", "ml_dtypes", "mlx", "numpy", "scipy", "sympy", "torch")
_THEIR_MODELS = ("torch/nn/", "torch/distributions/", "torch/optim/")
_READING_BY_NAME = frozenset({"__dict__", "__getattribute__", "getattr", "hasattr"})
_WRITING_BY_NAME = frozenset({"__dict__", "__setattr__", "delattr", "setattr"})
_ALL_AT_ONCE = frozenset({"vars", "dir", "globals", "attrgetter", "format", "format_map"})
_CALLS = ("CALL", "PRECALL")

Use = tuple[str, Any]
ESCAPES: Use = ("escapes", None)
"""The value is passed on, so anything may be done with it."""
LENGTH: Use = ("length", None)
OWN_BOOKKEEPING = frozenset(
    {
        "abc",
        "contextlib",
        "enum",
        "importlib",
        "inspect",
        "linecache",
        "logging",
        "pathlib",
        "random",
        "re",
        "signal",
        "traceback",
        "typing",
        "warnings",
    }
)
"""What these parts of the standard library read and write does not bear on a result."""
APPENDS = frozenset({("attribute", "append"), ("attribute", "extend")})


class Owner(enum.Enum):
    USER = enum.auto()
    MODELS = enum.auto()
    """Layers and optimizers, ours or installed. They are followed, but are not edited."""
    MACHINERY = enum.auto()
    """Our compiler, and the array libraries. What they do depends on their arguments alone."""
    STANDARD = enum.auto()

    @property
    def is_followed(self) -> bool:
        return self in (Owner.USER, Owner.MODELS)


@functools.cache
def owner_of_file(file: str) -> Owner:
    if file.startswith(_PACKAGE):
        path = file.removeprefix(_PACKAGE).replace(os.sep, "/")
        is_model = path.startswith(_OUR_MODELS) and not path.startswith(_OUR_GRAPH_CODE)
        return Owner.MODELS if is_model else Owner.MACHINERY
    _, is_installed, path = file.replace(os.sep, "/").rpartition("-packages/")
    if is_installed:
        is_library = path.partition("/")[0] in _ARRAY_LIBRARIES
        return (
            Owner.MACHINERY if is_library and not path.startswith(_THEIR_MODELS) else Owner.MODELS
        )
    return Owner.STANDARD if file.startswith((_STANDARD, "<frozen ")) else Owner.USER


@functools.cache
def owner_of_module(name: object) -> Owner:
    if file := getattr(sys.modules.get(str(name)), "__file__", None):
        return owner_of_file(file)
    return Owner.STANDARD if str(name) in sys.stdlib_module_names else Owner.USER


@dataclass
class Names:
    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    uses: dict[str, set[Use]] = field(default_factory=lambda: defaultdict(set))
    """For each name that is loaded, what is done with its value next."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """Where each name is first met."""
    imports: set[str] = field(default_factory=set)
    tests_types: bool = False
    """It compares what `type` gives, which no stand-in can answer for."""
    is_reflective: bool = False
    """It may reach attributes whose names are not in it."""


def names_of(code: CodeType) -> Names:
    """A pattern that is not known here counts as an escape, which only makes the guard longer."""
    return _names_of(code, code.co_filename)  # Code from two files may compare equal.


@functools.lru_cache(maxsize=4096)
def _names_of(code: CodeType, _: str) -> Names:
    names = Names()
    steps = [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for n, step in enumerate(steps):
        kind, name, after = step.opname, step.argval, steps[n + 1 : n + 5]
        if kind == "IMPORT_NAME":
            names.imports.add(name)
        elif kind == "MATCH_CLASS":
            names.is_reflective = True
        elif step.opcode in dis.hasname or (step.opcode in dis.hasfree and "DEREF" in kind):
            if kind.endswith(("_GLOBAL", "_NAME")):
                names.globals.add(name)
            elif "DEREF" not in kind:
                names.attributes.add(name)
            line = step.positions and step.positions.lineno
            names.origins.setdefault(name, Origin(code.co_filename, line or code.co_firstlineno))
            if kind.startswith(("STORE", "DELETE")):
                names.stored.add(name)
            else:
                is_counted = after[0].opname in _CALLS and _called_on(steps, n) == "len"
                names.uses[name].add(LENGTH if is_counted else _use(after))
                names.tests_types |= (kind, name) == ("LOAD_GLOBAL", "type") and _is_compared(
                    steps[n:]
                )
                names.is_reflective |= _is_reflective(name, after)
    texts = {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
    if not _WRITING_BY_NAME.isdisjoint(names.uses):
        names.attributes |= texts
        names.stored |= texts
    if not _READING_BY_NAME.isdisjoint(names.uses):
        names.attributes |= texts
        for text in texts:
            names.uses[text].add(ESCAPES)
    return names


def _called_on(steps: list[dis.Instruction], n: int) -> Any:
    """The global that is loaded just before the chain of attributes which ends at step `n`."""
    while n and steps[n].opname == "LOAD_ATTR" and not steps[n].is_jump_target:
        n -= 1
    is_plain = n and steps[n - 1].opname == "LOAD_GLOBAL" and not steps[n].is_jump_target
    return steps[n - 1].argval if is_plain else None


def _is_compared(steps: list[dis.Instruction]) -> bool:
    """For code that starts with `type`: all but `type(self)` and `type(x).__name__`."""
    end = next((n for n, step in enumerate(steps) if step.opname == "CALL"), None)
    return end is not None and steps[1].argval != "self" and steps[end + 1].opname != "LOAD_ATTR"


def _is_constant(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _use(after: list[dis.Instruction]) -> Use:
    if len(after) > 1 and _is_constant(after[0]) and isinstance(after[0].argval, str):
        is_item = after[1].opname in ("BINARY_SUBSCR", "STORE_SUBSCR") or after[1].argrepr == "[]"
        return ("item", after[0].argval) if is_item else ESCAPES
    if not after or after[0].opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
        return ESCAPES
    given = next((n for n, step in enumerate(after[1:]) if not _is_constant(step)), 0)
    if after[0].argval == "get" and given and after[1 + given].opname in _CALLS:
        return "item", after[1].argval
    return "attribute", after[0].argval


def _is_reflective(name: str, after: list[dis.Instruction]) -> bool:
    if name == "__dict__":
        return _use(after)[0] != "item" and after[0].opname != "CONTAINS_OP"
    if name not in _READING_BY_NAME | _WRITING_BY_NAME:
        return name in _ALL_AT_ONCE
    # `getattr(self.config, "beta")` spells its name out.
    rest = [step for step in after[1:] if step.opname != "LOAD_ATTR"]
    is_spelled = len(rest) > 1 and _is_constant(rest[0]) and isinstance(rest[0].argval, str)
    return not (is_spelled and (rest[1].opname in _CALLS or _is_constant(rest[1])))
