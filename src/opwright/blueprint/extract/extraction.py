"""`from_module`: the blueprint of a module that was written in Python."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

import opwright as ow
from opwright.blueprint.builder.model import Model, load
from opwright.blueprint.errors import BlueprintError, shown
from opwright.blueprint.extract.branches import explore
from opwright.blueprint.extract.conditions import Conditions
from opwright.blueprint.extract.drafts import (
    BlueprintDraft,
    check_holds,
    generalised,
    merge_modes,
    other_branch,
    take_from_tables,
)
from opwright.blueprint.extract.recording import Call, Recording, Value, recorded, unrecordable
from opwright.blueprint.format import document
from opwright.blueprint.format.scans import SCAN, STRUCTURE, nested
from opwright.blueprint.shapes.outcomes import Form
from opwright.errors import ArgumentError, TraceError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import leaves
from opwright.ir.dtypes import as_dtype
from opwright.nn import Module, Parameter
from opwright.runtime.array_libraries import library_of

_SMALL = (4, 6, 8)


def from_module(
    module: Callable[..., Any], inputs: Mapping[str, Any], /, **lengths: Sequence[int]
) -> tuple[Model, dict[str, Tensor]]:
    """A blueprint that computes what a module or a function does, and the weights for it.

    `inputs` are as in a blueprint. `lengths` give three values that a named length may have.
    """
    drafter = _Drafter(module, inputs)
    values = _values_to_try(drafter.names, lengths)
    first = {name: x[0] for name, x in values.items()}
    points = [first, *(first | {name: y} for name, x in values.items() for y in x[1:])]
    if len(values) > 1:
        points.append({name: x[1 + n % 2] for n, (name, x) in enumerate(values.items())})
    with _in_mode(module, training=True):
        general, drafts = drafter.for_all_lengths(points, values)
    with _in_mode(module, training=False):
        _, evaluating = drafter.for_all_lengths(points, values)
    for pair in zip(drafts, evaluating, strict=True):
        merge_modes(general, *pair)
    take_from_tables(general, drafts)
    try:
        model = _loaded(general)
    except BlueprintError as error:
        raise unrecordable(error.message) from error
    return model, {name: ow.tensor(x) for name, x in drafts[0].weights.items()}


def _values_to_try(names: list[str], given: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    for name, values in given.items():
        if name not in names:
            raise ArgumentError(f"No input has a length named {name!r}.")
        if not isinstance(values, Sequence) or len(set(values)) < len(_SMALL):
            raise ArgumentError(f"{name} needs three different lengths, not {shown(values)}.")
    return {name: list(dict.fromkeys(given.get(name, _SMALL))) for name in names}


def _loaded(general: dict[str, Any], /, **lengths: int) -> Model:
    return load(general | {"nodes": nested(general["nodes"])}, **lengths)


def _takes(general: dict[str, Any], lengths: dict[str, int]) -> bool:
    try:
        _loaded(general, **lengths)
    except BlueprintError:
        return False
    return True


@contextmanager
def _in_mode(module: Any, training: bool) -> Iterator[None]:
    modes = {x: x.training for x in module.modules()} if isinstance(module, Module) else {}
    try:
        if modes:
            module.train(training)
        yield
    finally:
        for x, mode in modes.items():
            x.training = mode


class _Drafter:
    def __init__(self, module: Callable[..., Any], inputs: Mapping[str, Any]) -> None:
        try:
            self.inputs = msgspec.convert(inputs, dict[str, document.Input])
        except msgspec.ValidationError as error:
            raise BlueprintError("format", None, f"These are not inputs. {error}.") from None
        axes = [x for given in self.inputs.values() for x in given.shape or ()]
        if None in (*axes, *(x.shape for x in self.inputs.values())):
            raise BlueprintError("format", None, "Each length must be a number or a name.")
        self.names = list(dict.fromkeys(x for x in axes if isinstance(x, str)))
        self.module = module
        owner = getattr(module, "__self__", module)
        own = (
            [*owner.named_parameters(), *owner.named_buffers()] if isinstance(owner, Module) else []
        )
        self.own = {id(tensor): name for name, tensor in own}

    def for_all_lengths(
        self, points: list[dict[str, int]], values: dict[str, list[int]]
    ) -> tuple[dict[str, Any], list[BlueprintDraft]]:
        """The blueprint that fits the drafts at `points`, if the module keeps to it elsewhere."""
        conditions = Conditions()
        with conditions.watching():
            drafts = list(map(self.draft, points))
        general = generalised(drafts)

        def check(lengths: dict[str, int]) -> bool:
            try:
                other = self.draft(lengths)
            except (BlueprintError, TraceError, MemoryError) as error:
                raise other_branch(lengths) from error
            except Exception:  # However the module refuses these lengths, it has no values there.
                return False
            try:
                check_holds(general, drafts, other)
            except BlueprintError:
                # `x[:8]` may count on eight rows, if the blueprint raises when there are fewer.
                is_short = any(n < min(values[name]) for name, n in lengths.items())
                if is_short and not _takes(general, lengths):
                    return False
                raise
            return True

        explore(check, values, conditions)
        return general, drafts

    def draft(self, lengths: dict[str, int]) -> BlueprintDraft:
        shapes: list[Any] = [x.shape for x in self.inputs.values()]
        forms = [
            Form(tuple(lengths.get(n, n) for n in shape), as_dtype(x.dtype))
            for shape, x in zip(shapes, self.inputs.values(), strict=True)
        ]
        try:
            recording = recorded(self.module, forms)
        except ow.ShapeError as error:
            if not lengths:
                raise
            raise ow.ShapeError(
                f"{error.message} This was with {lengths}. To try other lengths, pass three for "
                f"a name, as in {self.names[-1]}=(16, 32, 48)."
            ) from error
        return self._written(recording, lengths)

    def _written(self, recording: Recording, lengths: dict[str, int]) -> BlueprintDraft:
        calls, outside = _needed(recording)
        names = dict(zip(recording.inputs, self.inputs, strict=True))
        taken = {*self.inputs, *self.own.values()}
        roots = {name.partition(".")[0] for name in taken}

        def fresh(name: str) -> str:
            return fresh(f"{name}_") if name in roots else name

        for n, value in enumerate(outside):
            names[value] = self.own.get(id(value.array)) or fresh(f"constant_{n}")
        ids: dict[Call | None, str] = {x: fresh(f"{x.entry.name}_{n}") for n, x in enumerate(calls)}
        nodes = []
        for call in calls:
            node, is_single = ids[call], call.entry.results == 1
            names |= {x: node if is_single else f"{node}.{x.position}" for x in call.results}
            nodes.append(_node(node, call, names) | {"within": ids.get(call.within)})
        found: dict[str, Any] = {"format": document.FORMAT, "parameters": {}, "state": {}}
        for value in outside:
            is_trained = isinstance(value.array, Parameter) and value.array.requires_grad
            described = {"shape": list(value.form.shape), "dtype": value.form.dtype.name}
            if value in recording.updates:
                described["next"] = names[recording.updates[value]]
            found["parameters" if is_trained else "state"][names[value]] = described
        found |= {"inputs": msgspec.to_builtins(self.inputs), "nodes": nodes}
        found["outputs"] = [names[x] for x in recording.outputs]
        if len(set(found["outputs"])) < len(found["outputs"]):
            found["output_names"] = [f"output_{n}" for n in range(len(recording.outputs))]
        shapes = {name: x.form.shape for x, name in names.items()}
        return BlueprintDraft(lengths, found, {names[x]: x.array for x in outside}, shapes)


def _needed(recording: Recording) -> tuple[list[Call], list[Value]]:
    """The calls that the outputs depend on, each after its sources, and the arrays they read."""
    calls, outside, seen = list[Call](), list[Value](), set[Call | Value]()
    roots, stack = list(recording.outputs), list[tuple[Value, bool]]()
    for root in roots:
        stack.append((root, False))
        while stack:
            value, is_ready = stack.pop()
            if is_ready and value.source:
                calls.append(value.source)
            elif (item := value.source or value) not in seen:
                seen.add(item)
                if value.source:
                    read = [x for x in leaves(value.source.arguments) if isinstance(x, Value)]
                    stack += [(value, True), *((x, False) for x in reversed(read))]
                elif value.array is not None:
                    outside.append(value)
                    roots += [recording.updates[value]] if value in recording.updates else []
    return calls, outside


def _node(name: str, call: Call, names: Mapping[Value, str]) -> dict[str, Any]:
    inputs, options = list[Any](), dict[str, Any]()
    for port, x in call.arguments.items():
        kind = call.entry.inputs[port].kind if port in call.entry.inputs else None
        if call.entry is SCAN and kind:
            inputs.append([names[y] for y in x])
        elif kind == "many" and isinstance(x, list | tuple):
            inputs += [names[y] if isinstance(y, Value) else y for y in x]
        elif kind and (isinstance(x, Value) or (x is None and kind == "optional")):
            inputs.append(x and names[x])
        elif kind and (kind == "many" or isinstance(x, list | tuple)):
            raise unrecordable(
                f"The {port} of {call.entry.name} must be an array or a list of them."
            )
        elif port == "dtype":
            options[port] = as_dtype(x).name
        else:
            options[port] = np.asarray(x).tolist() if library_of(x) else x
    op = call.entry if call.entry in STRUCTURE else call.entry.name
    return {"id": name, "op": op, "inputs": inputs, "options": options}
