"""Two sources, and whether their weights can be laid over each other."""

from collections import Counter
from collections.abc import Hashable

from opwright.blending.drafts import Draft
from opwright.blending.errors import MismatchError
from opwright.blending.symmetry import CHAINS, kinds_of, options_of, symmetry_of, unpacked


class Pair:
    """Raises `MismatchError` for sources that not even an adapter can join."""

    def __init__(self, a: Draft, b: Draft, align_outputs: bool) -> None:
        _check_alike(a, b)
        self.drafts = a, b
        self.symmetries = [symmetry_of(x, align_outputs) for x in self.drafts]
        self.symmetry = self.symmetries[0]
        self.can_widen = a.architecture in CHAINS
        if not self.can_widen:
            self._check_shapes()
        self.tensors = [unpacked(x.tensors, self.symmetry) for x in self.drafts]
        self.kinds: dict[str, list[list[Hashable]]] = {
            space: [kinds_of(*x, space) for x in zip(self.drafts, self.symmetries, strict=True)]
            for space in self.symmetry.sizes
        }
        self.difference = self._difference()
        if self.difference and not self.can_widen:
            raise self._unadaptable(self.difference)

    def _unadaptable(self, difference: str) -> MismatchError:
        return MismatchError(
            f"{difference} Adapters work in sequential and graph networks, not in "
            f"{self.drafts[0].architecture} ones."
        )

    def _check_shapes(self) -> None:
        shapes = [{name: x.shape for name, x in draft.tensors.items()} for draft in self.drafts]
        for name in sorted(shapes[0] | shapes[1], reverse=True):
            first, second = (x.get(name, "missing") for x in shapes)
            if first != second:
                raise self._unadaptable(f"The tensor {name!r} is {first} in a, and {second} in b.")
        if self.symmetries[0] != self.symmetries[1]:
            raise self._unadaptable("The sources' shortcuts skip different layers.")

    def _difference(self) -> str | None:
        """The first thing that calls for an adapter."""
        found = []
        for space, (first, second) in self.kinds.items():
            place = "The inputs" if space == "inputs" else f"The units {space}"
            place = place.replace("after", "of layer")
            if space in self.symmetry.fixed and any(
                x != y for x, y in zip(first, second, strict=False)
            ):
                raise MismatchError(
                    f"{place} must stay in their order, but have different activations in a and b."
                )
            if len(first) != len(second):
                found.append(f"{place} number {len(first)} in a, and {len(second)} in b.")
            elif Counter(first) != Counter(second):
                found.append(f"{place} have different activations in a and b.")
        return next(iter(found), None)


def _check_alike(a: Draft, b: Draft) -> None:
    for what, first, second in (
        ("kind", a.config["kind"], b.config["kind"]),
        ("dtype", a.dtype, b.dtype),
        ("architecture", a.architecture, b.architecture),
        ("number of layers", len(a.layers), len(b.layers)),
    ):
        if first != second:
            raise MismatchError(
                f"The sources need the same {what}, but a's is {first!r} and b's is {second!r}."
            )
    given = [x.config.get("architecture_options") for x in (a, b)]
    if given[0] != given[1] and options_of(a) != options_of(b):
        raise MismatchError(f"The sources' architecture_options differ: {given[0]} and {given[1]}.")
