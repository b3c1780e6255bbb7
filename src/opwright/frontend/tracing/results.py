"""Python values of a trace, with their tensors taken out as the graph's outputs."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from opwright.errors import NewParameterError, TraceError, UnfusableError
from opwright.frontend.tensor.probabilities import kind_of, marked_as
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import map_leaves
from opwright.frontend.tracing.outside.guard import ATOMS, Found
from opwright.frontend.tracing.outside.template import Template
from opwright.frontend.tracing.outside.varying import (
    fixed,
    for_user,
    is_live,
    is_unguarded,
    is_varying_number,
)
from opwright.ir import dtypes, ops
from opwright.ir.node import Node, cast
from opwright.runtime.array_libraries import library_of


class Recorder(Protocol):
    """What a result needs of the trace that it leaves."""

    name: str
    watch: Any
    originals: dict[int, Any]
    views_of_numpy: dict[int, tuple[Tensor, Node]]

    @property
    def found(self) -> Any: ...
    def adopt(self, value: Any) -> Tensor: ...
    def read(self, tensor: Tensor) -> Node: ...
    def has_made(self, value: Any) -> bool: ...
    def source_of(self, tensor: Tensor) -> int | None: ...


class _Output:
    def __init__(self, position: int) -> None:
        self.position = position


class _Fetched(_Output):
    """An outside value, by its position among those that the guard found."""


class Viewed(_Fetched):
    """A view of a real tensor, which must go on sharing its memory."""

    def __init__(self, position: int, steps: Sequence[Node]) -> None:
        self.position = position
        self.steps = map_leaves(fixed, [(x.op, x.attr, x.shape) for x in steps])

    def of(self, x: Any) -> Any:
        x = x[...]  # Under `no_grad`, even a view of the whole has no gradient.
        for op, attr, shape in self.steps:
            if op is ops.SLICE:
                axis, start, stride = attr
                x = x[(*[slice(None)] * axis, slice(start, None, stride))]
                x = x[(*[slice(None)] * axis, slice(shape[axis]))]
            elif op is ops.STOP_GRADIENT:
                x = x.detach()
            elif op is ops.PERMUTE:
                x = x.permute(attr)
            else:
                x = x.reshape(shape) if op is ops.RESHAPE else x.broadcast_to(shape)
        return x


class Finished:
    """A result that its library makes from an output, or from a value that the guard has found."""

    def __init__(self, source: Tensor | int, finish: Callable[[Any], Any]) -> None:
        self.source, self.finish = source, finish


class _Finished(_Output):
    def __init__(self, source: _Output, finish: Callable[[Any], Any]) -> None:
        self.source, self.finish = source, finish


class Result:
    """What a traced function returned. Every array in it becomes an output."""

    def __init__(self, trace: Recorder, returned: Any) -> None:
        self.nodes: list[Node] = []
        self.paths: list[Sequence[Any]] = []
        """For each node, the id of its tensor's base, and the views that lead from there."""
        self._trace: Recorder | None = trace
        self._finished: dict[int, _Output] = {}
        self._template = self._taken(returned)
        self._trace, self._finished = None, {}

    def _taken(self, value: Any) -> Any:
        return map_leaves(self._take, value, keeps_classes=True)

    def _take(self, leaf: Any) -> Any:
        assert self._trace
        if library_of(leaf):
            return self._output(self._trace.adopt(leaf))
        leaf = for_user(leaf)
        if is_varying_number(leaf) and (is_unguarded(leaf) or not is_live(leaf)):
            return fixed(leaf)
        if issubclass(type(leaf), ATOMS):
            return leaf
        return self._hole(leaf) or self._checked(Template(leaf, self._hole))

    def _output(self, tensor: Tensor) -> _Output:
        assert self._trace
        node = self._trace.read(tensor)
        is_own = tensor._base is None or _has_history(tensor)
        self.paths.append([id(tensor)] if is_own else [id(tensor._base), *tensor._steps])
        self.nodes.append(cast(node, dtypes.default_dtype(node.dtype)) if tensor._weak else node)
        output = _Output(len(self.nodes) - 1)
        return _Finished(output, partial(marked_as, kind)) if (kind := kind_of(tensor)) else output

    def _hole(self, part: Any) -> _Output | None:
        trace = self._trace
        assert trace
        if type(part) is Finished:
            if isinstance(part.source, int):
                return _Finished(_Fetched(part.source), part.finish)
            if id(part.source) not in self._finished:
                self._finished[id(part.source)] = self._output(part.source)
            return _Finished(self._finished[id(part.source)], part.finish)
        part = for_user(trace.originals.get(id(part), part))
        if is_unguarded(part):
            fixed(part)
        if trace.watch and (is_live(part) or id(part) in trace.watch.snapshot.visits):
            return _Fetched(trace.watch.snapshot.export(part))
        if trace.has_made(part):
            return self._output(trace.adopt(part))
        return None

    def _checked(self, template: Template) -> Template:
        assert self._trace
        cells = (cell for function in template.functions for cell in function.__closure__ or ())
        held = gc.get_referents(*cells)
        if any(map(is_live, held)):
            raise TraceError(f"{self._trace.name} keeps a function that holds a stand-in.")
        if any(map(self._trace.has_made, held)):
            raise UnfusableError(self._trace.name, "keeps a function that holds one of its tensors")
        return template

    @property
    def is_one_array(self) -> bool:
        return type(self._template) is _Output

    def fill(self, outputs: Sequence[Any], found: Found = ()) -> Any:
        if type(self._template) is _Output:
            return outputs[0]
        if type(self._template) is _Finished:
            return _filled(outputs, found, self._template)
        if type(self._template) is tuple and all(type(x) is _Finished for x in self._template):
            return tuple([_filled(outputs, found, x) for x in self._template])
        return map_leaves(partial(_filled, outputs, found), self._template, keeps_classes=True)


