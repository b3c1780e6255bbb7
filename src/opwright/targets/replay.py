"""A program's launches as one CUDA graph, which the host starts with a single call.

A graph holds addresses. State keeps its own from call to call. Inputs that move, such as a batch,
are copied into memory of the graph's, and its results are copied out.
"""

import threading
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

from opwright.cache import Cache
from opwright.ir.graph import Graph
from opwright.targets.device import Allocation, DeviceArray, memories
from opwright.targets.program import Program
from opwright.targets.recording import observer
from opwright.targets.steps import flattened

_FEWEST_LAUNCHES = 4
_BYTES_PER_LAUNCH = 1 << 22
"""About what a GPU copies in the time that Python takes to launch a kernel."""
_MOST_GRAPHS = 4
_REPLAYS_PER_CAPTURE = 10
"""A capture waits for the device. If state moves more often than this, captures stop."""


class _Captured(NamedTuple):
    start: Callable[[], None]
    stand_ins: dict[int, DeviceArray]
    """The graph's own memory for some of the caller's arrays, by position."""
    arena: Allocation
    """It is not in the graph's memory pool, which may outlive the graph."""


class Replayer:
    def __init__(self, program: Program, graph: Graph) -> None:
        self._program, self._inputs, self._written = program, len(graph.inputs), set(graph.updates)
        self._moving: set[int] = set()
        self._last: list[int] | None = None
        self._last_key: Hashable = None
        self._graphs = Cache[Hashable, _Captured](_MOST_GRAPHS)
        self._credit = _MOST_GRAPHS * _REPLAYS_PER_CAPTURE
        self._lock = threading.Lock()

    def run(self, arrays: Sequence[DeviceArray], fresh: Container[int]) -> None:
        """The `fresh` inputs are expected to move, such as the function's arguments."""
        device = self._program.device
        with self._lock, device.selected():
            if (graph := self._graph_for(arrays, fresh)) is None:
                self._program.queue(*memories(arrays))
                return
            for n, stretch in graph.stand_ins.items():
                if n < self._inputs:
                    device.copy(arrays[n].stretch, stretch)
            graph.start()
            for n in range(self._inputs, len(arrays)):
                device.copy(graph.stand_ins[n], arrays[n].stretch)
            self._credit += 1

    def _graph_for(self, arrays: Sequence[DeviceArray], fresh: Container[int]) -> _Captured | None:
        """It is captured when a call finds its state where the last one did."""
        program, addresses = self._program, [x.address for x in arrays[: self._inputs]]
        device = program.device
        if observer.recording or program.plan.records:
            return None
        if not device.has_graphs or device.is_capturing():
            return None
        if addresses != self._last:
            pairs = enumerate(zip(addresses, self._last or addresses, strict=True))
            self._moving |= {
                n for n, (new, old) in pairs if new != old or n in fresh
            } - self._written
            self._last = addresses
        fixed = tuple([0 if n in self._moving else x for n, x in enumerate(addresses)])
        key, earlier = (device.stream(), device.matmul_precision(), fixed), self._last_key
        self._last_key = key
        own = [*sorted(self._moving), *range(self._inputs, len(arrays))]
        if key not in self._graphs and key == earlier and self._is_worthwhile(arrays, own):
            self._graphs.add(key, self._captured(arrays, own))
        return self._graphs.get(key)

    def _is_worthwhile(self, arrays: Sequence[DeviceArray], own: list[int]) -> bool:
        if self._credit < 0:
            return False
        steps = self._program.loaded([x.address for x in arrays]).steps
        launches = sum(repeats for _, repeats in flattened(steps.steps))
        copied = sum(arrays[n].stretch.shape[0] for n in own)
        return not steps.live.size and launches >= max(_FEWEST_LAUNCHES, copied / _BYTES_PER_LAUNCH)

    def _captured(self, given: Sequence[DeviceArray], own: list[int]) -> _Captured:
        program, arrays = self._program, list(given)
        for n in own:
            arrays[n] = given[n].twin()
        owners, addresses = memories(arrays)
        loaded = program.loaded(addresses)  # Loading waits for the device, which a capture forbids.
        arena = program.device.allocate(loaded.steps.arena_bytes)
        self._credit -= _REPLAYS_PER_CAPTURE
        start = program.device.capture(lambda: program.queue(owners, addresses, arena=arena))
        return _Captured(start, {n: arrays[n].stretch for n in own}, arena)
