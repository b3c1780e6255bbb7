"""How well a blend does on its sources' data."""

from dataclasses import dataclass

import numpy as np

from opwright.blending.datasets import NO_LABEL, Dataset, called
from opwright.blending.drafts import Array, Draft
from opwright.blending.errors import BlendError

_ROWS_AT_ONCE = 4096
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Score:
    """A source and the blend on that source's data. The metric is "accuracy" or "r2"."""

    metric: str
    source: float
    blend: float
    examples: int

    @property
    def loss(self) -> float:
        """The source's score less the blend's. Below 0, the blend is the better one."""
        return self.source - self.blend

    def exceeds(self, allowed: float | None) -> bool:
        """Whether the loss is above `allowed`, or NaN. None allows anything."""
        return allowed is not None and not self.loss <= allowed + _ROUNDING

    def __str__(self) -> str:
        return (
            f"{self.metric} goes from {self.source:.4f} to {self.blend:.4f} on {self.examples} "
            f"examples, a loss of {self.loss:.4f}"
        )


def _outputs(draft: Draft, data: Dataset) -> Array:
    if data.is_graph:
        return called(draft.model, draft, data.inputs)
    starts = range(0, len(data.targets), _ROWS_AT_ONCE)
    chunks = (tuple(x[n : n + _ROWS_AT_ONCE] for x in data.inputs) for n in starts)
    return np.concatenate([called(draft.model, draft, x) for x in chunks])


def check_fit(draft: Draft, data: Dataset) -> int:
    """Refuses targets that the source cannot give. Returns its number of outputs."""
    outputs = _outputs(draft, data)
    _check_targets(outputs, data)
    if not np.isfinite(outputs).all():
        raise BlendError(f"The source's outputs on {data.name} are not finite.")
    return int(outputs.shape[-1])


def _check_targets(outputs: Array, data: Dataset) -> None:
    needed, width = outputs.shape[:-1] if data.has_labels else outputs.shape, outputs.shape[-1]
    if data.targets.shape != needed:
        raise BlendError(
            f"The {'labels' if data.has_labels else 'float targets'} of {data.name} need shape "
            f"{needed}, not {data.targets.shape}. Labels are integers, one for each row of outputs."
        )
    if data.has_labels and width == 1:
        raise BlendError(f"With one output, the targets of {data.name} must be floats.")
    if data.has_labels and data.targets.max() >= width:
        raise BlendError(f"{data.name} has the label {data.targets.max()}, for {width} outputs.")


def _measured(draft: Draft, data: Dataset) -> float:
    outputs, targets = _outputs(draft, data), data.targets
    _check_targets(outputs, data)
    if not np.isfinite(outputs).all():
        return float("nan")
    if data.has_labels:
        return float((outputs.argmax(-1) == targets)[targets != NO_LABEL].mean())
    rows = targets.reshape(-1, targets.shape[-1])
    rows = rows[:, ~np.isnan(rows).all(0)]
    if (np.nanmax(rows, 0) == np.nanmin(rows, 0)).all():
        raise BlendError(
            f"The targets of {data.name} that validate are all equal, so R² has no value."
        )
    spread = np.nansum((rows - np.nanmean(rows, 0)) ** 2)
    return float(1 - np.nansum((outputs - targets) ** 2) / spread)


def scored(source: Draft, data: Dataset, blend: Draft, moved: Dataset) -> Score:
    """`moved` is `data` with its targets in the blend's order."""
    examples = int(data.counted.sum())
    metric = "accuracy" if data.has_labels else "r2"
    return Score(metric, _measured(source, data), _measured(blend, moved), examples)
