"""The ops that a node can name, read off the op library's signatures."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

import opwright as ow
from opwright.blueprint.errors import BlueprintError, shown, suggestion
from opwright.blueprint.format import weights
from opwright.blueprint.format.weights import Weights
from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import Primitive
from opwright.frontend.tracing.trace import node_of, wrap

_ALIASES = {
    "convolution_1d": "conv1d",
    "fourier_transform": "fft",
    "reduce_max": "max",
    "reduce_mean": "mean",
    "reduce_sum": "sum",
    "swish": "silu",
    "view": "reshape",
}
_RENAMED = {"indices_or_sections": "sections"}
_NOT_OPTIONS = ("device", "requires_grad", "key")
_FAMILIES = (
    "opwright.ops.",
    "opwright.telemetry",
    "opwright.frontend.transforms.derivatives",
    "opwright.frontend.tracing.views",
)
_Primitive = TypeVar("_Primitive", bound=Primitive)

REQUIRED = inspect.Parameter.empty


class Input(NamedTuple):
    kind: Literal["required", "optional", "many", "weight", "state"]
    can_be_absent: bool


class Option(NamedTuple):
    type: Any
    default: Any


@dataclass(frozen=True, eq=False)
class CatalogueEntry:
    name: str
    function: Callable[..., Any]
    parameters: dict[str, inspect.Parameter]
    inputs: dict[str, Input]
    options: dict[str, Option]
    weights: Weights | None
    results: int | None
    """None if it depends on the options or the shapes."""
    is_users: bool = False

    @property
    def sizes(self) -> tuple[str, ...]:
        return self.weights.sizes if self.weights else ()

    @property
    def is_registered(self) -> bool:
        return self.name in entries() and entries()[self.name].function is self.function

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Takes inputs and options by name."""
        args, kwargs = list[Any](), {}
        for name, parameter in self.parameters.items():
            value = arguments.get(name, parameter.default)
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += value if isinstance(value, list | tuple) else [value]
            elif parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return self.function(*args, **kwargs)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:  # A user's annotation may name something that only a type checker sees.
        return inspect.signature(function)


def _is_array(annotation: Any) -> bool:
    return annotation in (Array, Tensor, Tensor | None) or annotation in ("Array", "Tensor")


def _holds_arrays(annotation: Any) -> bool:
    is_sequence = typing.get_origin(annotation) in (Sequence, list, tuple)
    return is_sequence and _is_array(typing.get_args(annotation)[0])


def _is_op(function: Any) -> bool:
    """It gives arrays, and takes no function."""
    if not callable(function) or not function.__module__.startswith(_FAMILIES):
        return False
    signature = _signature(function)
    given = signature.return_annotation
    return (_is_array(given) or _holds_arrays(given)) and not any(
        x.annotation is Tensor for x in signature.parameters.values()
    )


def _is_users_input(parameter: inspect.Parameter) -> bool:
    """Where there is no annotation to say so, it is an array unless its default is something."""
    if parameter.annotation not in (REQUIRED, Any):
        return _is_array(parameter.annotation) or _holds_arrays(parameter.annotation)
    is_positional = parameter.kind is not parameter.KEYWORD_ONLY
    return is_positional and (parameter.default is REQUIRED or parameter.default is None)


def entry_for(name: str, function: Callable[..., Any], *, is_users: bool = False) -> CatalogueEntry:
    signature = _signature(function)
    parameters = {
        _RENAMED.get(x.name, x.name): x
        for x in signature.parameters.values()
        if x.kind is not x.VAR_KEYWORD
    }
    inputs: dict[str, Input] = {}
    options: dict[str, Option] = {}
    for port, x in parameters.items():
        if (
            _is_users_input(x)
            if is_users
            else _is_array(x.annotation) or _holds_arrays(x.annotation)
        ):
            if x.kind is x.VAR_POSITIONAL or _holds_arrays(x.annotation):
                inputs[port] = Input("many", False)
            else:
                inputs[port] = Input(
                    "optional" if x.default is None else "required", x.default is None
                )
        elif is_users or port not in _NOT_OPTIONS:
            is_typed = x.annotation is not REQUIRED and not isinstance(x.annotation, str)
            options[port] = Option(x.annotation if is_typed else _like(x.default), x.default)

    found, results = weights.OF_LIBRARY.get(name), _count(signature.return_annotation)
    if is_users:
        shapes = getattr(function, "shapes", None)
        found = shapes and weights.from_signature(name, shapes, list(parameters), options)
        results = len(shapes.outputs) if shapes else results
    if found:
        for port in found.starts:
            inputs[port] = inputs[port]._replace(kind="state" if port in found.state else "weight")
        added = {**dict.fromkeys(found.sizes, int | None), **found.settings}
        options = {name: Option(kind, None) for name, kind in added.items()} | options
    return CatalogueEntry(name, function, parameters, inputs, options, found, results, is_users)


