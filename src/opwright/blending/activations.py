"""How alike two sources' units respond to the same samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.blending.datasets import Inputs, called
from opwright.blending.drafts import Array, Draft, as_array
from opwright.blending.errors import BlendError


class _Recorder:
    """Stands for a layer in an architecture's call."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.rows: list[Array] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: Any) -> Any:
        result = self._layer(x)
        self.rows.append(as_array(result).reshape(-1, result.shape[-1]))
        return result


def _standardised(draft: Draft, samples: Sequence[Inputs]) -> list[Array]:
    """Each layer's outputs, in columns of mean 0 and length 1, or 0 for a constant unit."""
    model, found = draft.model, []
    recorders = [_Recorder(x) for x in (model.layers if draft.is_network else [model])]

    def run(*inputs: Any) -> Any:
        return model.architecture(recorders, *inputs) if draft.is_network else recorders[0](*inputs)

    for inputs in samples:
        called(run, draft, inputs)
    for n, recorder in enumerate(recorders):
        # A custom architecture need not call every layer.
        rows = np.concatenate(recorder.rows or [np.zeros((1, recorder.output_size))])
        if not np.isfinite(rows).all():
            raise BlendError(f"The samples give layer {n} outputs that are not finite.")
        rows = np.where(np.ptp(rows, 0) > 0, rows - rows.mean(0), 0)
        found.append(rows / np.maximum(np.linalg.norm(rows, axis=0), np.finfo(float).tiny))
    return found


def correlations(drafts: Sequence[Draft], samples: Sequence[Inputs]) -> list[Array]:
    """For each layer, a's units by b's. NaN where both units are constant."""
    first, second = (_standardised(x, samples) for x in drafts)
    return [
        np.where(np.logical_or.outer(x.any(0), y.any(0)), x.T @ y, np.nan)
        for x, y in zip(first, second, strict=True)
    ]
