"""The one table of builtins."""

import functools
from typing import Any

from opwright.cortex import compiled, models
from opwright.cortex.basics import BASICS
from opwright.cortex.derivatives import DERIVATIVES
from opwright.cortex.functions import MISSING, Runtime
from opwright.cortex.inputs import INPUTS
from opwright.cortex.native import Builtin
from opwright.cortex.scalars import SCALARS
from opwright.cortex.tensors import LIBRARY


class Builtins:
    def __init__(self, runtime: Runtime) -> None:
        jit = Builtin("jit", functools.partial(compiled.jit, runtime))
        self._table: dict[str, Any] = {**LIBRARY, **SCALARS, **BASICS, **DERIVATIVES, **INPUTS}
        self._table["jit"] = jit
        self.names = frozenset({*self._table, *models.NAMES})

    def get(self, name: str) -> Any:
        if name not in self._table and name in models.NAMES:
            self._table[name] = models.builtin(name)
        return self._table.get(name, MISSING)
