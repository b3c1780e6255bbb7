"""An entry's metadata, from what the publisher says and what the layer says of itself."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from opwright.networks import Layer, NeuralNetwork, Neuron
from opwright.registry.errors import RegistryError
from opwright.registry.manifest import LayerMetadata, id_of
from opwright.registry.names import name_of, requirement_of, shown, version_of

_NO_DOMAIN = "general"
_LISTS = ("capabilities", "dependencies")


def gathered(layer: Any, metadata: Any, fields: Mapping[str, Any]) -> LayerMetadata:
    """As it was spelled. The publisher's lists add to the layer's, and the rest replaces."""
    if isinstance(metadata, LayerMetadata):
        metadata = {key: x for key, x in msgspec.structs.asdict(metadata).items() if x != ""}
    if not isinstance(metadata, Mapping | None):
        raise RegistryError(f"The metadata must be a mapping, not {shown(metadata)}.")
    own, said = {"version": "1.0.0"} | _of_itself(layer), {**(metadata or {}), **fields}
    try:
        found = msgspec.convert(own | said, LayerMetadata)
    except msgspec.ValidationError as error:
        known = ", ".join(LayerMetadata.__struct_fields__)
        raise RegistryError(f"The metadata is wrong: {error}. Its fields are {known}.") from None
    lists = {key: (*own.get(key, ()), *getattr(found, key)) for key in _LISTS if key in said}
    return msgspec.structs.replace(found, **lists)


def _of_itself(layer: Any) -> dict[str, Any]:
    if not isinstance(layer, Neuron | Layer | NeuralNetwork):
        return {}
    layers = [x for x in layer.modules() if isinstance(x, Layer)]
    neurons = [x for x in layer.modules() if isinstance(x, Neuron)]
    found: dict[str, Any] = {key: [x for y in layers for x in getattr(y, key)] for key in _LISTS}
    found["author"] = ", ".join(dict.fromkeys(x.author for x in neurons if x.author))
    if len(domains := {x.domain for x in layers}) == 1:
        found["domain"] = domains.pop()
    named = ("domain", "name", "version")
    return found | {key: getattr(layer, key) for key in named if hasattr(layer, key)}


def faults(metadata: LayerMetadata, layer: Any = None) -> Iterator[str]:
    readers: list[tuple[Callable[..., Any], tuple[str, ...]]] = [
        (name_of, (metadata.domain, "domain")),
        (name_of, (metadata.name,)),
        (version_of, (metadata.version,)),
        *((name_of, (x, "capability")) for x in metadata.capabilities),
        *((requirement_of, (x,)) for x in metadata.dependencies),
    ]
    if isinstance(layer, Layer | Neuron):
        readers.append((_check_domain, (layer.domain, metadata.domain)))
    for reader, arguments in readers:
        try:
            reader(*arguments)
        except RegistryError as error:
            yield error.message
    for key in ("author", "description", "license", "documentation"):
        allowed = "\n\r\t\f" if key in ("description", "documentation") else ""
        odd = (x for x in getattr(metadata, key) if unicodedata.category(x) in ("Cc", "Cs"))
        if character := next((x for x in odd if x not in allowed), None):
            yield f"The {key} has the character {character!r}, which cannot be printed."


def _check_domain(own: str, published: str) -> None:
    if name_of(own, "domain") not in (_NO_DOMAIN, name_of(published, "domain")):
        raise RegistryError(f"The layer's domain is {own!r}, but the metadata's is {published!r}.")


def canonical(metadata: LayerMetadata) -> LayerMetadata:
    (domain, name), version = id_of(metadata)
    return msgspec.structs.replace(
        metadata,
        domain=domain,
        name=name,
        version=str(version),
        capabilities=tuple(dict.fromkeys(map(name_of, metadata.capabilities))),
        dependencies=tuple(dict.fromkeys(str(requirement_of(x)) for x in metadata.dependencies)),
    )


def stamped(config: dict[str, Any], metadata: LayerMetadata) -> dict[str, Any]:
    """So that an imported layer has the name and the version under which it was published."""
    said = msgspec.structs.asdict(metadata) | {"version": str(version_of(metadata.version))}
    said |= {key: list(dict.fromkeys(said[key])) for key in _LISTS}
    return config | {key: x for key, x in said.items() if key in config}
