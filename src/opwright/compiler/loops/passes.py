"""From a launch to a function of the loop IR: the passes, in order."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from opwright.compiler.dump import dumped, is_dumping, run_passes
from opwright.compiler.loops import blocks, guards, vectors
from opwright.compiler.loops.addressing import narrow_offsets
from opwright.compiler.loops.builder import Builder, Variable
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
from opwright.compiler.schedule.plan import SharedLaunch, TileLaunch
from opwright.compiler.schedule.sharing import is_light
from opwright.compiler.traits import Core, ThreadGroup, Traits


class Lowered(NamedTuple):
    function: Function
    schedule: Schedule
    sweeps: Sweeps
    cell_bytes: int
    """The scratch memory for each tile of a task's columns."""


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
    """For a core. A matmul is the target's own routine, and this gives its epilogue."""
    b = Builder()
    interface = Interface(b, launch.named_pointers(with_operands=False), binding)
    kernel, schedule, sweeps = _scheduled(launch, traits, binding)
    interface.take_params(launch, on_grid=False)
    writer = RowWriter(b, interface, kernel, schedule, sweeps)
    writer.write(interface.task_from_driver())
    function = _finished(b, _kind(launch), schedule.threads)
    return Lowered(function, schedule, sweeps, writer.cells.bytes if writer.cells else 0)


def lower_for_grid(
    launch: Launch | TileLaunch | SharedLaunch, traits: Traits, binding: Binding
) -> tuple[Function, Interface]:
    b = Builder()
    interface = Interface(b, launch.named_pointers(), binding)
    if not isinstance(launch, SharedLaunch):
        return _finished(b, _kind(launch), _write(b, interface, launch, traits)), interface
    group = traits.processor
    assert isinstance(group, ThreadGroup)
    guest = traits._replace(processor=group._replace(most_threads=2 * group.threads))
    shapes, start = [], Variable(interface.number(0))
    with interface.grid(0) as program:
        for prefix, kernel in launch.prefixed.items():
            member = interface.member(prefix, program, start)
            shapes.append(_write(b, member, kernel, guest if is_light(kernel) else traits))
            interface.programs += member.programs
    # A long row needs all its threads, and a heavy tile needs the registers that fewer leave it.
    choose = min if isinstance(first := launch.members[0], TileLaunch) else max
    return _finished(b, _kind(first), choose(shapes, key=math.prod)), interface


def _write(
    b: Builder, interface: Interface, launch: Launch | TileLaunch, traits: Traits
) -> tuple[int, int]:
    """Gives the threads along each side of a tile."""
    if isinstance(launch, TileLaunch):
        return TileWriter(b, interface, launch.call, traits).write()
    assert isinstance(traits.processor, ThreadGroup)
    kernel, schedule, sweeps = _scheduled(launch, traits, interface.binding)
    interface.take_params(launch, on_grid=True)
    if launch.product:
        passes = kernel_passes(launch, traits, interface.binding)
        widening = None if traits.processor.multiplies_half_floats else traits.kernel_rules
        prologues = [x and run_passes(passes.items(), x) for x in launch.prologues]
        product = ProductWriter(b, interface, kernel, schedule, launch.product, prologues)
        product.write(sweeps, widening)
        return schedule.threads
    rows = (
        traits.chunk_rows(launch.group_rows, launch.width) if launch.group_rows else schedule.rows
    )
    with interface.tasks_on_grid(launch, schedule, rows) as task:
        writer = RowWriter(b, interface, kernel, schedule, sweeps)
        writer.write(task, holds_rows=rows <= schedule.rows)
    return schedule.threads


def _scheduled(launch: Launch, traits: Traits, binding: Binding) -> tuple[Kernel, Schedule, Sweeps]:
    passes = kernel_passes(launch, traits, binding)
    kernel = run_passes(passes.items(), dumped("kernel", launch.kernel))
    variation = classify(kernel)
    schedule = dumped("schedule", _schedule(launch, kernel, variation, traits, binding))
    return kernel, schedule, dumped("sweeps", Sweeps(kernel, variation, schedule))


def _kind(launch: Launch | TileLaunch) -> str:
    if isinstance(launch, TileLaunch):
        return "tiles"
    return "matmul" if launch.product else "scatter" if launch.rows_in_order else "rows"


def _finished(b: Builder, kind: str, threads: tuple[int, int]) -> Function:
    function = dumped("loops", b.function(kind, threads), text_of)
    if is_dumping():
        verify(function)
    return function


def _schedule(
    launch: Launch, kernel: Kernel, variation: Variation, traits: Traits, binding: Binding
) -> Schedule:
    if isinstance(processor := traits.processor, Core):
        return vectors.vector_schedule(launch, kernel, variation, processor, binding.streamed)
    if launch.product:
        return blocks.product_schedule(
            launch.product, kernel, variation, processor, traits.costs.programs
        )
    chunk_rows = traits.chunk_rows(launch.group_rows, launch.width)
    return blocks.row_schedule(launch, kernel, variation, processor, chunk_rows)
