"""What a trace wrote to outside objects. It is taken back, and done again after each run."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from opwright.frontend.tracing.outside import stores
from opwright.frontend.tracing.outside.snapshot import Holding, Snapshot
from opwright.frontend.tracing.outside.stores import MISSING
from opwright.frontend.tracing.outside.varying import is_live, present

Contents = dict[Holding, dict[Any, Any]]


class Write(NamedTuple):
    holding: Holding
    key: Any
    """`MISSING` if it is to the container as a whole."""
    action: Callable[..., None]
    arguments: tuple[Any, ...]


def perform(writes: list[tuple[Any, ...]]) -> None:
    for action, *arguments in writes:
        action(*arguments)


def contents(snapshot: Snapshot) -> Contents:
    return {holding: holding.store.read() for holding in snapshot.holdings}


def take_back(snapshot: Snapshot, since: Contents | None = None) -> list[Write]:
    """Undoes the writes, all of them or those after `since`, and returns them."""
    found = []
    for holding in snapshot.holdings:
        old = holding.before | holding.lent
        if since is not None:
            old = since.get(holding, old) | {
                key: x for key, x in holding.lent.items() if _is_unlent(since, holding, key)
            }
        if not isinstance(holding.store, stores.Elements):
            found += _take_back_keys(snapshot, holding, old)
        elif not holding.is_whole and since is None:
            found += _take_back_appended(holding)
        elif not isinstance(holding.store.holder, tuple | frozenset):
            found += _take_back_elements(holding, old)
    return found


def differ(since: Contents, snapshot: Snapshot) -> bool:
    """Whether anything has been written since then."""
    found = take_back(snapshot, since)
    for write in found:
        if write.action is stores.extend:
            start = len(write.arguments[0])
            write.holding.appended += range(start, start + len(write.arguments[1]))
        write.action(*write.arguments)
    return bool(found)


def _is_unlent(contents: Contents, holding: Holding, key: Any) -> bool:
    return contents.get(holding, {}).get(key, MISSING) is holding.before.get(key, MISSING)


def return_loans(snapshot: Snapshot) -> None:
    for holding in snapshot.holdings:
        now = holding.store.read() if holding.lent else {}
        for key, stand_in in holding.lent.items():
            if now.get(key, MISSING) is stand_in:
                holding.store.put(holding.store.holder, key, holding.before.get(key, MISSING))


def _differs(now: Any, old: Any) -> bool:
    """Another thread's trace may have put a stand-in there."""
    if type(now) is bytes:
        return bool(now != old)
    return now is not old and (is_live(now) or present(now) is not old)


def _take_back_keys(snapshot: Snapshot, holding: Holding, old: dict[Any, Any]) -> list[Write]:
    store, now = holding.store, holding.store.read()
    if isinstance(store.holder, weakref.ref):
        return []
    if not store.is_named and holding.is_whole and isinstance(store, stores.Items):
        is_same = len(now) == len(old) and all(map(operator.is_, now, old))
        if not is_same:
            stores.refill(store.holder, old)
            return [Write(holding, MISSING, stores.refill, (store.holder, now))]
    keys = [*now, *old.keys() - now.keys()]
    # A change under any other name is another thread's, and is left alone.
    if store.is_named and not holding.is_whole:
        keys = [key for key in keys if (holding.name or key) in snapshot.names.stored]
    elif not holding.is_whole:
        keys = [key for key in keys if key in holding.wanted]
    found = []
    for key in keys:
        if _differs(new := now.get(key, MISSING), earlier := old.get(key, MISSING)):
            store.put(store.holder, key, earlier)
            found.append(Write(holding, key, store.put, (store.holder, key, new)))
    return found


def _take_back_appended(holding: Holding) -> list[Write]:
    """Of a list that the code only adds to, as other threads may too."""
    holder, positions = holding.store.holder, holding.appended
    added = [holder[n] for n in positions]
    for n in reversed(positions):
        del holder[n]
    holding.appended = []
    return [Write(holding, MISSING, stores.extend, (holder, added))] if added else []


def _take_back_elements(holding: Holding, old: dict[Any, Any]) -> list[Write]:
    holder, now, earlier = holding.store.holder, [*holding.store.read().values()], [*old.values()]
    keeps_start = len(now) >= len(earlier) and not any(map(_differs, now, earlier))
    if keeps_start and len(now) == len(earlier):
        return []
    stores.refill(holder, earlier)
    holding.appended = [n for n in holding.appended if n < len(earlier)]
    if keeps_start and not isinstance(holder, set):
        return [Write(holding, MISSING, stores.extend, (holder, now[len(earlier) :]))]
    return [Write(holding, MISSING, stores.refill, (holder, now))]
