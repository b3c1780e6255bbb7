"""Running a module once on stand-ins, and noting each call of an op of the catalogue."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.blueprint.errors import BlueprintError, shown
from opwright.blueprint.format.entries import CatalogueEntry, entries
from opwright.blueprint.format.scans import CARRY, SCAN, SLICE
from opwright.blueprint.shapes.outcomes import Form
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.tensor import Array, Live, Tensor, traced
from opwright.frontend.tensor.trees import arranged_as, leaves, map_leaves, present, refilled
from opwright.frontend.tracing.primitive import Primitive
from opwright.frontend.tracing.trace import Trace
from opwright.ir import dtypes
from opwright.ir.node import Node, placeholder
from opwright.ops.create import with_one_shape
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current, setting


@dataclass(eq=False)
class Value:
    """An input, an array from outside, or one result of a call."""

    form: Form
    source: "Call | None" = None
    position: int = 0
    is_weak: bool = False
    array: Array = None


@dataclass(eq=False)
class Call:
    entry: CatalogueEntry
    arguments: dict[str, Any]
    """Inputs and options by name. An array is a `Value`."""
    within: "Call | None" = None
    """The scan whose step made it."""
    results: list[Value] = field(default_factory=list)


class Recording(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]
    updates: dict[Value, Value]
    """For an array from outside that was overwritten, what it holds at the end."""


@dataclass
class _Holder:
    """What one of the traced code's tensors holds at present."""

    tensor: Array
    value: Value | None
    """None once another view of its memory has been written to."""
    node: Node | None
    sharers: "list[_Holder]"


def unrecordable(why: str) -> BlueprintError:
    return BlueprintError("unknown_op", None, f"This module cannot become a blueprint. {why}")


def recorded(function: Callable[..., Any], forms: list[Form]) -> Recording:
    return _Recorder().run(function, forms)


