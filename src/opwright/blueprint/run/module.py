"""A model as an `nn.Module`."""

from __future__ import annotations

from typing import Any

from opwright.blueprint.run.parameters import check_parameters, first_values
from opwright.blueprint.run.running import Contract, Run, stages
from opwright.blueprint.shapes.solver import Solution
from opwright.errors import DTypeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import Primitive
from opwright.ir import dtypes
from opwright.nn.module import Module, Parameter
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import no_grad


class Group(Module):
    """The weights whose names share a prefix. A name may be any text, even "forward"."""

    def place(self, name: str, tensor: Tensor) -> None:
        *path, last = name.split(".")
        owner: Any = self
        for part in path:
            owner = owner._members.setdefault(part, Group())
        owner._members[last] = tensor
        if not isinstance(tensor, Parameter):
            owner._persists[last] = True

    def __setattr__(self, name: str, value: Any) -> None:
        """A member may be called "training" too."""
        (object if name == "training" else Module).__setattr__(self, name, value)

    def tensor_at(self, name: str) -> Any:
        found: Any = self
        for part in name.split("."):
            found = found._members[part]
        return found


class _Computation:
    """What does not change, and so is shared by a module's copies."""

    _followed = ()

    def __init__(self, solution: Solution) -> None:
        flow = solution.live
        self.inputs, self.outputs = flow.having("data"), list(flow.outputs.values())
        self.kept = [edge for edge in flow.free if edge not in self.inputs]
        self.following = {edge: edge for step in flow.steps for edge in step.updated}
        self.following |= {edge: x.next for edge, x in flow.free.items() if x.next}
        self.contract, self.runs = Contract(solution), stages(flow)

        def model(*arrays: Array, training: bool) -> Any:
            return self._computed(dict(zip(self.inputs + self.kept, arrays, strict=True)), training)

        self.op = Primitive(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Computation:
        return self

    def _computed(self, values: dict[str, Any], training: bool) -> Any:
        self.contract.check_shapes({edge: x.shape for edge, x in values.items()})
        for edge in self.inputs:
            # Only the kind, since a module may be converted or run under autocast.
            wanted, got = self.contract.dtypes.get(edge), values[edge].dtype
            if wanted is not None and dtypes.category(wanted) != dtypes.category(got):
                raise DTypeError(f"{edge!r} must hold {wanted}, not {got}.")
        for run in self.runs:
            assert isinstance(run, Run)
            results = run.op(*(values[edge] for edge in run.inputs), training=training)
            values |= zip(run.outputs, results, strict=True)
        updates = {x: values[y] for x, y in self.following.items() if training or x != y}
        return [values[edge] for edge in self.outputs], updates


class BuiltModel(Group):
    def __init__(self, solution: Solution) -> None:
        check_parameters(solution)
        self._computation = _Computation(solution)
        for edge, value in first_values(solution, self._computation.kept).items():
            is_trained = solution.flow.free[edge].role == "parameter"
            self.place(edge, Parameter(value) if is_trained else value)

    def forward(self, *inputs: Array) -> Any:
        computation = self._computation
        if len(inputs) != len(computation.inputs) or not all(
            library_of(x) or isinstance(x, float | Tensor) for x in inputs
        ):
            raise DTypeError(
                f"The model takes {len(computation.inputs)} arrays, {computation.inputs}, but "
                f"got {[type(x).__name__ for x in inputs]}."
            )
        kept = {edge: self.tensor_at(edge) for edge in computation.kept}
        # The backward pass needs the state as it was.
        before = [x.clone() if edge in computation.following else x for edge, x in kept.items()]
        outputs, updates = computation.op(*inputs, *before, training=self.training)
        with no_grad():
            for edge, value in updates.items():
                kept[edge].copy_(value)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
