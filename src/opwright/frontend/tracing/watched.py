"""Tracing a call so that the trace knows when it holds, and what Python must do after each run."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from opwright.compiler.dump import is_dumping
from opwright.errors import UnfusableError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import Copies
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.families import Symbols
from opwright.frontend.tracing.outside import writes
from opwright.frontend.tracing.outside.conditions import require_unchanged
from opwright.frontend.tracing.outside.guard import Guard
from opwright.frontend.tracing.outside.loans import History
from opwright.frontend.tracing.outside.stores import refill
from opwright.frontend.tracing.outside.template import Template
from opwright.frontend.tracing.outside.varying import is_varying, present
from opwright.frontend.tracing.outside.watch import Watch, print_later
from opwright.frontend.tracing.results import Deferred, Result, Stored
from opwright.frontend.tracing.trace import Trace
from opwright.ir.assumptions import assuming
from opwright.runtime.context import setting

_Made = TypeVar("_Made")


class StandInError(Exception):
    """A stand-in for an outside value did not serve, and the value itself must be used."""


class Watched:
    """One attempt to trace a call. Afterwards, outside objects are as they were before it."""

    def __init__(
        self,
        history: History,
        symbols: Symbols | None = None,
        *,
        lends: bool,
        is_reused: bool = True,
    ) -> None:
        self.watch = Watch(history, self._defer, lends=lends, is_reused=is_reused)
        self.snapshot, self.symbols = self.watch.snapshot, symbols
        self.snapshot.symbols = symbols
        self.writes: list[writes.Write] = []
        self.trace: Trace | None = None
        self._given: set[int] = set()

    def _defer(self, action: Callable[..., Any], *args: Any) -> None:
        assert self.trace
        if self.trace.scope:  # A loop's body has no values to show.
            self.watch.serves_once("prints inside a loop")
            action(*args)
        else:
            self.trace.after_each_run(action, *args)

    def arguments(self, call: Arguments, stand_ins: Sequence[Any]) -> Copies:
        """The call's arguments, as the traced code gets them."""
        objects = ((n, x) for n, x in enumerate(call.objects) if type(x) is not int)
        given = [self.snapshot.add_argument(x, n) for n, x in objects]
        floats, ints = (x for x in given if isinstance(x, float)), None
        if self.symbols:
            ints = (length for (length,) in self.symbols.shapes[len(call.values) :])
        return Copies(call.replaced(iter(stand_ins), floats, ints))

    def run(
        self,
        trace: Trace,
        roots: Sequence[Any],
        function: Callable[..., Any],
        copies: Copies,
        *,
        gradients: bool,
        call: Arguments | None = None,
    ) -> Result:
        """`roots` are the outside objects from which the code can reach all others."""
        self.trace, trace.watch, trace.given_values = trace, self.watch, call.values if call else ()
        self._given = set(map(id, trace.given_values))
        try:
            for root in roots:
                self.snapshot.add_root(root)
            with trace.entered(gradients), setting("watch", self.watch):
                with self.watch.running():
                    returned = trace.call(function, *copies.tree)
                result = Result(trace, returned)
                self.writes = writes.take_back(self.snapshot)
                self._repeat_writes(trace, copies, call)
        except BaseException:
            with setting("watch", self.watch):
                self.writes += writes.take_back(self.snapshot)
            raise
        finally:
            writes.return_loans(self.snapshot)
            trace.given_values = ()
        if (self.snapshot.has_lent or self.symbols) and self.snapshot.names.tests_types:
            raise StandInError
        changed = self.watch.changed_arrays()
        if changed and self.snapshot.lends and (self.snapshot.has_lent or trace.captures):
            raise StandInError  # The program would read the array only after the write.
        return result

    def _repeat_writes(self, trace: Trace, copies: Copies, call: Arguments | None) -> None:
        guard, places = self.snapshot.guard, {}
        actions: list[tuple[Any, ...]] = []
        for write in self.writes:
            holder, *rest = write.arguments
            if id(holder) in self.snapshot.visits:  # The trace must not keep it alive.
                places[id(token := object())] = self.snapshot.export(holder)
                holder = token
            actions.append((write.action, holder, *rest))
        changed = copies.changed()
        if call and changed:
            actions += [(refill, copy, copy.copy()) for _, copy in changed]
            for n, (container, (_, copy)) in enumerate(
                zip(call.containers(), copies.pairs, strict=True)
            ):
                places[id(copy)] = guard.export(guard.assign(f"call.containers()[{n}]"), container)
        elif changed:
            actions += [(refill, copy, copy.copy()) for _, copy in changed]
            places |= {
                key: guard.export(guard.constant(x), x) for key, x in copies.originals.items()
            }
        if actions:
            trace.deferred.append(Deferred(writes.perform, Stored(trace, (actions,), places)))

    def guard(self) -> Guard:
        snapshot, guard, trace = self.snapshot, self.snapshot.guard, self.trace
        assert trace
        require_unchanged(snapshot, {(write.holding, write.key) for write in self.writes})
        snapshot.blame(None)
        # Two places that held different containers must not have come to hold the same one.
        for written in {write.holding.owner for write in self.writes}:
            for other in snapshot.visits.values():
                is_alike = other is not written and type(other.value) is type(written.value)
                if is_alike and not (other.is_pinned and written.is_pinned):
                    guard.refuse(f"{other.variable()} is {written.variable()}")
        # An argument that was no key of a dictionary must not have become one.
        if trace.runs_on_torch and (keys := frozenset(map(id, snapshot.keys)) - self._given):
            guard.refuse(f"not {guard.constant(keys)}.isdisjoint(map(id, call.values))")
        for read, expected in trace.guards.values():
            guard.expect_equal(guard.call(read), expected)
        return guard.compile()

    def keep_plain_effects(self) -> None:
        """After an error, what the code had done so far stays done, unless it needs a tensor."""
        trace = self.trace
        if trace is None:
            return
        for action, arguments in trace.deferred:
            if action is print_later and not arguments.nodes:
                action(*arguments.fill((), self.snapshot.guard.found))
        outside = self.snapshot.visits
        for write in self.writes:
            if not _holds_stand_ins(trace, write.arguments[1:], outside):
                template = Template(
                    write.arguments, lambda x: [x] if is_varying(x) or id(x) in outside else None
                )
                write.action(*template.fill(lambda hole: present(hole[0])))


