"""Functions written in Python, as Cortex calls them."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import opwright as ow
from opwright.cortex.conversion import (
    Converter,
    as_array,
    as_indices,
    as_tensor,
    converter_for,
    from_python,
)
from opwright.cortex.operators import live
from opwright.cortex.values import DENSE, TENSORS, fixed, leaves_of, mapped
from opwright.errors import ArgumentError, TraceError
from opwright.ir.dtypes import is_inexact
from opwright.nn import Module
from opwright.runtime.context import current, setting


class Builtin:
    """Takes and gives Cortex's own values. One that is not `traceable` is refused inside `jit`."""

    def __init__(self, name: str, function: Callable[..., Any], *, traceable: bool = True) -> None:
        self.__name__, self.function, self.traceable = name, function, traceable

    def __repr__(self) -> str:
        return f"<func {self.__name__}>"

    @cached_property
    def __signature__(self) -> inspect.Signature:
        function = self.function
        return inspect.signature(function.forward if isinstance(function, Module) else function)

    def bind(self, args: list[Any], keywords: dict[str, Any]) -> inspect.BoundArguments:
        try:
            return self.__signature__.bind(*args, **keywords)
        except TypeError as error:
            names = ", ".join(
                x.name + "..." * (x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
                for x in self.__signature__.parameters.values()
            )
            raise ArgumentError(f"Wrong arguments for {self.__name__}[{names}]: {error}.") from None

    def invoke(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        if not self.traceable and current.trace:
            raise TraceError(
                f"{self.__name__} would run only once in a compiled function. Call it outside."
            )
        try:
            return self._call(args, keywords)
        except TypeError:
            self.bind(args, keywords)
            raise

    def _call(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        return self.function(*args, **keywords)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """For Python and the library."""
        return mapped(live, self.invoke(from_python(args), from_python(kwargs)))


class Native(Builtin):
    """A function of the library, whose arguments and result are converted."""

    @cached_property
    def _converters(self) -> dict[str, Converter]:
        return {name: converter_for(x) for name, x in self.__signature__.parameters.items()}

    def _call(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        call = self.bind(args, keywords)
        given = leaves_of([args, keywords])
        tensors = [x for x in given if isinstance(x, TENSORS)]
        arrays = [name for name in call.arguments if self._converters[name] is as_array]
        if tensors or not arrays:
            result = self._converted_call(call)
            if _is_float32(result) and arrays and not any(is_inexact(x.dtype) for x in tensors):
                # Where the library falls back on its default float, Cortex has its own.
                result = self._converted_call(call, _as_float64, arrays)
            return from_python(result)
        # Numbers and arrays alone went in, so a single number comes out as a number.
        result = self._converted_call(call, as_tensor, arrays)
        if not _is_single(result):
            return from_python(result)
        if current.trace:
            if self.__name__ not in ow.__all__ or "key" in self._converters:
                return result  # A module's state or a draw decides it, anew on each call.
            call.arguments.update({name: mapped(fixed, x) for name, x in call.arguments.items()})
            with setting("trace", None):
                return from_python(self._converted_call(call, as_tensor, arrays).item())
        return from_python(result.item())

    def _converted_call(
        self, call: inspect.BoundArguments, special: Converter = as_array, names: Any = ()
    ) -> Any:
        values: dict[str, Any] = {}
        for name, value in call.arguments.items():
            parameter = call.signature.parameters[name]
            convert = special if name in names and name != "condition" else self._converters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                values[name] = tuple(map(convert, value))
            elif parameter.kind is parameter.VAR_KEYWORD:
                values[name] = {key: convert(x) for key, x in value.items()}
            elif name == "target" and "ignore_index" in self._converters:
                values[name] = _labels_or_probabilities(value, next(iter(values.values())))
            elif name == "targets" and call.arguments.get("loss") == "cross_entropy":
                values[name] = _labels_if_flat(convert(value))
            else:
                values[name] = convert(value)
        ready = inspect.BoundArguments(call.signature, values)
        return self.function(*ready.args, **ready.kwargs)


def _labels_or_probabilities(given: Any, logits: Any) -> Any:
    target = as_array(given)
    if isinstance(target, DENSE) and isinstance(logits, DENSE) and target.shape == logits.shape:
        return target if is_inexact(target.dtype) else target.astype(logits.dtype)
    return as_indices(given)


def _labels_if_flat(targets: Any) -> Any:
    return as_indices(targets) if isinstance(targets, DENSE) and targets.ndim == 1 else targets


def _is_float32(result: Any) -> bool:
    return isinstance(result, DENSE) and result.dtype == ow.float32


def _as_float64(value: Any) -> Any:
    value = as_tensor(value)
    return value.astype(ow.float64) if isinstance(value, DENSE) else value


def _is_single(result: Any) -> bool:
    return isinstance(result, ow.Tensor) and not result.shape and not result.requires_grad


def as_callable(value: Any) -> Any:
    """Anything callable, as something with `invoke`."""
    if hasattr(type(value), "invoke"):
        return value
    return Native(getattr(value, "__name__", type(value).__name__), value)