def _like(default: Any) -> Any:
    """The type of an option that has only its default to go by."""
    return {bool: bool, int: float, float: float, str: str}.get(type(default), Any)


def _count(annotation: Any) -> int | None:
    if _is_array(annotation):
        return 1
    items = typing.get_args(annotation)
    return len(items) if typing.get_origin(annotation) is tuple and ... not in items else None


def _getitem(x: Array, index: Sequence[Any]) -> Array:
    """`x[index]`. An item is a number, null, "...", or a slice as [start, stop, step]."""
    items = (... if i == "..." else slice(*i) if isinstance(i, tuple) else i for i in index)
    return x[tuple(items)]


def _metric(name: str, field: str) -> Array:
    """What a probe last recorded, such as its "grad_variance"."""
    return wrap(node_of(ow.telemetry.metric(name, field)))


@functools.cache
def entries() -> dict[str, CatalogueEntry]:
    public = {name: getattr(ow, name) for name in ow.__all__}
    functions = {name: x for name, x in (METHODS | public).items() if _is_op(x)}
    functions |= {"getitem": _getitem, "telemetry_metric": _metric}
    found = {name: entry_for(name, x) for name, x in functions.items()}
    return dict(sorted((found | {x: found[name] for x, name in _ALIASES.items()}).items()))


def entry_named(name: str, node: str | None) -> CatalogueEntry:
    if name not in entries():
        raise BlueprintError(
            "unknown_op",
            node,
            f"Node {node!r} names the op {shown(name)}, which is not in the catalogue."
            + suggestion(name, list(entries())),
        )
    return entries()[name]


def entry_of(function: Callable[..., Any]) -> CatalogueEntry:
    """For one of the library's functions, or for any primitive, registered or not."""
    if known := next((x for x in entries().values() if x.function is function), None):
        return known
    if not isinstance(function, Primitive):
        raise DTypeError(
            f"A node's op must be a name or an ow.primitive, not {shown(function)}. For another "
            "library's function, see register_primitive."
        )
    return entry_for(function.__name__, function, is_users=True)  # type: ignore[attr-defined]


def register(primitive: _Primitive, name: str | None = None) -> _Primitive:
    """Lets blueprints name a primitive of your own. It also works as a decorator."""
    entry = entry_of(primitive)
    name = name or entry.name
    if not name.isidentifier():
        raise ArgumentError(f"An op cannot be named {name!r}. Give register a name.")
    if name in entries() and not entries()[name].is_users:
        raise ArgumentError(f"The library has an op named {name!r}. Give register another name.")
    entries()[name] = replace(entry, name=name, is_users=True)
    return primitive


def catalogue() -> dict[str, dict[str, Any]]:
    """For each op's name, its inputs, options and outputs, as data that JSON can hold."""
    return {name: _described(entry) for name, entry in entries().items()}


def _described(entry: CatalogueEntry) -> dict[str, Any]:
    options = {}
    for name, option in entry.options.items():
        options[name] = {"schema": schema_of(option.type), "required": option.default is REQUIRED}
        if isinstance(option.default, int | float | str | tuple | None):
            options[name]["default"] = msgspec.json.decode(msgspec.json.encode(option.default))
    return {
        "op": entry.name,
        "summary": (inspect.getdoc(entry.function) or "").partition("\n")[0],
        "inputs": [{"name": name, "kind": x.kind} for name, x in entry.inputs.items()],
        "options": options,
        "outputs": entry.results,
    }


def schema_of(annotation: Any) -> dict[str, Any]:
    try:
        return msgspec.json.schema(annotation)
    except TypeError:  # A user's own class, whose values only the op can judge.
        return {}
