"""Turns a snapshot into the lines of a guard: each place that was reached must be as it was."""

from collections.abc import Callable, Container
from functools import partial
from types import FunctionType
from typing import Any

from opwright.frontend.tracing.outside import stores
from opwright.frontend.tracing.outside.code import LENGTH
from opwright.frontend.tracing.outside.guard import all_same
from opwright.frontend.tracing.outside.snapshot import Holding, Snapshot, Visit, has_identity
from opwright.frontend.tracing.outside.varying import is_varying
from opwright.runtime.array_libraries import library_of


def require_unchanged(snapshot: Snapshot, written: Container[tuple[Holding, Any]]) -> None:
    for holding in snapshot.holdings:
        _require_values(snapshot, holding, written)
        _require_keys(snapshot, holding, written)
    for visit in snapshot.visits.values():
        snapshot.blame(next(filter(None, visit.names), None))
        if id(visit.value) in snapshot.read_arrays:
            snapshot.expect_kind(visit.variable(), visit.value)
            snapshot.expect_value(visit.variable(), visit.value)
        if library_of(visit.value) and not visit.is_pinned:
            snapshot.expect_facts(visit.value)


def _require_values(snapshot: Snapshot, holding: Holding, written: Container[Any]) -> None:
    guard, before = snapshot.guard, holding.before
    if holding.is_long:
        snapshot.blame(next(filter(None, holding.owner.names), None))
        holder = holding.owner.variable()
        values = f"{holder}.values()" if isinstance(holding.store, stores.Items) else holder
        guard.refuse(f"not {guard.call(all_same, values, guard.constant([*before.values()]))}")
        return
    for key in before if holding.is_whole else [x for x in before if x in holding.wanted]:
        # A store that left a value as it was shows in no comparison, so that value must stay.
        if key not in holding.reached and (holding, key) in written:
            continue
        snapshot.blame(holding.name_of(key))
        fetch = partial(snapshot.fetch, holding, key)
        if key in holding.lent:
            _require_lent(snapshot, holding.lent[key], before[key], fetch)
        elif (visit := holding.reached.get(key)) and not _is_plain_constant(visit):
            _require_object(snapshot, visit, fetch())
        else:
            guard.expect(snapshot.expression(holding, key), before[key])


def _is_plain_constant(visit: Visit) -> bool:
    """Such as a function or a class, which needs no variable and cannot change its own class."""
    is_instance = any(
        type(x.store) is stores.Attributes for x in visit.holdings
    ) and not isinstance(visit.value, FunctionType)
    is_instance |= has_identity(type(visit.value))
    return visit.is_pinned and not (is_instance or isinstance(visit.value, tuple | list))


def _require_lent(snapshot: Snapshot, lent: Any, value: Any, fetch: Callable[[], str]) -> None:
    guard = snapshot.guard
    if is_varying(lent):
        lent._variable()
    elif isinstance(lent, tuple):
        guard.expect_type(fetch(), value)
        guard.refuse(f"len({fetch()}) != {len(value)}")
        for n, item in enumerate(lent):
            if is_varying(item):
                item._variable()
            else:
                snapshot.expect_kind(variable := guard.assign(f"{fetch()}[{n}]"), item)
                snapshot.expect_value(variable, item)
    else:
        guard.expect(fetch(), value)


def _require_object(snapshot: Snapshot, visit: Visit, variable: str) -> None:
    if variable != visit.variable():
        snapshot.guard.refuse(f"{variable} is not {visit.variable()}")
    snapshot.guard.expect_type(visit.variable(), visit.value)


def _require_keys(snapshot: Snapshot, holding: Holding, written: Container[Any]) -> None:
    store, before = holding.store, holding.before
    snapshot.blame(next(filter(None, holding.owner.names), None))
    is_counted = isinstance(store, stores.Elements) and LENGTH in snapshot.uses_of(holding.owner)
    if holding.is_whole or is_counted:
        store.expect_keys(snapshot.guard, holding.owner.variable(), before)
    elif absent := frozenset(
        key
        for key in holding.wanted - before.keys()
        if snapshot.is_loaded(holding, key) or (holding, key) not in written
    ):
        store.expect_absent(snapshot.guard, holding.owner.variable(), absent)
