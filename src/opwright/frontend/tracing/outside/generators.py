"""Objects whose state changes in code that cannot be watched: random generators."""

import pickle
import random
import sys
from typing import Any


def _accessors(value: Any) -> tuple[Any, Any] | None:
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.getstate, value.setstate
    if numpy and issubclass(kind, numpy.Generator):
        bits = value.bit_generator
        return (lambda: bits.state), (lambda state: setattr(bits, "state", state))
    if numpy and issubclass(kind, numpy.RandomState):
        return value.get_state, value.set_state
    return None


class GeneratorState:
    def __init__(self, generator: Any) -> None:
        accessors = _accessors(generator)
        assert accessors
        self.generator, (self._read, self._write) = generator, accessors
        self._before = pickle.dumps(self._read())

    @staticmethod
    def serves(value: Any) -> bool:
        return _accessors(value) is not None

    @property
    def has_moved(self) -> bool:
        return pickle.dumps(self._read()) != self._before

    def rewind(self) -> None:
        self._write(pickle.loads(self._before))