def _filled(outputs: Sequence[Any], found: Found, leaf: Any) -> Any:
    """Not a closure, which would refer to itself and keep the outputs until a collection."""
    if type(leaf) is Template:
        return leaf.fill(partial(_filled, outputs, found))
    if type(leaf) is _Finished:
        return leaf.finish(_filled(outputs, found, leaf.source))
    if type(leaf) is Viewed:
        return leaf.of(found[leaf.position])
    if isinstance(leaf, _Output):
        return (found if type(leaf) is _Fetched else outputs)[leaf.position]
    return leaf


class Stored(Result):
    """What it put into outside objects. A tensor from outside stays the very same one."""

    def __init__(self, trace: Recorder, value: Any, arguments: Mapping[int, int]) -> None:
        """`arguments` gives, for the id of a stand-in, the position of what it stands for."""
        self._arguments = arguments
        super().__init__(trace, value)
        self._arguments = {}

    def _taken(self, value: Any) -> Any:
        return self._checked(Template(value, self._hole))

    def _hole(self, part: Any) -> _Output | None:
        if id(part) in self._arguments:
            return _Fetched(self._arguments[id(part)])
        if view := self._view_of_outside(part):
            return view
        hole, watch = super()._hole(part), self._trace and self._trace.watch
        if watch and not hole and issubclass(type(part), Tensor) and part._array is not None:
            watch.serves_once("keeps a new tensor")  # Another call would have made another.
        return hole

    def _view_of_outside(self, part: Any) -> _Output | None:
        trace = self._trace
        assert trace
        if not (trace.watch and trace.has_made(part)):
            return None
        tensor = trace.adopt(part)
        if (
            _is_parameter(part)
            and trace.source_of(tensor) is None
            and id(part) not in trace.originals
        ):
            raise NewParameterError(trace.name)
        if tensor._base is not None and _has_history(tensor):
            return None
        base = tensor if tensor._base is None else tensor._base
        if id(base) in trace.views_of_numpy:
            trace.watch.prefer_eager("keeps a tensor that shares memory with a NumPy array")
        position = trace.source_of(base)
        # Only the arrays of libraries that report their reads have views with gradients.
        if position is None or not (
            (library := library_of(trace.found[position])) and library.reports_reads
        ):
            return None
        return _Fetched(position) if tensor is base else Viewed(position, tensor._steps)


def _has_history(view: Tensor) -> bool:
    """A detached view that has been written to."""
    return view._detachment is not None and view._detachment.history is not None


def _is_parameter(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x._is_leaf_with_grad
    return bool(
        getattr(x, "_is_param", False) or (x.requires_grad and x._base is None and x.is_leaf)
    )


class Deferred(NamedTuple):
    """Something for Python to do after each run."""

    action: Callable[..., Any]
    arguments: Result


def perform(deferred: Sequence[Deferred], outputs: Sequence[Any], found: Found) -> None:
    """`outputs` are those of all their arguments, in order."""
    start = 0
    for action, arguments in deferred:
        end = start + len(arguments.nodes)
        action(*arguments.fill(outputs[start:end], found))
        start = end
