"""The outside objects that a trace's code can reach, as they were before that code ran."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import operator
import os
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from opwright.errors import Origin, caller
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import Composite, leaves
from opwright.frontend.tracing.outside import stores
from opwright.frontend.tracing.outside.code import (
    APPENDS,
    ESCAPES,
    LENGTH,
    OWN_BOOKKEEPING,
    Names,
    Owner,
    Use,
    owner_of_file,
    owner_of_module,
)
from opwright.frontend.tracing.outside.generators import GeneratorState
from opwright.frontend.tracing.outside.guard import ATOMS, GuardWriter, content
from opwright.frontend.tracing.outside.loans import CACHED_FUNCTION, History, loan_for
from opwright.frontend.tracing.outside.stores import MISSING, Store
from opwright.frontend.tracing.outside.varying import (
    VaryingArray,
    VaryingNumber,
    is_varying,
    present,
)
from opwright.runtime.array_libraries import library_for, library_of

MOST_OBJECTS = 50_000
_LONG = 64
"""A container with more items is compared in one call, and its numbers never become inputs."""

_STAND_INS = frozenset({VaryingNumber, VaryingArray})
_CONTENTS = "cell_contents"
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    CACHED_FUNCTION: ("__wrapped__",),
}
"""Objects that never change, and what they lead to."""
_VIEWS_OF_OTHERS = (
    *(
        type(view)
        for empty in (dict[Any, Any](), OrderedDict[Any, Any]())
        for view in (empty.keys(), empty.values(), empty.items())
    ),
    *(operator.attrgetter, operator.methodcaller),
)
_BUFFERS = ("array", "ctypes", "mmap")
_STANDARD_RECORDS = ("argparse", "collections", "configparser", "types", "weakref")


@dataclass(eq=False)
class Visit:
    """One outside object."""

    value: Any
    path: Hashable
    """Names it from one trace to the next."""
    variable: Callable[[], str]
    """Writes the lines that fetch it in the guard, if they are not there yet."""
    is_pinned: bool
    """A later call must find this very object. Otherwise one of the same structure will do."""
    names: set[str | None] = field(default_factory=set)
    """Those under which code meets it. None stands for any other way."""
    holdings: list[Holding] = field(default_factory=list)
    is_deep: bool = False


@dataclass(eq=False)
class Holding:
    """One store of an outside object, and which of its keys the code may read."""

    owner: Visit
    store: Store
    before: dict[Any, Any]
    number: int
    wanted: set[Any] = field(default_factory=set)
    """Keys that code asks for by name, whether they are there or not."""
    is_whole: bool = False
    reached: dict[Any, Visit | None] = field(default_factory=dict)
    lent: dict[Any, Any] = field(default_factory=dict)
    """The stand-ins that are in it for now."""
    appended: list[int] = field(default_factory=list)
    """The positions at which this thread has added to a list."""
    name: str | None = None
    """For a cell, its variable's."""

    def name_of(self, key: Any) -> str | None:
        """The name by which code would know the value under a key, or else its container."""
        own = self.name or (key if isinstance(key, str) else None)
        return own or next(filter(None, self.owner.names), None)

    @property
    def is_long(self) -> bool:
        return not self.store.is_named and self.is_whole and len(self.before) > _LONG


