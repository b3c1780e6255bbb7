"""Plans on disk, by their graph's digest, so that a later process need not make them again.

They lie beside the machine code, under the same checksum, and in a folder that only its owner can
write to. That is what makes it safe to unpickle them.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from opwright.compiler.dump import is_dumping
from opwright.compiler.graph import operands, reductions
from opwright.compiler.schedule import kernel, statements
from opwright.compiler.traits import Traits
from opwright.ir import dtypes, ops
from opwright.ir.copies import GraphPickler, Reader, after_nodes
from opwright.ir.graph import Graph
from opwright.ir.loops import all_nodes
from opwright.ir.strides import Strides
from opwright.targets.llvm import disk_cache

_FEWEST_NODES = 200
"""A smaller graph is planned in the time that it takes to write a file."""
_MODULES = (ops, operands, reductions, statements, kernel)
_SINGLE: list[Any] = [x for module in _MODULES for x in vars(module).values() if type(x) is ops.Op]
_SINGLE += dtypes.SUPPORTED.builtin
"""The objects of which a process has only one."""


class PlanEntry:
    """The place of one graph's plan, or of its plans for symbolic sizes."""

    def __init__(self, graph: Graph, strides: Sequence[Strides], traits: Traits) -> None:
        nodes, self._recipe = list(all_nodes(graph)), ""
        # These two hold objects of this process.
        is_tied = any(x.op in (ops.LIVE, ops.RECORD) for x in nodes)
        if len(nodes) < _FEWEST_NODES or is_tied or is_dumping():
            return
        self._recipe = f"plan {traits} {strides} {graph} {[x.origin for x in nodes]}"
        arrays = [x.attr.array for x in nodes if x.op is ops.ARRAY]
        others = {x.dtype for x in nodes} - dtypes.SUPPORTED.builtin  # At most bfloat16.
        self._named = [*_SINGLE, *others, *arrays, *(x.attr for x in nodes if x.op is ops.CUSTOM)]

    def read(self) -> Any:
        """None if there is none."""
        if not (self._recipe and (data := disk_cache.read(self._recipe))):
            return None
        reader = Reader(io.BytesIO(data))
        reader.persistent_load = self._named.__getitem__  # type: ignore[method-assign]
        return reader.load()

    def write(self, value: Any) -> None:
        if self._recipe:
            _Writer(file := io.BytesIO(), self._named).dump(value)
            disk_cache.write(self._recipe, file.getvalue())


class _Writer(GraphPickler):
    def __init__(self, file: io.BytesIO, named: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = {id(x): n for n, x in enumerate(named)}

    def persistent_id(self, x: Any) -> int | None:
        return self._places.get(id(x))

    def reducer_override(self, x: Any) -> Any:
        if type(x) is not kernel.Kernel:
            return super().reducer_override(x)
        fields = x.row_lengths, x.column_lengths, x.effects, x.slots, x.overwrites
        return after_nodes, (x.nodes, kernel.Kernel, *fields)
