"""Compiles a call of a builtin on plain values, without the search for it or its checks."""

import ast

from opwright.cortex.emitter import Case, Emitter, Known, Tests, Value
from opwright.cortex.support import Support
from opwright.cortex.syntax import Node
from opwright.cortex.templates import all_of, quote

_HAS_LENGTH = "X.__class__ is list or X.__class__ is str or X.__class__ is dict"
_OF_ONE_ARGUMENT: dict[str, tuple[type, str, Known]] = {
    "abs": (float, "abs(X)", Known.NUMBER),
    "sqrt": (float, "sqrt(X)", Known.NUMBER),
    "floor": (float, "0.0 + floor(X)", Known.WHOLE),
    "ceil": (float, "0.0 + ceil(X)", Known.WHOLE),
    "round": (float, "rounded(X)", Known.WHOLE),
    "upper": (str, "X.upper()", Known.ANYTHING),
    "lower": (str, "X.lower()", Known.ANYTHING),
}
"""For an argument of this type: the builtin's code, and what is known of the result."""


def builtin_cases(
    out: Emitter, support: Support, node: Node, name: str, args: list[Value]
) -> tuple[list[Case], Known]:
    """The cases, and what is known of the result."""
    cases = []
    tests, code, known = _inline(out, support, node, name, args)
    if tests is not None:
        cases.append(Case(tests, code, may_decline=name in ("sqrt", "floor", "ceil")))
    if function := support.plain_function(name, len(args)):
        cases.append(Case([], quote(node, "F(ARGS)", F=function, ARGS=[x.code for x in args])))
    if not cases:
        return [], Known.ANYTHING
    is_builtin = out.means_builtin(node, name)
    cases = [x._replace(tests=is_builtin + x.tests) for x in cases]
    return cases, Known.ANYTHING if cases[-1].tests else known


def _inline(
    out: Emitter, support: Support, node: Node, name: str, args: list[Value]
) -> tuple[Tests | None, ast.expr | None, Known]:
    codes = [x.code for x in args]
    if name == "len" and len(args) == 1:
        tests = [] if Known.SEQUENCE in args[0].known else [quote(node, _HAS_LENGTH, X=codes[0])]
        return tests, quote(node, "0.0 + len(X)", X=codes[0]), Known.WHOLE
    if name in _OF_ONE_ARGUMENT and len(args) == 1:
        kind, text, known = _OF_ONE_ARGUMENT[name]
        return out.is_a(kind, *args), quote(node, text, X=codes[0]), known
    if name in ("min", "max") and len(args) > 1:  # Python's own would skip a NaN.
        text = "min(ARGS) if NO_NAN else nan" if name == "min" else "max(ARGS) if NO_NAN else nan"
        no_nan = all_of(node, [quote(node, "X == X", X=x) for x in codes])
        return out.is_a(float, *args), quote(node, text, ARGS=codes, NO_NAN=no_nan), Known.NUMBER
    if function := support.scalar_function(name, len(args)):
        return out.is_a(float, *args), quote(node, "F(ARGS)", F=function, ARGS=codes), Known.NUMBER
    return None, None, Known.ANYTHING
