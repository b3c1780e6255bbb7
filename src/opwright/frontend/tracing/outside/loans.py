"""What is put in the place of an outside value while the traced code runs."""

from __future__ import annotations

import functools
import math
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from opwright.frontend.tensor.trees import leaves, map_leaves, sequence_like
from opwright.frontend.tracing.outside.guard import ATOMS, content
from opwright.frontend.tracing.outside.varying import (
    Observer,
    called,
    fixed,
    is_varying,
    stand_in_for,
)
from opwright.runtime import array_libraries
from opwright.runtime.context import current, setting, unwatched

_MOST_PLACES = 50_000
_LONGEST_TUPLE = 64
_LARGE_BYTES = 2**16
"""A larger array is an input from the start, since comparing it would slow every call."""
_NEVER_LENT = frozenset({bool, str, type(None), dict, OrderedDict, list, set, types.FunctionType})
CACHED_FUNCTION = type(functools.cache(len))

Fetch = Callable[[], str]
"""Writes the guard's lines that fetch a value, and gives its variable."""


class History:
    """What a function's earlier traces found outside, and so which places vary."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Hashable] = {}
        self.varying: set[Hashable] = set()
        self.takes_stand_ins = True

    def varies(self, place: Hashable, fingerprint: Hashable) -> bool:
        if len(self._seen) > _MOST_PLACES:
            self._seen.clear()
            self.varying.clear()
        if self._seen.setdefault(place, fingerprint) != fingerprint:
            self.varying.add(place)
        return place in self.varying


class Lender(Observer, Protocol):
    history: History
    lends: bool
    has_lent: bool
    visits: dict[int, Any]

    def add_root(self, value: Any) -> None: ...


def loan_for(snapshot: Lender, value: Any, path: Hashable, fetch: Fetch) -> Any:
    """It may be the value itself."""
    if type(value) is CACHED_FUNCTION:
        return _outside_the_trace(snapshot, value)
    if not snapshot.lends or type(value) in _NEVER_LENT:
        return value
    if value is math or (isinstance(value, types.BuiltinFunctionType) and value.__self__ is math):
        return _following(value) if snapshot.history.varying else value
    if issubclass(type(value), tuple):
        loan = _tuple_loan(snapshot, value, path, fetch)
    else:
        loan = _stand_in(snapshot, value, path, fetch)
    snapshot.has_lent |= loan is not value
    return loan


def _stand_in(snapshot: Lender, value: Any, path: Hashable, fetch: Fetch) -> Any:
    @functools.cache
    def variable() -> str:
        snapshot.expect_kind(name := fetch(), value)
        return name

    if (stand_in := stand_in_for(snapshot, value, variable)) is None:
        return value
    if not array_libraries.library_of(value):
        return stand_in if snapshot.history.varies(path, repr(value)) else value
    is_large = value.nbytes > _LARGE_BYTES
    return stand_in if is_large or snapshot.history.varies(path, hash(content(value))) else value


def _tuple_loan(snapshot: Lender, value: Any, path: Hashable, fetch: Fetch) -> Any:
    """A tuple of numbers and arrays, such as a pair of rates, is exchanged as a whole."""

    def item(n: int) -> str:
        return snapshot.guard.assign(f"{fetch()}[{n}]")

    is_rebuilt = type(value) is tuple or hasattr(value, "_fields")
    if not is_rebuilt or len(value) > _LONGEST_TUPLE:
        return value
    if not all(isinstance(x, (*ATOMS, np.ndarray)) for x in value):
        return value
    items = [
        _stand_in(snapshot, x, (path, n), functools.partial(item, n)) for n, x in enumerate(value)
    ]
    return sequence_like(value, items) if any(map(is_varying, items)) else value


def _following(value: Any) -> Any:
    """For the module `math` or one of its functions, which would fix their arguments."""
    if value is math:
        return types.SimpleNamespace(**{name: _following(x) for name, x in vars(math).items()})
    if type(value) is not type(len):
        return value
    return lambda *args, **kwargs: called(value, args, kwargs)


def _outside_the_trace(snapshot: Lender, function: Any) -> Callable[..., Any]:
    """A cache must keep real tensors. The guard asks it again, in case it has been cleared."""
    asked = set()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (current.watch and current.watch.snapshot is snapshot):
            return function(*args, **kwargs)
        if any(
            array_libraries.library_of(x) and id(x) not in snapshot.visits
            for x in leaves((args, kwargs))
        ):
            return function.__wrapped__(*args, **kwargs)  # No other call has this tensor.
        with unwatched():
            args, kwargs = map_leaves(fixed, (args, kwargs))
            with ExitStack() as stack:
                for name in ("trace", "watch", "capture"):
                    stack.enter_context(setting(name, None))
                for library in array_libraries.reporting().values():
                    stack.enter_context(library.untraced())
                result = function(*args, **kwargs)
            if (key := (args, *kwargs.items())) not in asked:
                asked.add(key)
                again = functools.partial(function, *args, **kwargs)
                snapshot.guard.expect(snapshot.guard.call(again), result)
            snapshot.add_root(result)
        return result

    vars(call).update(cache_clear=function.cache_clear, cache_info=function.cache_info)
    return call
