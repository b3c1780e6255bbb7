"""Python objects that a trace made, to be made again around other tensors."""

import copy
import gc
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.frontend.tensor.trees import Composite
from opwright.frontend.tracing.outside.code import owner_of_module
from opwright.frontend.tracing.outside.guard import ATOMS
from opwright.runtime.array_libraries import library_of

_COPIED = (list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict)
_LINKING = (types.SimpleNamespace, types.MethodType, slice)


class Template:
    """`hole_for` says of each part whether something else will stand there: None if not."""

    def __init__(self, value: Any, hole_for: Callable[[Any], Any]) -> None:
        self._value, self.holes, self._shared = value, dict[int, Any](), dict[int, Any]()
        self.functions: list[types.FunctionType] = []
        """They are shared, although they were made in the trace."""
        seen, pending = set(), [value]
        while pending:
            if id(part := pending.pop()) in seen or issubclass(kind := type(part), ATOMS):
                continue
            seen.add(id(part))
            if (hole := hole_for(part)) is not None:
                self.holes[id(part)] = hole
            elif kind is np.ndarray or (_is_copied(kind) and not library_of(part)):
                pending += _parts(part)
            else:
                self._shared[id(part)] = part
                self.functions += [part] if kind is types.FunctionType else []

    def fill(self, value_for: Callable[[Any], Any]) -> Any:
        given = {key: value_for(hole) for key, hole in self.holes.items()}
        return copy.deepcopy(self._value, self._shared | given)


def _is_copied(kind: type) -> bool:
    if kind in _COPIED or kind in _LINKING or issubclass(kind, (Composite, tuple)):
        return True
    return not issubclass(kind, type) and owner_of_module(kind.__module__).is_followed


def _parts(value: Any) -> list[Any]:
    """An instance's own dictionary is no part, since a copy must not share it."""
    if type(value) is slice:
        return [value.start, value.stop, value.step]
    own = getattr(value, "__dict__", None) if type(value) is not types.MethodType else None
    parts = [x for x in gc.get_referents(value) if x is not own]
    return [*parts, *(own or {}).values()]
