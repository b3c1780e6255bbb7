"""Computing a blueprint's scan with `ow.scan`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import opwright as ow
from opwright.blueprint.format.flow import FlowStep
from opwright.blueprint.format.scans import CARRY, SLICE, step_count
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.trace import active, node_of, wrap
from opwright.ir import build, dtypes
from opwright.ops.scan import with_steps_at

Values = dict[str, Array]


class _WiderCarryError(Exception):
    """Its args are the dtypes that the carries need."""


def scanned(
    scan: FlowStep,
    body: Sequence[FlowStep],
    values: Mapping[str, Array],
    length_of: Callable[[str], int],
    run_body: Callable[[Values], Values],
) -> list[Array]:
    """The last carries, then the stacked outputs. `run_body` adds the body's values."""
    ports: Any = scan.inputs
    axis, length = scan.options.get("axis", 0), scan.options.get("length")
    length = scan.length(length, length_of) if isinstance(length, str) else length
    count = step_count([values[x].shape for x in ports["sequences"]], axis, length)
    sources = {x.outputs[0]: values[x.edges[0]] for x in body if x.op in (SLICE, CARRY)}
    slices = [x.outputs[0] for x in body if x.op is SLICE]
    sequences = [_with_steps_first(sources[x], axis) for x in slices] or [ow.arange(count)]

    def step(carries: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        given = (*zip(ports["carries"], carries, strict=True), *zip(slices, rows, strict=False))
        found = run_body({**values, **dict(given)})
        following = [found[edge] for edge in ports["following"]]
        wide = [dtypes.promote(x.dtype, y.dtype) for x, y in zip(carries, following, strict=True)]
        if wide != [x.dtype for x in carries]:
            raise _WiderCarryError(*wide)
        return _converted(following, wide), [found[edge] for edge in ports["stacked"]]

    starts, effects = [sources[edge] for edge in ports["carries"]], len(active().effects)
    settings = {x: y for x, y in scan.options.items() if x in ("reverse", "checkpoint_every")}
    while True:
        try:
            last, stacked = ow.scan(step, starts, sequences, **settings)
            return [*last, *(wrap(with_steps_at(node_of(y), axis)) for y in stacked)]
        except _WiderCarryError as wider:
            # A module that was converted to float64 still starts from float32 zeros.
            starts = _converted(starts, wider.args)
            del active().effects[effects:]


def _with_steps_first(x: Array, axis: int) -> Array:
    return wrap(build.move_axis(node_of(x), axis % x.ndim, 0))


def _converted(arrays: Sequence[Array], wanted: Sequence[dtypes.DType]) -> list[Array]:
    return [x.astype(dtype) for x, dtype in zip(arrays, wanted, strict=True)]
