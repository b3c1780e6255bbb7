"""`torch.compile(model, backend="opwright")`. Dynamo reads the Python, and hands us its graphs."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from opwright.bridges.torch.aten.function import Translated
from opwright.errors import ArgumentError, GradientError
from opwright.runtime.context import current


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Any, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Only the forward graph is translated, so our own derivatives serve, to any order."""
    settings = dict(options or {})
    fullgraph = bool(settings.pop("fullgraph", False))
    if settings:
        raise ArgumentError(f"The backend has the option 'fullgraph', and not {sorted(settings)}.")
    return _translated(graph, fullgraph)


def _translated(graph: torch.fx.GraphModule, fullgraph: bool) -> Translated:
    for node in graph.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            node.target = _stand_in_for(node.target, fullgraph)
    _drop_idle_assignments(graph.graph)
    graph.recompile()
    # Left for the first call, that work would be watched, and every later call would guard it.
    _LazyGraphModule.force_recompile(graph)
    run = graph.forward

    def forward(*args: Any) -> Any:
        return run(*args)

    forward.__name__ = "graph"
    translated = Translated(forward, fullgraph=fullgraph, is_from_dynamo=True)
    translated.declared_lengths = _declared_lengths(graph)
    return translated


def _drop_idle_assignments(graph: torch.fx.Graph) -> None:
    """`x.data *= y` ends by giving `x` the memory that it has, and undoing that write's count."""
    assignments = graph.find_nodes(op="call_function", target=torch.Tensor.set_)
    # After a real assignment, one that looks idle may be giving `x` its old memory back.
    if all(map(_assigns_own_data, assignments)):
        for node in assignments:
            for idle in (*node.users, node):
                graph.erase_node(idle)


def _assigns_own_data(node: Any) -> bool:
    source = node.args[-1]
    while getattr(source, "target", None) in _IN_PLACE:
        source = source.args[0]
    is_own = getattr(source, "target", None) is _DATA and source.args[0] is node.args[0]
    has_no_other_use = all(x.name.startswith("_lower_version_count") for x in node.users)
    return bool(is_own and has_no_other_use and len(source.users) == 1 and node.users)


def _declared_lengths(graph: torch.fx.GraphModule) -> list[int]:
    """Dynamo has seen some change already, and need not wait for another size."""
    examples = [x.meta.get("example_value") for x in graph.graph.find_nodes(op="placeholder")]
    if not all(isinstance(x, torch.Tensor | torch.SymInt) for x in examples):
        return []
    lengths: list[Any] = [n for x in examples if isinstance(x, torch.Tensor) for n in x.shape]
    lengths += [x for x in examples if isinstance(x, torch.SymInt)]
    names = list(dict.fromkeys(str(n) for n in lengths if not str(n).isdigit()))
    return [~names.index(str(n)) if str(n) in names else int(n) for n in lengths] if names else []


def _stand_in_for(op: HigherOrderOperator, fullgraph: bool) -> Callable[..., Any]:
    """PyTorch runs an op that holds graphs, such as a checkpoint, and we fuse inside those."""
    name = op.name()
    fused = functools.cache(lambda graph: _translated(graph, fullgraph))

    def on_real_tensors(*args: Any, **kwargs: Any) -> Any:
        if name == "tag_activation_checkpoint":
            return _checkpointed(fused(args[0]), args[1:], kwargs)
        results = op(*args, **kwargs)
        for y in tree_leaves(results) if name == "autograd_function_apply" else ():
            if step := getattr(y, "grad_fn", None):
                step.register_prehook(_refuse_second_derivative)
        return results

    def on_fakes(*args: Any, **kwargs: Any) -> Any:
        return args[0](*args[1:]) if name == "tag_activation_checkpoint" else op(*args, **kwargs)

    def higher_order(*args: Any, **kwargs: Any) -> Any:
        if not current.capture or current.capture.fakes.is_being_made:
            return (on_fakes if current.capture else on_real_tensors)(*args, **kwargs)
        reason = _REASONS.get(name, "it holds graphs of its own")
        return current.capture.calls.leave(name, reason, on_real_tensors, on_fakes, args, kwargs)

    return higher_order


def _checkpointed(body: Translated, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A checkpoint's own arguments must not change, and the body may update a buffer."""
    tracked = {n: x for n, x in enumerate(args) if getattr(x, "requires_grad", False)}

    def run(*given: Any) -> Any:
        return body(*(dict(enumerate(args)) | dict(zip(tracked, given, strict=True))).values())

    options = {key: x for key, x in options.items() if key in _CHECKPOINT_OPTIONS}
    return checkpoint(run, *tracked.values(), **options, use_reentrant=False)


def _refuse_second_derivative(gradients: Any) -> None:
    if torch.is_grad_enabled():
        raise GradientError(
            "Dynamo records the backward method of an autograd.Function with gradients off, so "
            "create_graph=True would lose terms. Call that Function from code that is decorated "
            "with torch.compiler.disable."
        )


_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)
_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
_CHECKPOINT_OPTIONS = ("preserve_rng_state", "determinism_check")
_REASONS = {
    "tag_activation_checkpoint": "PyTorch runs its fused body again in the backward pass",
    "autograd_function_apply": "it has a backward function of its own",
}
