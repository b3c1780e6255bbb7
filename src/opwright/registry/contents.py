"""An entry's files: writing a layer as them, and making a layer of them. All are plain data."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

import opwright as ow
from opwright import blueprint, networks
from opwright.blueprint.run.parameters import kept_size
from opwright.errors import DTypeError
from opwright.networks import configs
from opwright.networks.random_stream import keeping_the_random_stream
from opwright.nn import Module
from opwright.registry import trials
from opwright.registry.errors import RegistryError
from opwright.registry.manifest import (
    BLUEPRINT,
    CONFIG,
    EXAMPLE,
    LARGEST_CONFIG,
    WEIGHTS,
    Manifest,
    write_json,
)

_MOST_UNCHECKED = 1 << 20
"""A smaller shortfall is left to `load_state_dict`, which names the weights."""
CLASSES: dict[str, Any] = {
    x.__name__: x for x in (networks.Neuron, networks.Layer, networks.NeuralNetwork)
}


@dataclass(frozen=True)
class Contents:
    model: blueprint.Model
    weights: dict[str, ow.Tensor]
    """Those of the blueprint, and with a `config` also those of that class."""
    example: trials.Arrays
    config: Any = None
    frozen: tuple[str, ...] = ()

    def write(self, folder: Path) -> None:
        write_json(self.model.to_dict(), folder / BLUEPRINT)
        ow.save(self.weights, folder / WEIGHTS)
        ow.save({str(n): x for n, x in enumerate(self.example)}, folder / EXAMPLE)
        if self.config is not None:
            write_json(self.config, folder / CONFIG)

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> Self:
        has_config = CONFIG in manifest.files
        if has_config and (folder / CONFIG).stat().st_size > LARGEST_CONFIG:
            raise RegistryError(f"{CONFIG} is larger than {LARGEST_CONFIG >> 20} MiB.")
        try:
            config = json.loads((folder / CONFIG).read_bytes()) if has_config else None
        except (ValueError, RecursionError) as error:
            raise RegistryError(f"{CONFIG} is not JSON: {error}.") from None
        weights, example = (named_arrays(folder / name) for name in (WEIGHTS, EXAMPLE))
        arrays = [x.numpy() for x in example.values()]
        return cls(blueprint.load(folder / BLUEPRINT), weights, arrays, config, manifest.frozen)

    def as_blueprint(self) -> Module:
        # Before it is built, so that a small file cannot ask for much memory.
        solution = self.model._solution({})
        needed = kept_size(solution, solution.live.free.keys() - solution.live.having("data"))
        held = sum(x.size for x in self.weights.values())
        if needed > held + _MOST_UNCHECKED:
            raise RegistryError(f"The blueprint has {needed:,} weights, but {held:,} are given.")
        with keeping_the_random_stream():
            return self._filled(self.model.build())

    def as_class(self) -> Module:
        configs.check_filled(configs.parsed(self.config), self.weights)
        with keeping_the_random_stream():
            module: Module = networks.from_config(self.config)
        for name, parameter in module.named_parameters():
            parameter.requires_grad = name not in self.frozen
        return self._filled(module)

    def _filled(self, module: Module) -> Module:
        own = module.state_dict()
        state = {name: x for name, x in self.weights.items() if name in own or not self.config}
        for name, x in state.items():
            if name in own and x.dtype != own[name].dtype:
                raise DTypeError(f"'{name}' must hold {own[name].dtype}, not {x.dtype}.")
        module.load_state_dict(state)
        return module.eval()

    def departure(self, module: Module) -> str | None:
        """How the class differs from the blueprint. A custom name may mean something else here."""
        document = self.model.to_dict()
        try:
            model, weights = blueprint.from_module(module, document["inputs"])
            if model.to_dict() == document and weights.keys() <= self.weights.keys():
                stored = [self.weights[name].numpy() for name in weights]
                if trials.identical([x.numpy() for x in weights.values()], stored):
                    return None
        except ow.Error:
            pass  # Running them decides, which only takes longer.
        return trials.disagreement(self.as_blueprint(), module, self.example)


def named_arrays(source: Any) -> dict[str, ow.Tensor]:
    """From a state dict, or a safetensors file of one."""
    found = ow.load(source) if isinstance(source, str | Path) else source
    if not isinstance(found, Mapping) or not all(
        isinstance(name, str) and hasattr(x, "shape") for name, x in found.items()
    ):
        where = source if isinstance(source, str | Path) else f"A {type(source).__name__}"
        raise RegistryError(f"{where} does not map names to arrays, as a state dict does.")
    return {name: x if isinstance(x, ow.Tensor) else ow.tensor(x) for name, x in found.items()}


def captured(
    layer: Any, inputs: Any, weights: Any, example: Any, lengths: Mapping[str, Sequence[int]]
) -> Contents:
    config, frozen = None, list[str]()
    if not isinstance(lengths, Mapping):
        raise RegistryError('Give `lengths` by name, as in lengths={"time": (16, 32, 48)}.')
    if isinstance(layer, blueprint.Model):
        if inputs is not None:
            raise RegistryError("A blueprint declares its own inputs, so leave `inputs` out.")
        model, weights = layer, named_arrays({} if weights is None else weights)
    elif weights is not None:
        raise RegistryError("A module has its own weights, so leave `weights` out.")
    else:
        model, weights = blueprint.from_module(layer, _inputs_of(layer, inputs), **lengths)
        if type(layer) in CLASSES.values():
            config, weights = layer.to_config(), weights | layer.state_dict()
            frozen = [name for name, x in layer.named_parameters() if not x.requires_grad]
    declared = model.to_dict()["inputs"]
    arrays = trials.made_up(declared, lengths) if example is None else _arrays(example, declared)
    return Contents(model, weights, arrays, config, tuple(frozen))


def _inputs_of(module: Any, inputs: Any) -> Any:
    if inputs is None and not isinstance(module, tuple(CLASSES.values())):
        raise RegistryError(
            f"Say what the {type(module).__name__} takes, as in "
            'inputs={"x": {"shape": ["batch", 784], "dtype": "float32"}}.'
        )
    return module.example_inputs() if inputs is None else inputs


def _arrays(example: Any, declared: Mapping[str, Any]) -> trials.Arrays:
    if isinstance(example, Mapping):
        example = [example.get(name) for name in declared]
    given = example if isinstance(example, list | tuple) else [example]
    if len(given) != len(declared) or not all(hasattr(x, "shape") for x in given):
        raise RegistryError(f"The example needs one array for each of {', '.join(declared)}.")
    pairs = zip(given, declared.values(), strict=True)
    return [np.asarray(ow.tensor(x).numpy(), spec["dtype"]) for x, spec in pairs]