def _holds_stand_ins(trace: Trace, value: Any, outside: Any = ()) -> bool:
    def is_stand_in(x: Any) -> bool | None:
        is_traced = issubclass(type(x), Tensor) and x._trace is trace
        return True if is_traced or trace.has_made(x) else False if id(x) in outside else None

    return any(Template(value, is_stand_in).holes.values())


def attempted(
    history: History,
    attempt: Callable[[Watched], _Made],
    symbols: Symbols | None = None,
    *,
    lends: bool,
) -> _Made:
    """Traces with stand-ins for what varies or, if the code cannot take them, without."""
    if symbols:
        watched = Watched(history, symbols, lends=lends and history.takes_stand_ins)
        try:
            with assuming(symbols.assumptions):
                return attempt(watched)
        except Exception:  # If the fault is the code's own, it comes again with plain sizes.
            if is_dumping():
                traceback.print_exc()
            watched.watch.rewind()
    watched = Watched(history, lends=lends and history.takes_stand_ins)
    try:
        with assuming(None):
            return attempt(watched)
    except UnfusableError:
        watched.watch.rewind()
        raise
    except Exception as error:
        if not (watched.snapshot.has_lent or isinstance(error, StandInError)):
            watched.keep_plain_effects()
            raise
    watched.watch.rewind()
    made = attempted(history, attempt, lends=False)
    history.takes_stand_ins = False
    return made
