"""Calling the function that a backend has for a layer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import opwright as ow
from opwright.blueprint.errors import BlueprintError, refusal
from opwright.blueprint.format.flow import FlowStep, Foreign
from opwright.blueprint.run.backends import REGISTERED, Arrays, Backend
from opwright.blueprint.run.tape import Pullback
from opwright.blueprint.shapes.outcomes import Form, Outcome, text_of
from opwright.errors import GradientError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import Primitive
from opwright.ir import dtypes
from opwright.runtime.array_libraries import library_of


class Function:
    def __init__(self, step: FlowStep, backend: Backend) -> None:
        assert isinstance(step.op, Foreign)
        self.step, self.op, self.backend = step, step.op, backend
        self.function, self.gradient = REGISTERED[step.op.name][backend.name]

    def arguments(self, values: Arrays, training: bool) -> dict[str, Any]:
        given = self.step.arguments(values.__getitem__, len, training)
        for port in (x for x in self.op.untrained if x in self.step.inputs):
            given[port] = self.backend._detached_copy(given[port])
        return {port: given[port] for port in self.op.ports}

    def __call__(self, arguments: Mapping[str, Any]) -> list[Array]:
        """The function may work in place on its data, which others still need."""
        data = self.step.inputs.keys() - self.step.weights.keys()
        given = (self.backend._copy(x) if port in data else x for port, x in arguments.items())
        returned = self.function(*given)
        found = list(returned) if isinstance(returned, tuple | list) else [returned]
        found = [np.asarray(x) if isinstance(x, np.generic) else x for x in found]
        if len(found) != self.op.results or any(
            library_of(x) is not self.backend._library for x in found
        ):
            raise BlueprintError(
                "arity",
                self.step.id,
                f"The function for {self.op.name!r} must give {self.op.results} arrays of "
                f"{self.backend._library.name}, but gave {[type(x).__name__ for x in found]}.",
            )
        return found

    def check_unchanged(self, used: Mapping[str, Any], values: Arrays, state: list[str]) -> None:
        """An update of what is not state would be lost."""
        read, is_readable = self.backend.to_numpy, self.backend._library.is_readable
        for port, edge in self.step.weights.items():
            is_watched = port in self.op.untrained and edge not in state and is_readable(used[port])
            if is_watched and read(used[port]).tobytes() != read(values[edge]).tobytes():
                message = f"Node {self.step.id!r} changed {edge!r}. Leave that port unwired."
                raise BlueprintError("wiring", self.step.id, message)

    def probe(self, forms: Mapping[str, Any]) -> Outcome:
        """Runs it on made-up arrays, to see what it gives and which of them it changes."""
        generator, backend = np.random.default_rng(0), self.backend
        values = {
            port: (generator.uniform(0.25, 0.75, x.shape) * dtypes.is_inexact(x.dtype))
            for port, x in forms.items()
            if type(x) is Form
        }
        given = {port: backend.array(x, forms[port].dtype) for port, x in values.items()}
        before = {port: backend.to_numpy(x).copy() for port, x in given.items()}
        try:
            with np.errstate(all="ignore"):
                results = self({port: given.get(port, forms[port]) for port in self.op.ports})
        except BlueprintError:
            raise
        except Exception as error:
            raise refusal("shape", None, f"Its function raised {text_of(error)}") from error
        written = [x for x in given if not np.array_equal(before[x], backend.to_numpy(given[x]))]
        if odd := [port for port in written if port not in self.op.untrained]:
            message = f"Its function changes {odd[0]!r}. Declare that with differentiable=False."
            raise BlueprintError("wiring", None, message)
        return Outcome(
            tuple(Form(*backend._library.describe(x)) for x in results), written=(*written,)
        )

    def pullback(self, arguments: Mapping[str, Any], results: list[Array]) -> Pullback:
        """For NumPy, which has no autodiff of its own."""
        ports = [port for port in arguments if port in self.step.inputs]

        def pull(cotangents: list[Array]) -> list[tuple[str, Array]]:
            grad, output = (x[0] if len(results) == 1 else tuple(x) for x in (cotangents, results))
            found = self._gradients(grad, output, arguments, ports)
            found = list(found) if isinstance(found, tuple | list) else [found]
            owners = ports if len(found) == len(ports) else list(arguments)
            if len(found) != len(owners):
                raise GradientError(
                    f"The gradient of {self.op.name!r} must give one result for each of {ports}, "
                    f"but gave {len(found)}."
                )
            pairs = {
                port: g
                for port, g in zip(owners, found, strict=True)
                if g is not None and port in ports and port not in self.op.untrained
            }
            for port, g in pairs.items():
                if np.shape(g) != arguments[port].shape:
                    raise ShapeError(
                        f"The gradient of {self.op.name!r} gave {np.shape(g)} for {port!r}, whose "
                        f"shape is {arguments[port].shape}."
                    )
            return [(str(self.step.inputs[port]), g) for port, g in pairs.items()]

        return pull

    def _gradients(self, grad: Any, output: Any, given: Mapping[str, Any], ports: list[str]) -> Any:
        if self.gradient:
            return self.gradient(grad, output, *given.values())
        if not isinstance(self.function, Primitive):
            raise GradientError(
                f"NumPy cannot differentiate {self.op.name!r}, at node {self.step.id!r}. Give its "
                "gradient too: NumpyBackend.register_primitive(name, function, gradient)."
            )
        floats = {x: given[x] for x in ports if dtypes.is_inexact(given[x].dtype)}
        (found,) = ow.vjp(lambda x: self.function(*{**given, **x}.values()), floats)[1](grad)
        return [found.get(port) for port in ports]