class _Recorder:
    def __init__(self) -> None:
        self._trace = Trace("from_module")
        self._holders: dict[int, _Holder] = {}
        self._outside: dict[int, Value] = {}
        self._within: Call | None = None
        self._entries = {x.function: x for x in entries().values()}
        self._entries[METHODS["getitem"]] = entries()["getitem"]
        self._entries[ow.telemetry.metric] = entries()["telemetry_metric"]

    def run(self, function: Callable[..., Any], forms: list[Form]) -> Recording:
        inputs, outputs = list(map(Value, forms)), list[Value]()

        def body() -> None:
            result = function(*map(self._tensor_of, inputs))
            for item in _flat(result):
                if not library_of(item):
                    raise unrecordable(f"It must return arrays, and not {shown(item)}.")
                outputs.append(self._value_of(item))

        self._trace.recorder = self._called
        with setting("autocast", None):
            self._trace.run(body, (), {}, gradients=True)
        ends = {x: self._value_of(x.array) for x in self._outside.values()}
        return Recording(inputs, outputs, {x: end for x, end in ends.items() if end is not x})

    # Tensors and their values

    def _tensor_of(self, value: Value, sharers: list[_Holder] | None = None) -> Tensor:
        tensor = self._stand_in(value)
        self._hold(tensor, value, sharers)
        return tensor

    def _stand_in(self, value: Value) -> Tensor:
        """Only shapes and dtypes matter here, so no graph is kept from one op to the next."""
        return traced(self._trace, placeholder(*value.form), weak=value.is_weak)

    def _hold(self, tensor: Array, value: Value, sharers: list[_Holder] | None = None) -> None:
        holder = _Holder(tensor, value, getattr(tensor, "_node", None), sharers or [])
        holder.sharers.append(holder)
        self._holders[id(tensor)] = holder

    def _value_of(self, array: Array) -> Value:
        if id(array) not in self._holders:
            self._capture(array)
        holder = self._holders[id(array)]
        if holder.value is None or holder.node is not getattr(array, "_node", None):
            raise unrecordable("It reads a tensor that was changed through another view of it.")
        return holder.value

    def _capture(self, array: Array) -> None:
        if isinstance(array, Live):
            raise unrecordable("It must call ow.telemetry.metric in forward, and not before.")
        if isinstance(array, Tensor) and array._array is None:
            raise unrecordable(
                "It computes something outside the catalogue, such as a write to a slice, "
                "checkpoint, a sparse product or a gradient."
            )
        library = library_of(array)
        assert library is not None
        is_leaf = isinstance(array, Tensor) and array._is_leaf_with_grad
        if library.requires_grad(array) and not is_leaf:
            raise unrecordable("It holds a tensor that was computed from parameters beforehand.")
        self._outside[id(array)] = Value(Form(*library.describe(array)), array=array)
        self._hold(array, self._outside[id(array)])

    # Calls

    def _called(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current.autocast is not None:
            raise unrecordable("It turns on autocast, which a blueprint cannot say.")
        if op is METHODS["assign"]:
            return self._assign(*args)
        if op is METHODS["detach"]:
            return self._note(entries()["stop_gradient"], {"x": args[0]}, is_view=True)
        if op is METHODS["getitem"]:
            return self._index(*args)
        if op is ow.scan:
            return self._scan(*args, **kwargs)
        if op is ow.tensor and not isinstance(args[0] if args else kwargs["data"], Tensor):
            with setting("trace", None):
                constant = op(*args, **kwargs)
            return constant.clone()
        if op in (ow.zeros, ow.ones):
            args = with_one_shape(args)
        if entry := self._entries.get(op):
            return self._note(entry, _by_name(entry, args, kwargs))
        assert isinstance(op, Primitive)
        if op._gradient or kwargs.get("key") is not None:
            raise unrecordable(
                f"{op.signature.name} has a gradient or a key of its own. Add it to the catalogue "
                "with blueprint.register."
            )
        own = map_leaves(lambda x: self._tensor_of(self._value_of(x)) if library_of(x) else x, args)
        return op._body(*own, **kwargs)

    def _note(self, entry: CatalogueEntry, given: Mapping[str, Any], is_view: bool = False) -> Any:
        call, stand_ins = Call(entry, {}, self._within), dict[int, Array]()
        for name, argument in given.items():
            if name in entry.inputs:
                argument = map_leaves(self._operand, argument)
            elif any(isinstance(x, Tensor) for x in leaves(argument)):
                raise unrecordable(f"The {name} of {entry.name} must be fixed, and not a tensor.")
            call.arguments[name] = argument

        def stand_in(x: Any) -> Any:
            return self._stand_in(x) if isinstance(x, Value) else x

        arguments = map_leaves(stand_in, call.arguments)
        for name in given.keys() & entry.inputs.keys():
            stand_ins |= zip(map(id, leaves(arguments[name])), leaves(given[name]), strict=True)
        result = self._unrecorded(entry.call, arguments)

        def tensor(x: Tensor) -> Tensor:
            value = Value(Form(x.shape, x.dtype), call, len(call.results), x._weak)
            call.results.append(value)
            viewed = given["x"] if is_view else stand_ins.get(id(x if x._base is None else x._base))
            return self._tensor_of(
                value, None if viewed is None else self._holders[id(viewed)].sharers
            )

        return map_leaves(tensor, result)

    def _unrecorded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._trace.recorder = None
        try:
            return function(*args, **kwargs)
        finally:
            self._trace.recorder = self._called

    def _operand(self, x: Any) -> Any:
        if not library_of(x) and not isinstance(x, Live):
            return x.item() if isinstance(x, np.generic) else x
        value = self._value_of(x)
        if current.records_gradients or not dtypes.is_inexact(value.form.dtype):
            return value
        stop = Call(entries()["stop_gradient"], {"x": value}, self._within)
        stop.results.append(Value(value.form, stop, 0, value.is_weak))
        return stop.results[0]

    def _index(self, x: Tensor, index: Any) -> Any:
        items = list(index) if isinstance(index, tuple) else [index]
        arrays = [n for n, item in enumerate(items) if library_of(item) or isinstance(item, list)]
        if not arrays:
            return self._note(entries()["getitem"], {"x": x, "index": list(map(_spelled, items))})
        at, indices = arrays[0], ow.tensor(items[arrays[0]])
        rest = [*items[:at], slice(None), *items[at + 1 :]]
        if indices.dtype == ow.bool or not all(
            item is None or item is ... or isinstance(item, slice) for item in rest
        ):
            raise unrecordable("An index may hold one array, among slices. See take_along_axis.")
        return ow.take(x[tuple(rest)], indices, at - len(items) if ... in rest[:at] else at)

    def _scan(self, step: Callable[..., Any], carry: Any, xs: Any, **options: Any) -> Any:
        # The real scan checks the step, and says which dtype a number in the carry takes.
        returned = self._unrecorded(ow.scan, step, carry, xs, **options)
        ends, axis = present(returned[0]), options.get("axis", 0)
        starts = list(map(_like, present(carry), ends))
        scan = Call(SCAN, {"sequences": list(map(self._operand, present(xs)))}, self._within)
        self._within = scan
        try:
            rows = [self._note(SLICE, {"x": x, "axis": axis}) for x in present(xs)]
            carries = [self._note(CARRY, {"x": x}) for x in starts]
            scan.arguments["carries"] = list(map(self._value_of, carries))
            following, y = step(refilled(carry, carries), refilled(xs, rows))
            following = map(_like, present(arranged_as(carry, following)), ends)
            stacked = map(_like, present(y), present(returned[1]))
            scan.arguments["following"] = list(map(self._operand, following))
            scan.arguments["stacked"] = list(map(self._operand, stacked))
        finally:
            self._within = scan.within
        scan.arguments |= {name: x for name, x in options.items() if x}
        results = enumerate(present(returned))
        scan.results += [Value(Form(x.shape, x.dtype), scan, n) for n, x in results]
        return refilled(returned, list(map(self._tensor_of, scan.results)))

    def _assign(self, target: Tensor, source: Array) -> None:
        before = self._value_of(target)
        if isinstance(source, Tensor) and not source._weak:
            source = ow.broadcast_to(source.astype(target.dtype), target.shape)
        else:
            source = ow.full(target.shape, source, target.dtype)
        holder = self._holders[id(target)]
        if not current.records_gradients and before.source and dtypes.is_inexact(target.dtype):
            raise unrecordable("It overwrites a result under no_grad.")
        for other in holder.sharers:
            other.value = None
        holder.value = self._value_of(source)


def _by_name(
    entry: CatalogueEntry, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Each argument that is not its default, and the mode, whose default in a blueprint differs."""
    if kwargs.get("key") is not None:
        raise unrecordable(f"It gives {entry.name} a key.")
    given = inspect.Signature(list(entry.parameters.values())).bind(*args, **kwargs).arguments
    found = {}
    for name, parameter in entry.parameters.items():
        value = given.get(parameter.name, parameter.default)
        if name == "requires_grad" and value:
            raise unrecordable("It makes a tensor that requires a gradient in forward.")
        is_default = type(value) is type(parameter.default) and value == parameter.default
        if name in entry.inputs or (
            name in entry.options and (name == "training" or not is_default)
        ):
            found[name] = value
    return found


def _flat(result: Any) -> list[Any]:
    return [y for x in result for y in _flat(x)] if isinstance(result, tuple | list) else [result]


def _like(x: Any, model: Tensor) -> Array:
    """A number as an array, and a weak tensor as one that has the model's dtype for good."""
    if not library_of(x):
        return ow.full((), x, model.dtype)
    return x.astype(model.dtype) if getattr(x, "_weak", False) else x


def _spelled(item: Any) -> Any:
    if isinstance(item, slice):
        return item.start, item.stop, item.step
    return "..." if item is ... else item
