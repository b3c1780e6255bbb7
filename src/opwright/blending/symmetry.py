"""Which units of a model can change places while its function stays the same."""

import inspect
import json
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import opwright as ow
from opwright import networks, nn
from opwright.blending.drafts import Array, Config, Draft, as_array
from opwright.blending.errors import BlendError
from opwright.networks.neuron import ELEMENTWISE
from opwright.networks.random_stream import keeping_the_random_stream

CHAINS = ("sequential", "graph")
BUILT_IN = (*CHAINS, "residual", "attention", "transformer")


@dataclass
class Symmetry:
    """A space is a set of units. Every axis that runs over it must take the same order."""

    sizes: dict[str, int] = field(default_factory=dict)
    axes: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    fixed: set[str] = field(default_factory=set)
    outputs: list[str] = field(default_factory=list)
    """The space that each layer writes."""
    heads: dict[str, int] = field(default_factory=dict)
    """Block x has the spaces `x.qk` and `x.v`, whose units keep to their head."""


def symmetry_of(draft: Draft, align_outputs: bool) -> Symmetry:
    found = Symmetry()
    if draft.architecture in BUILT_IN:
        _add_built_in(found, draft)
    else:
        _add_unknown(found, draft)
    tensors = unpacked(draft.tensors, found)
    if unknown := sorted(tensors.keys() - found.axes.keys()):
        raise BlendError(f"Blending does not know which units {unknown[0]!r} belongs to.")
    for name, axes in found.axes.items():
        found.sizes |= {x: n for x, n in zip(axes, tensors[name].shape, strict=True) if x}
    if align_outputs and found.outputs[-1] in found.fixed:
        raise BlendError(
            f"The outputs of this {draft.architecture} network cannot change places without its "
            "inputs, so align_outputs cannot be used."
        )
    if not align_outputs:
        found.fixed.add(found.outputs[-1])
    return found


def _add_layer(found: Symmetry, n: int, before: str, after: str) -> None:
    found.axes |= {f"weights.{n}": (before, after), f"bias.{n}": (after,)}
    found.outputs.append(after)


def _add_unknown(found: Symmetry, draft: Draft) -> None:
    found.axes = {name: (None,) * x.ndim for name, x in draft.tensors.items()}
    for n in range(len(draft.layers)):
        _add_layer(found, n, f"before {n}", f"after {n}")
        found.fixed |= {f"before {n}", f"after {n}"}


def _add_built_in(found: Symmetry, draft: Draft) -> None:
    parts = {} if draft.architecture in CHAINS else dict(draft.model.architecture.named_modules())
    blocks = len(parts.get("attention", draft.layers))
    before = "inputs"
    found.fixed.add(before)
    # Blocks count from 0, so a first layer that only embeds is block -1.
    for n, block in enumerate(range(blocks - len(draft.layers), blocks)):
        after = f"after {n}"
        if block == 0 and "positions" in parts:
            found.fixed.add(before)  # Each feature gets a wave of its own.
        for name in (f"shortcuts.{block}", f"residual.shortcuts.{block}"):
            if isinstance(parts.get(name), nn.Identity):
                after = before
            elif name in parts:
                found.axes[f"architecture.{name}.weight"] = (after, before)
        for name in (f"attention_norms.{block}", f"layer_norms.{block}"):
            if name in parts:
                found.axes |= {f"architecture.{name}.{x}": (before,) for x in ("weight", "bias")}
        if (name := f"attention.{block}") in parts:
            _add_attention(found, f"architecture.{name}", before, parts[name].num_heads)
        _add_layer(found, n, before, after)
        before = after


def _add_attention(found: Symmetry, name: str, stream: str, heads: int) -> None:
    found.heads[name] = heads
    for part, space in zip("qkv", ("qk", "qk", "v"), strict=True):
        found.axes[f"{name}.in_proj_weight.{part}"] = (f"{name}.{space}", stream)
        found.axes[f"{name}.in_proj_bias.{part}"] = (f"{name}.{space}",)
    found.axes[f"{name}.out_proj.weight"] = (stream, f"{name}.v")
    found.axes[f"{name}.out_proj.bias"] = (stream,)


def _packed_names(symmetry: Symmetry) -> list[str]:
    return [f"{block}.in_proj_{x}" for block in symmetry.heads for x in ("weight", "bias")]


def unpacked(tensors: dict[str, Array], symmetry: Symmetry) -> dict[str, Array]:
    """With the projections of queries, keys and values apart."""
    found = dict(tensors)
    for name in _packed_names(symmetry):
        found.update(zip((f"{name}.{x}" for x in "qkv"), np.split(found.pop(name), 3), strict=True))
    return found


def packed(tensors: dict[str, Array], symmetry: Symmetry) -> dict[str, Array]:
    found = dict(tensors)
    for name in _packed_names(symmetry):
        found[name] = np.concatenate([found.pop(f"{name}.{x}") for x in "qkv"])
    return found


def options_of(draft: Draft) -> dict[str, Any]:
    """The architecture's options, with the defaults that were left out."""
    parameters = inspect.signature(type(draft.model.architecture)).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
    return defaults | dict(draft.model.architecture_options)


def kinds_of(draft: Draft, symmetry: Symmetry, space: str) -> list[Hashable]:
    """A label for each unit. Only units with equal labels can stand for each other."""
    writers = [x for x, own in zip(draft.layers, symmetry.outputs, strict=True) if own == space]
    labels = [_kinds_in(x, space in symmetry.fixed) for x in writers]
    return [tuple(x[unit] for x in labels) for unit in range(symmetry.sizes[space])]


def _kinds_in(layer: Config, is_fixed: bool) -> list[Hashable]:
    kinds: list[Hashable] = []
    seen: Counter[Hashable] = Counter()
    for neuron in layer["neurons"]:
        activation, size = neuron["activation"], neuron["output_size"]
        options = json.loads(json.dumps(neuron["custom_params"]), parse_int=float)
        function = activation, json.dumps(options, sort_keys=True)
        seen[function, size] += 1
        group = function, size, seen[function, size]
        if activation in ELEMENTWISE:
            kinds += [function] * size
        elif activation == "softmax" and is_fixed:
            kinds += [(function, len(kinds))] * size  # One source may know more classes.
        elif activation == "softmax" or (not is_fixed and _ignores_order(neuron)):
            kinds += [group] * size
        else:
            kinds += [(group, unit) for unit in range(size)]
    return kinds


def _ignores_order(neuron: Config) -> bool:
    """Tries a custom activation with a swap and a rotation, which generate every permutation."""
    size = neuron["output_size"]
    with keeping_the_random_stream():
        settings = {"custom_params": neuron["custom_params"], "dtype": "float64"}
        probe = networks.Neuron(size, size, neuron["activation"], **settings)
        probe.load_state_dict({"weights": np.eye(size), "bias": np.zeros(size)})
        x = np.random.default_rng(0).normal(size=(32, size)) * np.logspace(-2, 2, 32)[:, None]
        units = np.arange(size)
        orders = units, np.roll(units, 1), np.r_[units[:2][::-1], units[2:]]
        with ow.no_grad():
            results = [as_array(probe.eval()(ow.tensor(x[:, order]))) for order in orders]
    return all(
        np.allclose(result, results[0][:, order], rtol=1e-9, atol=1e-12, equal_nan=True)
        for result, order in zip(results, orders, strict=True)
    )
