"""The one bounded cache, for traces, programs and whatever else is compiled."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Cache(dict[_Key, _Value]):
    """A look-up costs no more than a dictionary's, since a hit is not noted."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def add(self, key: _Key, value: _Value) -> _Value:
        """Evicts the oldest entry, so that ever new shapes do not use ever more memory."""
        if len(self) >= self.limit:
            self.pop(next(iter(self)), None)
        self[key] = value
        return value
