"""Union-find."""

from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Partition(Generic[_Item]):
    def __init__(self) -> None:
        self._above: dict[_Item, _Item] = {}

    def leader(self, item: _Item) -> _Item:
        while (above := self._above.get(item, item)) != item:
            self._above[item], item = self._above.get(above, above), above
        return item

    def join(self, a: _Item, b: _Item) -> None:
        self._above[self.leader(a)] = self.leader(b)
