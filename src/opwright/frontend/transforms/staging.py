"""Functions that are traced on every call, because each call brings a new closure.

That is how `scan`, `checkpoint` and the like run outside `primitive` and `jit`. The tracing is
repeated, but a graph that was seen before is not planned or compiled again.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from opwright.errors import Error, GradientError, TraceError
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.tape import TENSORS, private_copy
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import Copies, leaves, map_leaves
from opwright.frontend.tracing import dynamo
from opwright.frontend.tracing.jit import Variant
from opwright.frontend.tracing.outside.guard import Found
from opwright.frontend.tracing.outside.loans import History
from opwright.frontend.tracing.outside.varying import fixed
from opwright.frontend.tracing.state import StatefulTrace
from opwright.frontend.tracing.trace import Trace
from opwright.frontend.tracing.watched import Watched
from opwright.runtime.array_libraries import (
    ArrayLibrary,
    common_library,
    library_of,
    readable_or_blank,
    settled,
)
from opwright.runtime.context import current
from opwright.runtime.operation import operation_for


class _SingleCall(StatefulTrace):
    """It serves one call, so even another library's arrays can be inputs and get gradients."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.given: dict[int, tuple[ArrayLibrary, Array]] = {}
        """By position among the inputs."""

    defer = Trace.defer

    def take(self, value: Any) -> Any:
        library = library_of(value)
        if library is None or library is TENSORS:
            return value
        if id(value) not in self._captured:
            self.given[len(self.slots)] = (library, value)
            with library.untraced():
                tensor = TENSORS.from_numpy(readable_or_blank(library, value))
            self._captured[id(value)] = value, self.bind(tensor, None)
        return self._captured[id(value)][1]

    def _takes_input(self, array: Array) -> bool:
        return isinstance(array, Tensor)

    def constant(self, array: Array) -> Tensor:
        library = library_of(array := fixed(array))
        return self.take(array) if library and not library.yields else super().constant(array)


class StagedCall:
    """One call that has been traced, and is ready to run."""

    def __init__(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, is_loop: bool = False
    ) -> None:
        given = map_leaves(settled, (args, kwargs))
        self.trace = trace = _SingleCall(name)
        copies = Copies((args, kwargs), lambda x: trace.take(settled(fixed(x))))
        self.found: Found = ()
        # No tensor can leave a loop's body, and PyTorch code on fake tensors is watched already.
        if is_loop or current.watch:
            self.result = trace.run(
                function, copies.tree[0], copies.tree[1], current.records_gradients
            )
            copies.write_back()
        else:
            watched = Watched(History(), lends=False, is_reused=False)
            roots = [function, *(x for x in leaves(given) if not library_of(x))]
            try:
                self.result = watched.run(
                    trace, roots, function, copies, gradients=current.records_gradients
                )
            except Exception:
                watched.keep_plain_effects()
                raise
            self.found = watched.snapshot.guard.found
        self.variant = Variant(trace, self.result, {}, operation_for)
        libraries = [library for leaf in leaves(given) if (library := library_of(leaf))]
        self.library = common_library(
            name, [*libraries, *(x for x, _ in trace.given.values())], TENSORS
        )

    def run(self) -> Any:
        trace, variant, library = self.trace, self.variant, self.library
        if library is TENSORS or library.yields:
            return self.result.fill(_on_tensors(trace, variant, library, self.found), self.found)
        return variant.finish(library.call(variant.operation, self.foreign_arrays), self.found)

    @functools.cached_property
    def foreign_arrays(self) -> list[Array]:
        return _foreign_arrays(self.trace, self.variant, self.library)


def run_staged(
    name: str, function: Callable[..., Any], args: Any, kwargs: Any, *, is_loop: bool = False
) -> Any:
    """Calls a function that needs a trace, in one of its own if there is none."""
    if dynamo.is_reading_python():
        return dynamo.call_outside_graph(run_staged, name, function, args, kwargs, is_loop=is_loop)
    if current.trace:
        return function(*args, **kwargs)
    return StagedCall(name, function, args, kwargs, is_loop).run()


def run_loop(name: str, loop: Callable[..., Any], body: Any, args: Any, kwargs: Any) -> Any:
    """`loop(body, ...)`, where `body` may be written in our functions or in PyTorch's."""
    libraries = {library_of(x) for x in leaves((args, kwargs))}
    is_on_torch = any(library and library.name == "PyTorch" for library in libraries)

    def as_pytorch_code() -> Any:
        translated = functools.partial(loop, METHODS["from_torch"](body))
        if current.capture and not current.trace:  # It may read any tensor of the code around it.
            return current.capture.on_our_tensors(translated, args, kwargs)
        return run_staged(name, translated, args, kwargs, is_loop=True)

    try:
        return run_staged(name, functools.partial(loop, body), args, kwargs, is_loop=True)
    except TraceError:
        if is_on_torch:  # PyTorch code may have met one of our tensors, in a loop within this one.
            with suppress(Exception):
                return as_pytorch_code()
        raise
    except (AttributeError, TypeError) as error:
        # So PyTorch's functions and methods answer a tensor of ours.
        if isinstance(error, Error) or not is_on_torch:
            raise
    return as_pytorch_code()


def _on_tensors(
    trace: _SingleCall, variant: Variant, library: ArrayLibrary, found: Found
) -> list[Array]:
    tensors = [slot.first_value for slot in trace.slots]
    if variant.overlapping(tensors, range(len(tensors)), variant.written):
        raise TraceError(f"{trace.name} updates memory that it also reaches through another array.")
    if variant.differentiable:
        # The backward pass cannot see writes to another library's arrays.
        for n in trace.given.keys() - variant.written:
            tensors[n] = private_copy(tensors[n])
    outputs = variant.run(tensors, found)
    if library is TENSORS or variant.differentiable:
        return outputs
    return [library.from_numpy(TENSORS.to_numpy(output)) for output in outputs]


def _foreign_arrays(trace: _SingleCall, variant: Variant, library: ArrayLibrary) -> list[Array]:
    if variant.differentiable:
        raise GradientError(
            f"{trace.name} uses Opwright tensors that require a gradient, so it cannot take part "
            f"in the autodiff of {library.name}."
        )
    own = {n: array for n, (owner, array) in trace.given.items() if owner is library}
    if variant.written:
        raise TraceError(
            f"{trace.name} cannot update an array in place when it runs on {library.name}."
        )
    arrays = [
        own[n] if n in own else library.from_numpy(TENSORS.to_numpy(slot.first_value).copy("K"))
        for n, slot in enumerate(trace.slots)
    ]
    keys = [library.take_keys(variant.draws, arrays)] if variant.draws else []
    return [*arrays, *keys]
