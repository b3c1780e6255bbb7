"""The checks of a layer. They run on what an importer would get from the stored files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import opwright as ow
from opwright.frontend.tools.gradcheck import in_full_precision
from opwright.ir.dtypes import is_inexact
from opwright.networks import NeuralNetwork
from opwright.networks.random_stream import keeping_the_random_stream
from opwright.nn import Module, Parameter
from opwright.registry import describing, trials
from opwright.registry.contents import Contents
from opwright.registry.errors import RegistryError
from opwright.registry.manifest import LayerMetadata
from opwright.registry.names import shown
from opwright.runtime.context import recording_gradients

ALWAYS = ("metadata", "structure", "forward_backward")


@dataclass(frozen=True)
class ValidationResult:
    """What validation found. It is true if every check passed."""

    checks: tuple[str, ...]
    """Those that were asked for."""
    errors: tuple[str, ...]
    """Each starts with the name of its check."""

    @property
    def passed(self) -> bool:
        """Whether there are no errors."""
        return not self.errors

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class Subject:
    contents: Contents
    metadata: LayerMetadata
    original: Module | None = None
    """The module that is being published."""

    def fresh(self) -> Module:
        contents = self.contents
        return contents.as_blueprint() if contents.config is None else contents.as_class()


def _metadata(subject: Subject) -> Iterator[str]:
    return describing.faults(subject.metadata)


def _structure(subject: Subject) -> Iterator[str]:
    contents, built = subject.contents, subject.contents.as_blueprint()
    for name, x in (*built.named_parameters(), *built.named_buffers()):
        values = in_full_precision(x.numpy())
        # A mask that is not trained may hold infinities.
        if (~np.isfinite(values) if isinstance(x, Parameter) else np.isnan(values)).any():
            yield f"The weight {name!r} is not finite."
    copies = {"blueprint": built} | ({"config": subject.fresh()} if contents.config else {})
    reference = copies.pop("blueprint") if subject.original is None else subject.original
    for what, copy in copies.items():
        if found := trials.disagreement(reference, copy, contents.example):
            yield f"The stored {what} does not give the layer's outputs: {found}."


def _forward_backward(subject: Subject) -> Iterator[str]:
    module, example = subject.fresh(), subject.contents.example
    inputs = [ow.tensor(x, requires_grad=is_inexact(x.dtype)) for x in example]
    with recording_gradients(True):
        results = [y for y in trials.results(module, inputs) if is_inexact(y.dtype)]
        for values in (in_full_precision(y.numpy()) for y in results):
            if (np.isnan(values) | (values == np.inf)).any():
                yield "An output is not finite. If its inputs have a range, give an example."
                return
        random = np.random.default_rng(0)
        terms = [
            (y * ow.tensor(random.standard_normal(y.shape), y.dtype)).real.sum()
            for y in results
            if y.requires_grad
        ]
        if terms:
            sum(terms[1:], terms[0]).backward()
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    if results and trained and all(x.grad is None for x in trained.values()):
        yield "No parameter gets a gradient."
    for name, x in (trained | {f"input {n}": x for n, x in enumerate(inputs)}).items():
        if x.grad is not None and not np.isfinite(in_full_precision(x.grad.numpy())).all():
            yield f"The gradient of {name!r} is not finite."


def _gradients(subject: Subject) -> Iterable[str]:
    module = subject.fresh().to(ow.float64)
    if isinstance(module, NeuralNetwork):
        module.input_specs = {k: {"shape": x["shape"]} for k, x in module.input_specs.items()}
    names = {id(x): name for name, x in module.named_parameters() if x.requires_grad}
    places = [
        (owner._members, key, names[id(x)])
        for owner in module.modules()
        for key, x in owner._members.items()
        if id(x) in names
    ]

    def layer(inputs: list[ow.Tensor], weights: dict[str, ow.Tensor]) -> list[ow.Tensor]:
        for members, key, name in places:
            members[key] = weights[name]
        # A masked output is -inf, which has no differences.
        return [ow.where(ow.isfinite(y), y, 0) for y in trials.results(module, inputs)]

    # Nudged, since a bias of 0 after dead units sits exactly on the kink of relu.
    random, state = np.random.default_rng(0), module.state_dict()
    weights = {x: state[x].numpy() + random.normal(0, 1e-3, state[x].shape) for x in names.values()}
    ow.gradcheck(layer, list(map(ow.tensor, subject.contents.example)), weights)
    return ()


def _deterministic(subject: Subject) -> Iterator[str]:
    module, example = subject.fresh(), subject.contents.example
    first = trials.outputs(module, example, seed=1)
    with ow.no_grad():  # Unlike a trial, this leaves whatever state a call changes.
        trials.results(module, list(map(ow.tensor, example)))
    if not trials.identical(first, trials.outputs(module, example, seed=2)):
        yield "Two calls with the same input give different outputs in evaluation mode."


def _documented(subject: Subject) -> Iterator[str]:
    keys = ("author", "license", "description", "documentation")
    if missing := [key for key in keys if not getattr(subject.metadata, key).strip()]:
        yield f"The metadata has no {', '.join(missing)}."


def _input_specs(subject: Subject) -> Iterator[str]:
    module = subject.fresh()
    if not isinstance(module, NeuralNetwork) or not module.input_specs:
        yield "It is not a NeuralNetwork with input_specs."
    elif missing := [x for x in module.input_names if x not in module.input_specs]:
        yield f"The network's input_specs leave out {', '.join(missing)}."
    else:
        trials.outputs(module, subject.contents.example)


_CHECKS: dict[str, Callable[[Subject], Iterable[str]]] = {
    "metadata": _metadata,
    "structure": _structure,
    "forward_backward": _forward_backward,
    "gradients": _gradients,
    "deterministic": _deterministic,
    "documented": _documented,
    "input_specs": _input_specs,
}


def demanded(*lists: Any) -> tuple[str, ...]:
    several = (x if isinstance(x, Iterable) and not isinstance(x, str) else [x] for x in lists)
    asked = [x for names in several for x in names]
    for name in (x for x in asked if not isinstance(x, str) or x not in _CHECKS):
        raise RegistryError(f"There is no check {shown(name)}. They are {', '.join(_CHECKS)}.")
    return tuple(name for name in _CHECKS if name in (*ALWAYS, *asked))


def run(subject: Subject, names: tuple[str, ...]) -> ValidationResult:
    errors: dict[str, str] = {}
    with keeping_the_random_stream():
        for name in names:
            try:
                found = list(_CHECKS[name](subject))
            except ow.Error as error:
                found = [error.message]
            except MemoryError:
                found = ["There is not enough memory to run it on its example."]
            for message in found:  # A layer that cannot run fails several checks in one way.
                errors.setdefault(message, f"{name}: {message}")
    return ValidationResult(names, tuple(errors.values()))