class Snapshot:
    def __init__(self, history: History, *, lends: bool, is_reused: bool) -> None:
        self.history, self.lends, self.guard = history, lends, GuardWriter()
        self.is_reused = is_reused
        """Whether later calls may use the trace. If not, only its writes matter."""
        self.visits: dict[int, Visit] = {}
        self.holdings: list[Holding] = []
        # Our own code calls these, and is not watched.
        self.names = Names(attributes={"forward"}, uses=defaultdict(set, forward={ESCAPES}))
        self.read_arrays: dict[int, tuple[Any, bytes]] = {}
        """Those whose values Python has seen, with the values."""
        self.generators: list[GeneratorState] = []
        self.opaque: list[tuple[Any, str]] = []
        """Objects that may change unseen, each with what the code is then taken to do."""
        self.keys: list[Any] = []
        """Tensors by which the code may look something up."""
        self.lifelines: list[Any] = []
        """Objects that the guard holds only weakly. Once one is gone, so is the trace."""
        self.has_lent = False
        self._mappings: dict[int, Holding] = {}
        self._ran: set[types.CodeType] = set()
        self._waiting: dict[types.CodeType, list[Visit]] = defaultdict(list)
        """Functions that have been reached, and have not run."""
        self._reflected: set[str] = set()
        self._by_name: dict[str | None, set[Holding]] = defaultdict(set)
        """The holdings in which a new use of a name may reach more. Under None, any name may."""
        self._pending: deque[Callable[[], Any]] = deque()

    # Growing

    def add_root(self, value: Any) -> None:
        if not issubclass(type(value), ATOMS):
            self._visit(value, None, None, None)
            self._drain()

    symbols: Any = None
    """Those of a trace whose sizes are symbolic."""

    def add_argument(self, value: Any, position: int) -> Any:
        """Gives what the code gets in its place. The call's key vouches for a pinned one."""
        self.blame(None)
        expression = f"call.objects[{position}]"
        fetch = functools.partial(self.guard.assign, expression)
        if not isinstance(value, float):
            visit = self._visit(value, None, expression, fetch, weakly=True)
            self._drain()
            if not visit.is_pinned and visit.variable() != fetch():
                self.guard.refuse(f"{fetch()} is not {visit.variable()}")
        elif (
            type(value) is float and (loan := loan_for(self, value, expression, fetch)) is not value
        ):
            return loan
        else:
            self.guard.expect(fetch(), value)
        return value

    def add_tensor_argument(self, value: Any, position: int) -> None:
        """For code that is given the caller's own tensor, whose attributes it can then read."""
        expression = f"call.values[{position}]"
        self._visit(value, None, expression, functools.partial(self.guard.assign, expression))
        self._drain()

    def has_run(self, code: types.CodeType) -> bool:
        return code in self._ran

    def knows_function(self, code: types.CodeType) -> bool:
        return code in self._waiting

    def add_code(self, code: types.CodeType, names: Names, variables: dict[str, Any]) -> Holding:
        """Before `code` first runs. Gives the holding of its globals."""
        self._ran.add(code)
        if owner_of_file(code.co_filename) is Owner.USER:
            self.names.origins = names.origins | self.names.origins
            self.names.tests_types |= names.tests_types
        own = self._globals(variables)
        own.wanted |= names.globals
        self.add_names(names)
        for function in self._waiting.pop(code, ()):
            self._enter_function(function)
        self._extend(own)
        self._drain()
        return own

    def add_names(self, names: Names) -> None:
        known = self.names
        fresh = {
            name for name, uses in names.uses.items() if not uses <= known.uses.get(name, set())
        }
        fresh |= (names.attributes - known.attributes) | (names.stored - known.stored)
        known.attributes |= names.attributes
        known.stored |= names.stored
        for name, uses in names.uses.items():
            known.uses[name] |= uses
        if names.is_reflective:
            fresh |= names.uses.keys() - self._reflected
            self._reflected |= names.uses.keys()
        affected = set[Holding]().union(*(self._by_name.get(name, ()) for name in (None, *fresh)))
        for holding in sorted(affected, key=lambda holding: holding.number):
            self._extend(holding)

    def widen(self, value: Any, *, deep: bool = False) -> None:
        """Code whose names are not known may read all of this object or, if `deep`, its parts."""
        if visit := self.visits.get(id(value)):
            self._widen(visit, deep)
            self._drain()

    def _widen(self, visit: Visit, deep: bool) -> None:
        kind = type(visit.value)
        if visit.is_deep or issubclass(kind, (type, types.FunctionType)):
            return
        is_module = kind is dict and isinstance(visit.holdings[0].store, stores.Variables)
        module = visit.value.get("__name__") if is_module else kind.__module__
        owner = owner_of_module(module)
        if is_module and (deep or owner is not Owner.USER):
            return
        if _package(module) in OWN_BOOKKEEPING:
            return
        visit.is_deep = deep
        for holding in visit.holdings:
            holding.is_whole = True
            self._extend(holding)
            for child in filter(None, holding.reached.values()):
                self._visit_again(child, None)
                if deep:
                    self._pending.append(functools.partial(self._widen, child, True))

    def _drain(self) -> None:
        while self._pending and len(self.visits) <= MOST_OBJECTS:
            self._pending.popleft()()

    def _globals(self, variables: dict[str, Any]) -> Holding:
        if id(variables) not in self.visits:
            visit = self._new_visit(variables, None, None)
            self._hold(visit, stores.Variables(variables))
        return self.visits[id(variables)].holdings[0]

    def _new_visit(self, value: Any, path: Hashable, fetch: Callable[[], str] | None) -> Visit:
        is_pinned = fetch is None or not self._is_replaceable(value, path)
        constant = functools.partial(self.guard.constant, value)
        if fetch is None or is_pinned:
            visit = Visit(value, id(value), constant, True)
        else:
            visit = Visit(value, path, functools.cache(fetch), False)
        self.visits[id(value)] = visit
        return visit

    def _is_replaceable(self, value: Any, path: Hashable) -> bool:
        kind = type(value)
        if issubclass(kind, Tensor):
            # A program knows which of the tensors that it holds on to share memory.
            is_own = library_of(value) is not None and value._base is None and self.lends
            self.has_lent |= (varies := is_own and self.history.varies(path, id(value)))
            return varies
        if library := library_of(value):
            return not library.defers and (library.reports_reads or library.is_readable(value))
        if hasattr(kind, "_followed") or kind in _LINKS:
            return False
        return issubclass(kind, CONTAINERS) or is_record(kind)

    def _visit(
        self,
        value: Any,
        name: str | None,
        path: Hashable,
        fetch: Callable[[], str] | None,
        *,
        weakly: bool = False,
    ) -> Visit:
        if (visit := self.visits.get(id(value))) is None:
            visit = self._new_visit(value, path, fetch)
            if weakly and fetch and visit.is_pinned and has_identity(type(value)):
                visit.variable = functools.cache(functools.partial(self._weakly, value, fetch))
                self.lifelines.append(value)
            self._pending.append(functools.partial(self._open, visit))
        elif fetch is None:
            self.pin(value)
        self._visit_again(visit, name)
        return visit

    def _weakly(self, value: Any, fetch: Callable[[], str]) -> str:
        """A model that has been replaced must not live on in a guard."""
        self.guard.refuse(f"{fetch()} is not {self.guard.call(weakref.ref(value))}")
        return fetch()

    def _visit_again(self, visit: Visit, name: str | None) -> None:
        if name not in visit.names:
            visit.names.add(name)
            self._pending.append(functools.partial(self._revisit, visit))

    def _revisit(self, visit: Visit) -> None:
        if issubclass(type(visit.value), types.ModuleType):
            self._globals(vars(visit.value)).owner.names |= visit.names
            visit = self.visits[id(vars(visit.value))]
        for holding in visit.holdings:
            for name in filter(None, visit.names):
                self._by_name[name].add(holding)
            self._extend(holding)

    def pin(self, value: Any) -> None:
        """Requires this very object wherever it was found."""
        if (visit := self.visits.get(id(value))) and not visit.is_pinned:
            self.guard.refuse(f"{visit.variable()} is not {self.guard.constant(value)}")

    def _hold(self, visit: Visit, store: Store, *, whole: bool = False) -> Holding:
        if shared := self._mappings.get(id(store.storage)):
            # Such as a dictionary that is its own `__dict__`.
            shared.is_whole = True
            visit.holdings.append(shared)
            if shared.owner is not visit:
                self.pin(visit.value)
                self.pin(shared.owner.value)
            self._pending.append(functools.partial(self._extend, shared))
            return shared
        before = store.read()
        if not _STAND_INS.isdisjoint(map(type, before.values())):  # Those of another thread.
            before = {key: present(x) for key, x in before.items()}
        visit.holdings.append(
            holding := Holding(visit, store, before, len(self.holdings), is_whole=whole)
        )
        if store.is_named and not (whole or isinstance(store, stores.Variables)):
            for name in before:
                self._by_name[name].add(holding)
        self.holdings.append(holding)
        if isinstance(store.storage, dict):
            self._mappings[id(store.storage)] = holding
        return holding

    def _open(self, visit: Visit) -> None:
        """Finds the stores of an object that has just been met."""
        value, kind = visit.value, type(visit.value)
        if issubclass(kind, Tensor):
            if value._base is not None:
                self._visit(value._base, None, None, None)
            if value._is_leaf_with_grad:
                self._hold(visit, stores.TensorAttributes(value))
        elif library := library_of(value):
            if library.reports_reads and not library.defers:
                self._hold(visit, stores.TensorAttributes(value))
            if self.is_reused and not library.reports_reads and library.is_readable(value):
                self.read_arrays.setdefault(id(value), (value, content(value)))
        elif issubclass(kind, type):
            if owner_of_module(value.__module__).is_followed:
                self._hold(visit, stores.ClassAttributes(value))
                for base in value.__bases__:
                    self._visit(base, None, None, None)
        elif kind is types.FunctionType:
            self._open_function(visit)
        elif kind in _LINKS:
            for link in _LINKS[kind]:
                if not issubclass(type(target := getattr(value, link)), (*ATOMS, types.ModuleType)):
                    self._visit(target, None, None, None)
        elif hasattr(kind, "_followed"):
            if value._followed:
                self._hold(visit, stores.Fields(value, value._followed), whole=True)
        elif not issubclass(kind, types.ModuleType):
            self._open_instance(visit)

    def _open_instance(self, visit: Visit) -> None:
        value, kind = visit.value, type(visit.value)
        owner = owner_of_module(kind.__module__)
        if issubclass(kind, dict | types.MappingProxyType):
            self._hold(visit, stores.Items(value))
        elif issubclass(kind, CONTAINERS):
            self._hold(visit, stores.Elements(value))
        elif issubclass(kind, ContextVar | weakref.ref):
            self._extend(self._hold(visit, stores.Referent(value), whole=True))
        elif value is os.environ:
            self._visit(vars(value)["_data"], None, None, None)
        elif kind in _VIEWS_OF_OTHERS:
            self._open_view(value)
        elif _package(kind.__module__) in _BUFFERS or kind is bytearray:
            with contextlib.suppress(TypeError):
                self._hold(visit, stores.Bytes(value), whole=True)
        self._note_state(value)
        is_composite = issubclass(kind, Composite)
        if owner is Owner.MACHINERY and not (is_composite or _package(kind.__module__) == "scipy"):
            return
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self._hold(visit, stores.Attributes(value), whole=is_composite)
        if slots := stores.slots_of(kind):
            self._hold(visit, stores.Fields(value, slots), whole=is_composite)
        self._visit(kind, None, None, None)

    def _open_view(self, value: Any) -> None:
        """A dictionary's view leads to the dictionary, and an `attrgetter` holds names."""
        parts = leaves(gc.get_referents(value)) if callable(value) else gc.get_referents(value)
        texts = {x for part in parts if isinstance(part, str) for x in part.split(".")}
        self.add_names(Names(attributes=texts, uses={text: {ESCAPES} for text in texts}))
        for part in parts:
            if isinstance(part, dict):
                self._visit(part, None, None, None)

    def _note_state(self, value: Any) -> None:
        """Of objects that change in code which cannot be watched."""
        kind = type(value)
        if not self.is_reused or owner_of_module(kind.__module__).is_followed:
            return
        if GeneratorState.serves(value):
            self.generators.append(GeneratorState(value))
        elif hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
            self.opaque.append((value, "takes from an iterator"))
        elif callable(value) and str(getattr(value, "__module__", "")).endswith("core.random"):
            self.opaque.append((value, "draws a random number"))  # MLX's state cannot be read.
        elif callable(value) and GeneratorState.serves(owner := getattr(value, "__self__", None)):
            self._visit(owner, None, None, None)

    def _open_function(self, visit: Visit) -> None:
        function = visit.value
        if not owner_of_file(function.__code__.co_filename).is_followed:
            # A wrapper of ours or of Python's leads to what it wraps.
            for cell in function.__closure__ or ():
                if callable(inner := stores.Fields(cell, [_CONTENTS]).read()[_CONTENTS]):
                    self._visit(inner, None, None, None)
            return
        if vars(function) or owner_of_file(function.__code__.co_filename) is Owner.USER:
            self._hold(visit, stores.Attributes(function))
        if function.__code__ in self._ran:
            self._enter_function(visit)
        else:
            self._waiting[function.__code__].append(visit)

    def _enter_function(self, visit: Visit) -> None:
        function, code = visit.value, visit.value.__code__
        if owner_of_file(code.co_filename) is Owner.USER:
            fields = [
                x for x in ("__code__", "__defaults__", "__kwdefaults__") if getattr(function, x)
            ]
            self._extend(self._hold(visit, stores.Fields(function, fields), whole=True))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.visits and name != "__class__":
                holding = self._hold(
                    self._new_visit(cell, None, None), stores.Fields(cell, [_CONTENTS])
                )
                holding.name = name
                self._by_name[name].add(holding)
                self._extend(holding)

    def uses_of(self, visit: Visit) -> set[Use]:
        known = self.names.uses
        return {x for name in visit.names for x in known.get(name or "") or [ESCAPES]}

    def _extend(self, holding: Holding) -> None:
        """Reaches whatever the names so far ask of one store."""
        visit, store = holding.owner, holding.store
        if holding.is_whole:
            pass
        elif holding.name:
            if holding.name in self.names.uses or holding.name in self.names.stored:
                holding.wanted.add(_CONTENTS)
        elif isinstance(store, stores.Variables):
            uses = self.uses_of(visit)
            holding.wanted |= {key for kind, key in uses if kind == "attribute"}
            if ESCAPES in uses:
                holding.wanted |= self.names.attributes
                self._by_name[None].add(holding)
            if not self._reflected.isdisjoint(visit.names) and ESCAPES in uses:
                self._pending.append(functools.partial(self._widen, visit, False))
        elif store.is_named:
            holding.wanted = self.names.attributes
            if isinstance(store, stores.ClassAttributes):
                # Python calls these with no name in the code.
                for key, x in holding.before.items():
                    if key not in holding.reached and _is_special_method(key, x):
                        self._reach(holding, key)
            elif not self._reflected.isdisjoint(visit.names):
                self._pending.append(functools.partial(self._widen, visit, False))
        else:
            uses = self.uses_of(visit)
            if isinstance(store, stores.Items) and all(kind == "item" for kind, _ in uses):
                holding.wanted |= {key for _, key in uses}
            else:
                is_unread = _only_grows(store.holder) and uses <= {*APPENDS, LENGTH}
                holding.is_whole = not is_unread
        keys = holding.before.keys() if holding.is_whole else holding.before.keys() & holding.wanted
        if len(keys) > len(holding.reached) or not holding.is_whole:
            for key in [key for key in keys if key not in holding.reached]:
                if holding.is_whole or self.is_loaded(holding, key):
                    self._reach(holding, key)

    def is_loaded(self, holding: Holding, key: Any) -> bool:
        return not holding.store.is_named or (holding.name or key) in self.names.uses

    def _reach(self, holding: Holding, key: Any) -> None:
        value, store = holding.before[key], holding.store
        path = (holding.owner.path, key if isinstance(key, str | int) else id(key))
        holding.reached[key] = None
        if not (isinstance(key, ATOMS) or _is_registered_class(key)):
            self._visit(key, None, None, None)
            self.keys += [key] if library_of(key) else []
        if isinstance(store.holder, set | frozenset) and _is_registered_class(value):
            return
        if holding.is_long:
            if not issubclass(type(value), ATOMS):
                holding.reached[key] = self._visit(value, None, None, None)
            return
        fetch = functools.partial(self.fetch, holding, key)
        stand_in = loan_for(self, value, path, fetch) if store.is_writable else value
        # Another thread may have changed the place, or have lent it a stand-in of its own.
        if stand_in is not value and store.read().get(key) is value:
            self.lend(holding, key, stand_in)
        elif value is not MISSING and not issubclass(type(value), ATOMS):
            name = holding.name or (key if store.is_named and not holding.is_whole else None)
            is_variable = bool(holding.name) or isinstance(store, stores.Variables)
            holding.reached[key] = self._visit(value, name, path, fetch, weakly=is_variable)

    def fetch(self, holding: Holding, key: Any) -> str:
        return self.guard.assign(self.expression(holding, key))

    def expression(self, holding: Holding, key: Any) -> str:
        return holding.store.fetch(self.guard, holding.owner.variable(), key)

    def lend(self, holding: Holding, key: Any, stand_in: Any) -> None:
        holding.lent[key] = stand_in
        holding.store.put(holding.store.holder, key, stand_in)

    # Guarding

    def blame(self, name: str | None) -> None:
        """Says what the guard's next lines are about, for the warning if they keep failing."""
        self.guard.subject = name, self.names.origins.get(name) if name else caller()

    def origin_of(self, value: Any) -> Origin | None:
        """The user's line that names an object, or a method of it."""
        related = (
            visit
            for visit in self.visits.values()
            if visit.value is value
            or (type(visit.value) in _LINKS and getattr(visit.value, "__self__", None) is value)
        )
        origins = (self.names.origins.get(name or "") for x in related for name in x.names)
        return next(filter(None, origins), None)

    def expect_facts(self, array: Any) -> None:
        variable, array = self.variable_for(array), present(array)
        library = library_for(array)
        self.guard.expect_type(variable, array)
        self.guard.expect_equal(self.guard.call(library.facts, variable), library.facts(array))

    def expect_kind(self, variable: str, value: Any) -> None:
        (self.guard.expect_form if library_of(value) else self.guard.expect_type)(variable, value)

    def expect_value(self, variable: str, value: Any) -> None:
        if not library_of(value):
            self.guard.expect(variable, value)
            return
        _, values = self.read_arrays.setdefault(id(value), (value, content(value)))
        self.guard.expect_equal(self.guard.call(content, variable), values)

    def variable_for(self, value: Any) -> str:
        if is_varying(value):
            return str(value._variable())
        visit = self.visits.get(id(value))
        return visit.variable() if visit else self.guard.constant(value)

    def export(self, value: Any) -> int:
        """Where the guard will put whatever then stands in this object's place."""
        return self.guard.export(self.variable_for(value), present(value))


def _is_registered_class(value: Any) -> bool:
    """A library's class in a set or among keys is there to be looked up, and not to be read."""
    return issubclass(type(value), type) and owner_of_module(value.__module__) is not Owner.USER


def _only_grows(container: Any) -> bool:
    return isinstance(container, list) or (type(container) is deque and container.maxlen is None)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def has_identity(kind: type) -> bool:
    """Whether its instances are the user's, each unlike any other, and can be held weakly."""
    is_plain = owner_of_module(kind.__module__).is_followed and not issubclass(kind, type)
    hashing: object = kind.__hash__
    return is_plain and hashing is object.__hash__ and bool(kind.__weakrefoffset__)


def _is_special_method(name: str, value: Any) -> bool:
    return name.startswith("__") and callable(value)


def is_record(kind: type) -> bool:
    """Whether its instances are compared by what they hold, as a dataclass's are."""
    is_plain = owner_of_module(kind.__module__).is_followed or kind.__module__ in _STANDARD_RECORDS
    return kind is types.SimpleNamespace or (is_plain and type(kind.__eq__) is types.FunctionType)
