"""The order of values: each comes just before its first use, so that few are live at once."""

from collections.abc import Container, Iterable, Sequence
from typing import Protocol, Self, TypeVar


class _HasInputs(Protocol):
    @property
    def inputs(self) -> Sequence[Self]: ...


_Vertex = TypeVar("_Vertex", bound=_HasInputs)


def in_order_of_need(
    goals: Iterable[_Vertex], given: Container[_Vertex], leaves: Container[_Vertex] = ()
) -> list[_Vertex]:
    """What it takes to compute `goals` from the values `given`. `leaves` need no inputs."""
    order: dict[_Vertex, None] = {}
    stack = list(goals)[::-1]
    while stack:
        value = stack[-1]
        if value in given or value in order:
            stack.pop()
        elif value not in leaves and (
            missing := [x for x in value.inputs if x not in order and x not in given]
        ):
            stack += reversed(missing)
        else:
            order[stack.pop()] = None
    return list(order)
