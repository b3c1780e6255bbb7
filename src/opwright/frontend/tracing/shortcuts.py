"""One generated function for a call like an earlier one. It sorts nothing and builds no key.

    def shortcut(args, kwargs):
        if len(args) != 3 or kwargs: return
        a0, a1, a2 = args
        if a2 is not c2 and not same(a2, c2): return     # an option
        if a1 is a0: return                              # one array, or two
        if guard(None) is None: return                   # what the code reads from outside
        outputs = stub(a0, a1)                           # the forms, and then the run
        return None if outputs is None else outputs[0]

The text depends only on the kinds of the arguments, so few are ever compiled.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from opwright.frontend.tensor.probabilities import Kind, kind_of
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.outside.guard import ATOMS, same
from opwright.frontend.tracing.traced import Traced, in_one_library
from opwright.runtime.array_libraries import library_of

Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Gives None for a call that it does not serve."""

_MOST_ARGUMENTS = 12


def shortcut_for(traced: Traced, call: Arguments) -> Shortcut | None:
    """None unless the call is just one operation on its arguments."""
    given = [*call.args, *call.kwargs.values()]
    libraries = {x for x in call.libraries if x}
    has_more = traced.stages or traced.draws or traced.device or not traced.is_plain
    if has_more or call.objects or len(given) > _MOST_ARGUMENTS or len(libraries) != 1:
        return None
    library, arrays = in_one_library(call)
    if library.defers or (traced.guard and traced.guard.reads_call):
        return None
    names = [None] * len(call.args) + list(call.kwargs)
    lines, passed = [], []
    known: dict[str, Any] = {"names": tuple(call.kwargs), "same": same, "fill": traced.result.fill}
    for n, (name, value) in enumerate(zip(names, given, strict=True)):
        if library_of(value):
            earlier = [m for m in range(n) if library_of(given[m])] * call.signature.is_watched
            lines += [f"if a{n} is {'not ' * (value is given[m])}a{m}: return" for m in earlier]
            if call.signature.is_watched and hasattr(type(value), "_mark"):
                lines.append(f"if kind_of(a{n}) != {kind_of(value)!r}: return")
            passed += [f"a{n}"] * all(value is not given[m] for m in earlier)
        elif type(value) is float and (name is None or call.signature.may_vary(name)):
            lines.append(f"if type(a{n}) is not float: return")
            passed.append(f"number(array(a{n}))")
        elif _is_constant(value) and name != "key":
            known[f"c{n}"] = value
            lines.append(f"if a{n} is not c{n} and not same(a{n}, c{n}): return")
        else:
            return None
    if len(passed) != len(arrays) or not (stub := library.stub(traced.operation, arrays)):
        return None
    known |= {"stub": stub, "number": library.from_numpy, "array": np.array}
    known |= {"kind_of": kind_of, "Kind": Kind}
    if traced.guard:
        known["guard"] = traced.guard.check
    source = _source(len(call.args), len(call.kwargs), tuple(lines), tuple(passed))
    guard = "if (found := guard(None)) is None: return" if traced.guard else "found = ()"
    result = "outputs[0]" if traced.result.is_one_array else "fill(outputs, found)"
    exec(_compiled(source.format(guard=guard, result=result)), known)
    shortcut: Shortcut = known.pop("shortcut")
    return shortcut


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return isinstance(value, (*ATOMS, np.dtype)) and not isinstance(value, np.floating)


def _source(count: int, named: int, lines: tuple[str, ...], passed: tuple[str, ...]) -> str:
    names = "".join(f"a{n}, " for n in range(count + named))
    body = [
        f"if len(args) != {count} or {'tuple(kwargs) != names' if named else 'kwargs'}: return",
        f"{names}= {'*args, *kwargs.values()' if named else 'args'}",
        *lines,
        "{guard}",
        f"outputs = stub({', '.join(passed)})",
        "return None if outputs is None else {result}",
    ]
    return "\n    ".join(["def shortcut(args, kwargs):", *body])


@lru_cache(256)
def _compiled(source: str) -> Any:
    return compile(source, __file__, "exec")
