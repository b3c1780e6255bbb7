"""One version of each layer, so that every requirement holds and nothing depends on itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, Protocol

from opwright.registry.errors import DependencyError, NotFoundError
from opwright.registry.manifest import Manifest
from opwright.registry.names import EntryId, LayerId, Requirement, exactly

MOST_TRIES = 20_000


class Listing(Protocol):
    """Some entries. As text, it says where they are."""

    def ids(self, layer: LayerId | None = None) -> list[EntryId]: ...

    def manifest(self, entry: EntryId) -> Manifest: ...


def matching(listing: Listing, requirement: Requirement) -> list[EntryId]:
    """The best first."""
    found = best_first(listing.ids(requirement.layer), [requirement])
    if not found:
        raise NotFoundError(f"There is no {requirement} in {listing}.{_hint(listing, requirement)}")
    return found


def best_first(entries: list[EntryId], requirements: list[Requirement]) -> list[EntryId]:
    """The newest first, but pre-releases last unless a range names one."""
    welcome = any(x.range.prereleases for x in requirements)
    found = [x for x in entries if all(y.allows(x.version) for y in requirements)]
    return sorted(found, key=lambda x: (welcome or not x.version.is_prerelease, x))[::-1]


def _hint(listing: Listing, requirement: Requirement) -> str:
    if versions := [str(x.version) for x in listing.ids(requirement.layer)]:
        return f" {requirement.layer} has {', '.join(versions[-10:])}."
    close = get_close_matches(str(requirement.layer), {str(x.layer) for x in listing.ids()}, 1, 0.8)
    return f" Did you mean {close[0]}?" if close else ""


class _Demand(NamedTuple):
    requirement: Requirement
    by: EntryId | None

    def __str__(self) -> str:
        return f"{self.by or 'the request'} needs {self.requirement}"


@dataclass
class _Choice:
    layer: LayerId
    untried: Iterator[EntryId]
    culprits: set[LayerId]
    """The layers for which another version might let this choice succeed."""
    demands: list[_Demand]
    failures: list[str] = field(default_factory=list)


def resolve(listing: Listing, requirements: Sequence[Requirement]) -> list[EntryId]:
    """Each entry comes after those that it depends on."""
    for requirement in requirements:
        matching(listing, requirement)
    return _Search(listing, requirements).solution()


def with_dependencies(listing: Listing, requirement: Requirement) -> list[EntryId]:
    """The best match comes last. An older one never stands in for it."""
    return resolve(listing, [exactly(matching(listing, requirement)[0])])


class _Search:
    """Backtracking that jumps over the choices which had no part in a failure."""

    def __init__(self, listing: Listing, requirements: Sequence[Requirement]) -> None:
        self.listing, self.asked = listing, [_Demand(x, None) for x in requirements]
        self.versions = cache(listing.ids)
        self.needs = cache(lambda entry: listing.manifest(entry).requirements)
        self.chosen: dict[LayerId, EntryId] = {}
        self.choices: list[_Choice] = []

    def solution(self) -> list[EntryId]:
        for _ in range(MOST_TRIES):
            if len(self.chosen) == len(self.choices):
                demands = self._demands()
                layer = next((x for x in demands if x not in self.chosen), None)
                if layer is None:
                    return [self.chosen[x] for x in self._order()]
                self.choices.append(self._choice(layer, demands[layer]))
            if entry := next(self.choices[-1].untried, None):
                self._attempt(entry)
            else:
                self._back_up()
        raise DependencyError(
            f"No versions that fit together were found in {MOST_TRIES:,} tries. Narrow the ranges."
        )

    def _demands(self) -> dict[LayerId, list[_Demand]]:
        found: dict[LayerId, list[_Demand]] = {}
        made = (_Demand(x, entry) for entry in self.chosen.values() for x in self.needs(entry))
        for demand in (*self.asked, *made):
            found.setdefault(demand.requirement.layer, []).append(demand)
        return found

    def _choice(self, layer: LayerId, demands: list[_Demand]) -> _Choice:
        allowed = best_first(self.versions(layer), [x.requirement for x in demands])
        return _Choice(layer, iter(allowed), {x.by.layer for x in demands if x.by}, demands)

    def _attempt(self, entry: EntryId) -> None:
        self.chosen[entry.layer] = entry
        if failure := self._clash(entry) or self._cycle(entry):
            del self.chosen[entry.layer]
            self.choices[-1].failures.append(failure[0])
            self.choices[-1].culprits |= failure[1]

    def _clash(self, entry: EntryId) -> tuple[str, set[LayerId]] | None:
        for need in self.needs(entry):
            other = self.chosen.get(need.layer)
            if other and other != entry and not need.allows(other.version):
                demands = self._demands()[need.layer]
                return self._unmet(demands) or self._conflict(demands), {need.layer}
        return None

    def _cycle(self, entry: EntryId) -> tuple[str, set[LayerId]] | None:
        try:
            if any(x.layer in self.chosen for x in self.needs(entry)):
                self._order()
        except CycleError as error:
            ring = error.args[1][::-1]
            names = " -> ".join(str(self.chosen[x]) for x in ring)
            return f"The dependencies are circular: {names}.", set(ring)
        return None

    def _order(self) -> list[LayerId]:
        graph = {x: [y.layer for y in self.needs(entry)] for x, entry in self.chosen.items()}
        return list(TopologicalSorter(graph).static_order())

    def _unmet(self, demands: list[_Demand]) -> str | None:
        for demand in demands:
            if not best_first(self.versions(demand.requirement.layer), [demand.requirement]):
                hint = _hint(self.listing, demand.requirement)
                return f"A dependency is missing from {self.listing}: {demand}.{hint}"
        return None

    def _conflict(self, demands: list[_Demand]) -> str:
        return f"The dependencies conflict: {', and '.join(map(str, demands))}."

    def _back_up(self) -> None:
        failed = self.choices.pop()
        reason = next(iter(failed.failures), None)
        reason = reason or self._unmet(failed.demands) or self._conflict(failed.demands)
        while self.choices:
            choice = self.choices[-1]
            del self.chosen[choice.layer]
            if choice.layer in failed.culprits:
                choice.culprits |= failed.culprits
                choice.failures.append(reason)
                return
            self.choices.pop()
        raise DependencyError(reason)
