"""From a launch to a function of the loop IR: the passes, in order."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from opwright.compiler.dump import dumped, is_dumping, run_passes
from opwright.compiler.loops import blocks, guards, vectors
from opwright.compiler.loops.addressing import narrow_offsets
from opwright.compiler.loops.builder import Builder
from opwright.compiler.loops.interface import Interface
from opwright.compiler.loops.ir import Function
from opwright.compiler.loops.printer import text_of
from opwright.compiler.loops.products import ProductWriter
from opwright.compiler.loops.rows import RowWriter
from opwright.compiler.loops.schedule import Binding, Schedule
from opwright.compiler.loops.sweeps import Sweeps
from opwright.compiler.loops.tiles import TileWriter
from opwright.compiler.loops.variation import Variation, classify
from opwright.compiler.loops.verifier import verify
from opwright.compiler.schedule.kernel import Kernel, Launch
from opwright.compiler.schedule.plan import TileLaunch
from opwright.compiler.traits import Core, Traits
from opwright.ir.dtypes import Scalar


class Lowered(NamedTuple):
    function: Function
    schedule: Schedule
    sweeps: Sweeps
    cell_bytes: int
    """The scratch memory for each tile of a task's columns."""
    programs: int
    values: dict[str, Scalar]
    """Of the arguments."""


def kernel_passes(
    launch: Launch, traits: Traits, binding: Binding
) -> dict[str, Callable[[Kernel], Kernel]]:
    expand = partial(Kernel.rewritten, rules=traits.kernel_rules)
    if isinstance(traits.processor, Core):
        guard = guards.optimistic if binding.retries else guards.guarded
        return {"guard products": guard, "expand ops": expand}
    narrow = partial(narrow_offsets, params=launch.params, dtype=binding.offsets)
    return {"narrow offsets": narrow, "expand ops": expand}


def lower(launch: Launch, traits: Traits, binding: Binding) -> Lowered:
    """On a core, a matmul is the target's own routine, and this gives its epilogue."""
    passes = kernel_passes(launch, traits, binding)
    kernel = run_passes(passes.items(), dumped("kernel", launch.kernel))
    variation = classify(kernel)
    schedule = dumped("schedule", _schedule(launch, kernel, variation, traits, binding))
    sweeps = dumped("sweeps", Sweeps(kernel, variation, schedule))

    b, processor, cell_bytes = Builder(), traits.processor, 0
    on_grid = not isinstance(processor, Core)
    interface = Interface(b, launch.named_pointers(with_operands=on_grid), binding)
    interface.take_params(launch, on_grid=on_grid)
    if isinstance(processor, Core):
        writer = RowWriter(b, interface, kernel, schedule, sweeps)
        writer.write(interface.task_from_driver())
        cell_bytes = writer.cells.bytes if writer.cells else 0
    elif launch.product:
        widening = None if processor.multiplies_half_floats else traits.kernel_rules
        prologues = [x and run_passes(passes.items(), x) for x in launch.prologues]
        ProductWriter(b, interface, kernel, schedule, launch.product, prologues).write(
            sweeps, widening
        )
    else:
        chunk_rows = schedule.rows
        if launch.group_rows:
            chunk_rows = traits.chunk_rows(launch.group_rows, launch.width)
        with interface.tasks_on_grid(launch, schedule, chunk_rows) as task:
            writer = RowWriter(b, interface, kernel, schedule, sweeps)
            writer.write(task, holds_rows=chunk_rows <= schedule.rows)

    kind = "matmul" if launch.product else "scatter" if launch.rows_in_order else "rows"
    function = dumped("loops", b.function(kind, schedule.threads), text_of)
    if is_dumping():
        verify(function)
    return Lowered(function, schedule, sweeps, cell_bytes, interface.programs, interface.values)


def lower_tiles(launch: TileLaunch, traits: Traits, binding: Binding) -> tuple[Function, Interface]:
    b = Builder()
    interface = Interface(b, launch.named_pointers(), binding)
    threads = TileWriter(b, interface, launch.call, traits).write()
    function = dumped("loops", b.function("tiles", threads), text_of)
    if is_dumping():
        verify(function)
    return function, interface


def _schedule(
    launch: Launch, kernel: Kernel, variation: Variation, traits: Traits, binding: Binding
) -> Schedule:
    if isinstance(processor := traits.processor, Core):
        return vectors.vector_schedule(launch, kernel, variation, processor, binding.streamed)
    if launch.product:
        return blocks.product_schedule(launch.product, kernel, variation, processor)
    chunk_rows = traits.chunk_rows(launch.group_rows, launch.width)
    return blocks.row_schedule(launch, kernel, variation, processor, chunk_rows)
