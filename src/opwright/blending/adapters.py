"""Two sources rewritten in one shape, with partners in the same place and functions unchanged."""

from itertools import groupby

import numpy as np

from opwright.blending.drafts import Array, Config, Draft
from opwright.blending.errors import BlendError
from opwright.blending.matching import Partners, cosines
from opwright.blending.merging import authors_of
from opwright.blending.pairs import Pair
from opwright.blending.symmetry import packed
from opwright.networks.neuron import ELEMENTWISE

ABSENT = -1


def _owners(layer: Config) -> Array:
    """The neuron of each unit."""
    sizes = [x["output_size"] for x in layer["neurons"]]
    return np.repeat(np.arange(len(sizes)), sizes)


def separable(pair: Pair, partners: Partners) -> dict[str, Array]:
    """For each hidden layer, the pairs that could stay two units, the least alike first."""
    found = {}
    for n, space in enumerate(pair.symmetry.outputs[:-1] if pair.can_widen else ()):
        layer = pair.drafts[0].layers[n]
        alone = np.array([x["activation"] in ELEMENTWISE for x in layer["neurons"]])
        order = np.argsort(cosines(pair, partners, n), kind="stable")
        found[space] = order[alone[_owners(layer)[partners[space][0][order]]]]
    return found


def parted(pair: Pair, partners: Partners, count: int) -> Partners:
    """Without the `count` worst pairs of each hidden layer."""
    candidates = separable(pair, partners) if count else {}
    if count and not any(map(len, candidates.values())):
        raise BlendError(
            "bridge_neurons needs a sequential or graph network whose hidden layers share a "
            "built-in elementwise activation."
        )
    return partners | {
        space: (np.delete(partners[space][0], x[:count]), np.delete(partners[space][1], x[:count]))
        for space, x in candidates.items()
    }


def slots(pair: Pair, partners: Partners, space: str) -> Array:
    """Two rows: each place's unit in a and in b. First come a's, then those that only b has."""
    first, second = (x.sizes[space] for x in pair.symmetries)
    spare = np.setdiff1d(np.arange(second), partners[space][1])
    found = np.full((2, first + len(spare)), ABSENT)
    found[0, :first] = np.arange(first)
    found[1, partners[space][0]], found[1, first:] = partners[space][1], spare
    return found


def overlaid(pair: Pair, partners: Partners) -> tuple[Draft, Draft]:
    """A source gets a copy of each unit that it lacks, and gives that unit's output no weight."""
    places = {space: slots(pair, partners, space) for space in partners}
    tensors = [_placed(pair, places, side) for side in (0, 1)]
    for n, space in enumerate(pair.symmetry.outputs):
        for name in (f"weights.{n}", f"bias.{n}"):
            for side, missing in enumerate(places[space] == ABSENT):
                tensors[side][name][..., missing] = tensors[1 - side][name][..., missing]
    first, second = (
        Draft(_config(pair, places, side), packed(tensors[side], pair.symmetry)) for side in (0, 1)
    )
    return first, second


def _placed(pair: Pair, places: dict[str, Array], side: int) -> dict[str, Array]:
    found = {}
    for name, x in pair.tensors[side].items():
        for axis, space in enumerate(pair.symmetry.axes[name]):
            if space:  # ABSENT picks the zeros that are put at the end.
                padded = np.pad(x, [(0, int(n == axis)) for n in range(x.ndim)])
                x = padded.take(places[space][side], axis)
        found[name] = x
    return found


def _config(pair: Pair, places: dict[str, Array], side: int) -> Config:
    draft = pair.drafts[side]
    layers = [
        layer | {"neurons": _neurons(pair, places, side, n)} for n, layer in enumerate(draft.layers)
    ]
    config, width = draft.with_layers(layers), layers[0]["neurons"][0]["input_size"]
    if width != draft.input_size and config.get("input_specs"):
        first, *others = config["input_specs"]
        config["input_specs"] = [first | {"shape": [*first["shape"][:-1], width]}, *others]
    return config


def _neurons(pair: Pair, places: dict[str, Array], side: int, n: int) -> list[Config]:
    before, after = (str(x) for x in pair.symmetry.axes[f"weights.{n}"])
    layers, units = [x.layers[n] for x in pair.drafts], places[after]
    owners = [np.append(_owners(x), ABSENT)[own] for x, own in zip(layers, units, strict=True)]
    # The neurons are divided as in a, unless b's go on past a's in a fixed order.
    lead = int(after in pair.symmetry.fixed and ABSENT in units[0])
    labels = np.where(owners[lead] != ABSENT, owners[lead], -1 - owners[1 - lead])
    found = []
    for _, group in groupby(range(len(labels)), labels.__getitem__):
        run = list(group)
        source = side if (owners[side][run] != ABSENT).any() else 1 - side
        used = [layers[source]["neurons"][x] for x in np.unique(owners[source][run]) if x != ABSENT]
        sizes = {"input_size": places[before].shape[1], "output_size": len(run)}
        found.append(used[0] | sizes | {"author": authors_of(used)})
    return found
