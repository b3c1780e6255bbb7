"""`compile`: a model, lowered and solved for one backend."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from opwright.blueprint.builder.lowering import check_computable, lowered, ordered
from opwright.blueprint.builder.model import Model, declaration
from opwright.blueprint.errors import BlueprintError, shown, suggestion
from opwright.blueprint.format.flow import Flow, Role, with_sizes
from opwright.blueprint.run.backends import Backend
from opwright.blueprint.run.compiled import CompiledModel
from opwright.blueprint.run.foreign import Function
from opwright.blueprint.run.parameters import check_parameters
from opwright.blueprint.shapes.finite import check_finite
from opwright.blueprint.shapes.solver import Solution
from opwright.errors import DTypeError


def compile(
    model: Model,
    backend: Backend,
    *,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    data_keys: Collection[str] = (),
    trainable_keys: Collection[str] = (),
    inference: bool = False,
) -> CompiledModel:
    """Solves the model's shapes and dtypes. Kernels are made by the first `evaluate`.

    Weights are parameters and other inputs are data, unless `data_keys` or `trainable_keys` say
    otherwise. With `inference`, dropout is off and running statistics are used and not updated.
    """
    if not isinstance(model, Model) or not isinstance(backend, Backend):
        raise DTypeError("compile takes a Model and a backend, such as TorchBackend().")
    flow = lowered(model._flow(), backend.name)
    for keys, role in ((data_keys, "data"), (trainable_keys, "parameter")):
        _assign(flow, [keys] if isinstance(keys, str) else keys, role)  # type: ignore[arg-type]
    flow.declared += [declaration(flow, key, x, None) for key, x in (shapes or {}).items()]
    flow.declared += [declaration(flow, key, None, x) for key, x in (dtypes or {}).items()]
    check_computable(flow, backend.name)
    flow = ordered(with_sizes(flow))
    solution = Solution(
        flow, {}, backend.dtype, lambda step, forms: Function(step, backend).probe(forms)
    )
    check_parameters(solution)
    check_finite(solution)
    return CompiledModel(solution, backend, not inference)


def _assign(flow: Flow, keys: Collection[str], role: Role) -> None:
    for key in keys:
        if key not in flow.free:
            message = f"{shown(key)} is not an input of the model.{suggestion(key, [*flow.free])}"
            raise BlueprintError("dangling", key, message)
        # State that the caller passes is still returned.
        if role != "data" or flow.free[key].role != "state":
            flow.free[key] = flow.free[key]._replace(role=role)
