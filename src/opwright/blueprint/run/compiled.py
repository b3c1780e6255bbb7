"""A model on one backend, as a function from arrays to arrays."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from opwright.blueprint.errors import BlueprintError, shown, suggestion
from opwright.blueprint.format.flow import FlowStep, Foreign
from opwright.blueprint.run.backends import Arrays, Backend, JaxBackend, NumpyBackend
from opwright.blueprint.run.foreign import Function
from opwright.blueprint.run.parameters import first_values
from opwright.blueprint.run.running import Contract, Run, stages
from opwright.blueprint.run.tape import Tape
from opwright.blueprint.shapes.solver import Solution
from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.ir import dtypes
from opwright.ops.convert import astype
from opwright.runtime.generator import take_keys


class CompiledModel:
    """What `compile` gives. It holds no weights: `evaluate` takes them."""

    def __init__(self, solution: Solution, backend: Backend, training: bool) -> None:
        self.backend, self._solution, self._training = backend, solution, training
        self._flow = flow = solution.live
        self._following = {x: x for step in flow.steps for x in self._updated(step)}
        self._following |= {edge: x.next for edge, x in flow.free.items() if x.next}
        for edge in self._following:
            if edge not in flow.free or edge in flow.outputs:
                message = f"{edge!r} is updated in place, so it cannot be a node's result."
                raise BlueprintError("wiring", edge, message)
            flow.free[edge] = flow.free[edge]._replace(role="state")
        self._stages = [x if isinstance(x, Run) else Function(x, backend) for x in stages(flow)]
        self._contract = Contract(solution)
        self._dtypes = {key: backend._held(x) for key, x in self._contract.dtypes.items()}
        self._first: Arrays = {}

        self.data_keys, self.parameter_keys = flow.having("data"), flow.having("parameter")
        self.state_keys, self.output_keys = list(self._following), list(flow.outputs)
        edges = flow.edges_by_key()
        self.shapes = {key: solution.pattern(edge) for key, edge in edges.items()}
        self.dtypes = {key: solution.facts.dtype(edge) for key, edge in edges.items()}

    def _updated(self, step: FlowStep) -> list[str]:
        if not isinstance(step.op, Foreign):
            return step.updated
        found = self._solution.outcomes.get(step)
        seen = found.written if found and found.results else step.op.untrained
        # Made-up values need not trigger an update, so a layer's own port is state in any case.
        edges = {port: step.weights[port] for port in step.op.untrained if port in step.weights}
        return [x for port, x in edges.items() if port in seen or x == f"{step.id}.{port}"]

    def randomize_params(self) -> Arrays:
        """Fresh weights. After `ow.seed(n)` they are the same on every backend."""
        return self._fresh(self.parameter_keys)

    def initial_state(self) -> Arrays:
        """The state's first values, by key."""
        return self._fresh(self.state_keys)

    def _fresh(self, keys: list[str]) -> Arrays:
        return {key: self.backend._own(x) for key, x in first_values(self._solution, keys).items()}

    def evaluate(
        self,
        params: Mapping[str, Array] | None = None,
        data: Mapping[str, Array] | None = None,
        output_gradients: Mapping[str, Array] | None = None,
        *,
        key: Any = None,
    ) -> Any:
        """The outputs and the new state by key. With `output_gradients`, also those of `params`.

        State goes in with the data, and takes its first value if left out. No argument is changed.
        `key` fixes the random draws.
        """
        params, data = params or {}, data or {}
        values = self._checked(params, data)
        if output_gradients is None:
            return self._forward(values, key, None)
        library = self.backend._library
        point = {x: values[x] for x in params if dtypes.is_inexact(library.describe(values[x])[1])}
        if isinstance(self.backend, NumpyBackend):
            return self._by_own_tape(values, point, output_gradients, key)
        is_jax = isinstance(self.backend, JaxBackend)
        if key is None and is_jax and all(map(library.is_readable, values.values())):
            key = take_keys(1).item()  # JAX is about to trace, but only for this one call.
        cotangents = self._cotangents(output_gradients)

        def forward(point: Arrays) -> Arrays:
            outputs = self._forward(values | point, key, None)
            self._fit(cotangents, outputs)
            return outputs

        outputs, gradients = self.backend._pulled_back(forward, point, cotangents)
        return {name: outputs[name] for name in (*self.output_keys, *self.state_keys)}, gradients

    def _checked(self, params: Mapping[str, Array], data: Mapping[str, Array]) -> Arrays:
        known = self._solution.flow.free
        if odd := [key for key in (*params, *data) if key not in known]:
            raise ArgumentError(f"The model has no input {odd[0]!r}.{suggestion(odd[0], [*known])}")
        if both := params.keys() & data.keys():
            raise ArgumentError(f"{sorted(both)} are in both the parameters and the data.")
        values = {key: self.backend._own(x) for key, x in (*params.items(), *data.items())}
        if missing := [x for x in (*self.parameter_keys, *self.data_keys) if x not in values]:
            raise ArgumentError(f"The model needs {shown(missing)} too.")
        forms = {key: self.backend._library.describe(x) for key, x in values.items()}
        self._contract.check_shapes({key: shape for key, (shape, _) in forms.items()})
        for key, (_, dtype) in forms.items():
            if self._dtypes.get(key, dtype) != dtype:
                raise DTypeError(f"{key!r} must hold {self._dtypes[key]}, not {dtype}.")
        if absent := [x for x in self._flow.free if x not in values and x not in self._first]:
            self._first |= {x: y.numpy() for x, y in first_values(self._solution, absent).items()}
        return {x: self.backend._own(y) for x, y in self._first.items() if x not in values} | values

    def _forward(self, given: Arrays, key: Any, tape: Tape | None) -> Arrays:
        values = dict(given)
        keyed = {} if key is None else {"key": key, "shares_key": True}
        for stage in self._stages:
            if isinstance(stage, Run):
                op = partial(stage.op, training=self._training, **keyed)
                inputs = {edge: values[edge] for edge in stage.inputs}
                results = tape.run(op, inputs, stage.outputs) if tape else op(*inputs.values())
                values |= zip(stage.outputs, map(self.backend._own, results), strict=True)
                continue
            step, arguments = stage.step, stage.arguments(values, self._training)
            results = dict(zip(step.outputs.values(), stage(arguments), strict=True))
            if tape:
                tape.note(step.edges, results, stage.pullback(arguments, [*results.values()]))
            copies = {edge: arguments[port] for port, edge in step.weights.items()}
            updated = self._updated(step)
            stage.check_unchanged(arguments, values, updated)
            values |= results | {edge: copies[edge] for edge in updated}
        return {name: values[x] for name, x in (self._flow.outputs | self._following).items()}

    def _cotangents(self, given: Mapping[str, Array]) -> Arrays:
        keys = [*self.output_keys, *self.state_keys]
        if not isinstance(given, Mapping) or not given.keys() <= {*keys}:
            raise ArgumentError(f"output_gradients must be a dictionary with keys among {keys}.")
        return {key: self.backend._own(g) for key, g in given.items()}

    def _fit(self, cotangents: Arrays, outputs: Arrays) -> None:
        for key, g in cotangents.items():
            shape, dtype = self.backend._library.describe(outputs[key])
            if tuple(g.shape) != shape:
                raise ShapeError(f"The gradient of {key!r} needs shape {shape}, not {(*g.shape,)}.")
            if not dtypes.is_inexact(dtype):
                raise DTypeError(f"{key!r} holds {dtype}, which has no gradient.")
            if self.backend._library.describe(g)[1] != dtype:
                cotangents[key] = astype(g, dtype)

    def _by_own_tape(
        self, values: Arrays, point: Arrays, given: Mapping[str, Array], key: Any
    ) -> tuple[Arrays, Arrays]:
        tape, edges = Tape(point), self._flow.outputs | self._following
        outputs, seeds = self._forward(values, key, tape), self._cotangents(given)
        self._fit(seeds, outputs)
        return outputs, tape.gradients([(edges[name], g) for name, g in seeds.items()])
