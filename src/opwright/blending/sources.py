"""Everything that one call knows of its two sources. Each finding is worked out once."""

from functools import cached_property
from typing import Any

import numpy as np

from opwright.blending import adapters, matching
from opwright.blending.activations import correlations
from opwright.blending.datasets import Dataset, Inputs, inputs_of, sampled
from opwright.blending.drafts import Array, Draft
from opwright.blending.errors import BlendError, MismatchError
from opwright.blending.merging import merged
from opwright.blending.pairs import Pair
from opwright.blending.symmetry import BUILT_IN, CHAINS
from opwright.blending.validation import Score, check_fit, scored

_FEWEST_TO_ADAPT = 64


class Sources:
    def __init__(
        self,
        a: Any,
        b: Any,
        align_outputs: bool = False,
        samples: Any = None,
        data: Any = None,
        data_a: Any = None,
        data_b: Any = None,
    ) -> None:
        if data is not None and (data_a is not None or data_b is not None):
            raise BlendError("Give data for both sources, or data_a and data_b, but not both ways.")
        self.drafts = {"a": Draft.of(a, "The source a"), "b": Draft.of(b, "The source b")}
        self.device, self._align_outputs = next(a.parameters()).device, align_outputs
        self.is_shared = data is not None
        given = {"a": data, "b": data} if self.is_shared else {"a": data_a, "b": data_b}
        self.data = {
            side: Dataset.of(x, self.drafts[side], "data" if self.is_shared else f"data_{side}")
            for side, x in given.items()
            if x is not None
        }
        self._widths = {side: check_fit(self.drafts[side], x) for side, x in self.data.items()}
        self.samples = self._samples(samples)
        self._partners: dict[str, matching.Partners] = {}
        self._barriers: dict[tuple[float, str, int, str], float] = {}

    def _samples(self, given: Any) -> list[Inputs]:
        widest = max(self.drafts.values(), key=lambda x: x.input_size)
        if given is None:
            found = [sampled(x.inputs, self.drafts[side]) for side, x in self.data.items()]
            return found[:1] if self.is_shared else found
        inputs = inputs_of(given, widest, "The samples")
        if widest.architecture in CHAINS and inputs[0].shape[-1] != widest.input_size:
            raise BlendError(
                f"The samples need {widest.input_size} features, not {inputs[0].shape[-1]}."
            )
        return [sampled(inputs, widest)]

    @cached_property
    def pair(self) -> Pair:
        return Pair(self.drafts["a"], self.drafts["b"], self._align_outputs)

    @cached_property
    def mismatch(self) -> str | None:
        """Why no built-in strategy applies, if none does."""
        try:
            _ = self.pair
        except MismatchError as error:
            return error.message
        return None

    @cached_property
    def correlations(self) -> list[Array]:
        return correlations(self.pair.drafts, self.samples)

    @cached_property
    def can_adapt(self) -> bool:
        """Whether there is enough data to train on some, and to judge by the rest."""
        counts = [len(np.unique(x.fingerprints()[x.counted])) for x in self.data.values()]
        return min(counts, default=0) >= _FEWEST_TO_ADAPT

    @property
    def best_alignment(self) -> str:
        if self.drafts["a"].architecture not in BUILT_IN:
            return "none"
        return "activations" if self.samples else "weights"

    def partners(self, alignment: str | None = None) -> matching.Partners:
        alignment = alignment or self.best_alignment
        if alignment not in self._partners:
            self._partners[alignment] = self._matched(alignment)
        return self._partners[alignment]

    def _matched(self, alignment: str) -> matching.Partners:
        if alignment == "none":
            return matching.in_order(self.pair)
        if (name := self.pair.drafts[0].architecture) not in BUILT_IN:
            raise BlendError(
                f"Nothing says which units of the custom architecture {name!r} can change places. "
                "Pass alignment='none'."
            )
        if alignment == "weights":
            return matching.by_weights(self.pair)
        if not self.samples:
            raise BlendError("Alignment by activations needs samples or data.")
        return matching.by_activations(self.pair, [np.nan_to_num(x) for x in self.correlations])

    def aligned(self, alignment: str | None, bridge_neurons: int | None = 0) -> tuple[Draft, Draft]:
        partners = adapters.parted(self.pair, self.partners(alignment), bridge_neurons or 0)
        return adapters.overlaid(self.pair, partners)

    def moved(self, side: str, data: Dataset, blend: Draft, alignment: str | None) -> Dataset:
        """With its targets where the blend has that source's outputs."""
        if blend.architecture not in BUILT_IN:
            return data
        columns = np.arange(self._widths[side])
        if self._align_outputs and side == "b":
            space = self.pair.symmetry.outputs[-1]
            units = adapters.slots(self.pair, self.partners(alignment), space)[1]
            columns = np.argsort(units)[-len(columns) :]
        if (needed := columns.max() + 1) > blend.output_size:
            raise BlendError(
                f"The blend has {blend.output_size} outputs, and {side} needs {needed}."
            )
        return data.moved(columns, blend.output_size)

    def scores(
        self, blend: Draft, data: dict[str, Dataset], alignment: str | None
    ) -> dict[str, Score]:
        return {
            side: scored(self.drafts[side], x, blend, self.moved(side, x, blend, alignment))
            for side, x in data.items()
        }

    def barrier(
        self, weight: float, alignment: str | None, bridge_neurons: int = 0, sides: str = "ab"
    ) -> float:
        """The most accuracy that interpolation alone loses on these sources' data."""
        key = weight, alignment or self.best_alignment, bridge_neurons, sides
        if key not in self._barriers:
            blend = merged(*self.aligned(alignment, bridge_neurons), weight)
            data = {side: x for side, x in self.data.items() if side in sides}
            losses = [x.loss for x in self.scores(blend, data, alignment).values()]
            self._barriers[key] = float(max(np.nan_to_num(losses, nan=np.inf), default=0))
        return self._barriers[key]
