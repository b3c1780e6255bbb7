"""The data that a blend is aligned, adapted and validated on."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import opwright as ow
from opwright.blending.drafts import Array, Draft, as_array
from opwright.blending.errors import BlendError
from opwright.blending.symmetry import CHAINS
from opwright.networks.specs import is_float

Inputs = tuple[Any, ...]
NO_LABEL = -100  # As in `fit` and `ow.cross_entropy`.
_MOST_SAMPLES = 2048


def _array(x: Any, what: str) -> Any:
    if hasattr(x, "nnz"):  # A graph's sparse edges are only ever passed on.
        return x
    try:
        found = np.asarray(x.detach().to("cpu") if hasattr(x, "detach") else x)
    except (TypeError, ValueError):
        found = np.asarray(None)
    if not (is_float(found) or found.dtype.kind in "iub") or not found.ndim:
        raise BlendError(f"{what} must be an array of numbers, not {type(x).__name__}.")
    if is_float(found) and not np.isfinite(found).all():
        raise BlendError(f"{what} have values that are not finite.")
    return found


def inputs_of(given: Any, draft: Draft, what: str) -> Inputs:
    count = len(draft.model.input_names) if draft.is_network else 1
    if count == 1 and not (isinstance(given, tuple) and len(given) == 1):
        given = (given,)
    if not isinstance(given, tuple | list) or len(given) != count:
        raise BlendError(f"{what} must be a tuple of {count} arrays, as the network takes.")
    inputs = tuple(_array(x, what) for x in given)
    if inputs[0].ndim < 2 or not len(inputs[0]):
        raise BlendError(f"{what} need a row for each example, but have shape {inputs[0].shape}.")
    if draft.architecture != "graph" and len({x.shape[0] for x in inputs}) > 1:
        raise BlendError(f"{what} need the same number of rows in each array.")
    return inputs


def tensors_for(draft: Draft, inputs: Inputs) -> list[Any]:
    """A narrower source's features are the first of a wider one's."""
    first, *others = inputs
    if draft.architecture in CHAINS:
        missing = max(draft.input_size - first.shape[-1], 0)
        first = np.pad(first, [(0, 0)] * (first.ndim - 1) + [(0, missing)])[..., : draft.input_size]
        first = first.astype(draft.dtype)
    return [
        x if hasattr(x, "nnz") else ow.tensor(x.astype(draft.dtype) if is_float(x) else x)
        for x in (first, *others)
    ]


def called(function: Callable[..., Any], draft: Draft, inputs: Inputs) -> Array:
    with ow.no_grad():
        return as_array(function(*tensors_for(draft, inputs)))


def sampled(inputs: Inputs, draft: Draft) -> Inputs:
    if draft.architecture == "graph" or len(inputs[0]) <= _MOST_SAMPLES:
        return inputs
    rows = np.random.default_rng(0).choice(len(inputs[0]), _MOST_SAMPLES, replace=False)
    return tuple(x[rows] for x in inputs)


@dataclass(frozen=True)
class Dataset:
    """A target of `NO_LABEL` or NaN does not count."""

    name: str
    inputs: Inputs
    targets: Array
    is_graph: bool

    @classmethod
    def of(cls, given: Any, draft: Draft, name: str) -> "Dataset":
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise BlendError(f"{name} must be a pair (inputs, targets).")
        inputs = inputs_of(given[0], draft, f"The inputs of {name}")
        targets = _array(given[1], f"The targets of {name}")
        if len(targets) != len(inputs[0]):
            raise BlendError(f"{name} has {len(inputs[0])} inputs, but {len(targets)} targets.")
        if draft.architecture in CHAINS and inputs[0].shape[-1] != draft.input_size:
            raise BlendError(
                f"The inputs of {name} have {inputs[0].shape[-1]} features, but their source "
                f"takes {draft.input_size}."
            )
        targets = targets.astype(np.float64 if is_float(targets) else np.int64)
        if not is_float(targets):
            if not (labels := targets[targets != NO_LABEL]).size:
                raise BlendError(f"{name} has no labels but {NO_LABEL}, which stands for none.")
            if labels.min() < 0:
                raise BlendError(f"The labels of {name} count from 0, but one is {labels.min()}.")
        return cls(name, inputs, targets, draft.architecture == "graph")

    @property
    def has_labels(self) -> bool:
        return not is_float(self.targets)

    @property
    def counted(self) -> Array:
        """Whether each example has a target that counts."""
        counts = self.targets != NO_LABEL if self.has_labels else ~np.isnan(self.targets)
        return np.asarray(counts.reshape(len(counts), -1).any(1))

    def only(self, rows: Array) -> "Dataset":
        """A graph stays whole, and loses the targets of the other nodes."""
        if not self.is_graph:
            inputs = tuple(x[rows] for x in self.inputs)
            return replace(self, inputs=inputs, targets=self.targets[rows])
        targets = np.full_like(self.targets, NO_LABEL if self.has_labels else np.nan)
        targets[rows] = self.targets[rows]
        return replace(self, targets=targets)

    def moved(self, columns: Array, width: int) -> "Dataset":
        """For a model of `width` outputs, which has the source's at `columns`."""
        if self.has_labels:
            labels = np.where(self.targets == NO_LABEL, NO_LABEL, columns[self.targets.clip(0)])
            return replace(self, targets=labels)
        targets = np.full((*self.targets.shape[:-1], width), np.nan)
        targets[..., columns] = self.targets
        return replace(self, targets=targets)

    def fingerprints(self) -> Array:
        if self.is_graph:
            return np.arange(len(self.targets))
        rows = np.hstack([x.reshape(len(x), -1).astype(np.float32) for x in self.inputs])
        return np.array([zlib.crc32(x.tobytes()) for x in rows])


def held_out(datasets: Sequence[Dataset], share: float, seed: int) -> list[Array]:
    """A mask for each. Equal inputs fall on one side, even if they are in both sets."""
    prints = [x.fingerprints() for x in datasets]
    counted = np.concatenate([x.counted for x in datasets])
    distinct = np.unique(np.concatenate(prints)[counted])
    ranks = np.random.default_rng(seed).permutation(len(distinct))
    return [np.isin(x, distinct[ranks < round(share * len(distinct))]) for x in prints]
