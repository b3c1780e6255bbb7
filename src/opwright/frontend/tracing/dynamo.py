"""The way out of our own code while `torch.compile` is reading it.

It interprets Python as it goes, and can follow an import statement but not `importlib`. So this is
the one place that names a bridge.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def is_reading_python() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


@contextmanager
def switched_off() -> Iterator[None]:
    """For deep recursion. While Dynamo's hook is on, each Python call takes up the C stack."""
    torch = sys.modules.get("torch")
    before = torch and torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        if torch:
            torch._C._dynamo.eval_frame.set_eval_frame(before)


def call_primitive(number: str, args: Any, kwargs: Any) -> Any:
    """As one op of PyTorch's graph."""
    from opwright.bridges.torch.eager.dynamo import while_compiling

    return while_compiling(number, args, kwargs)


def call_outside_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Between two of its graphs, for functions that it could not name by a number."""
    from opwright.bridges.torch.eager.dynamo import outside_graph

    return outside_graph(function, args, kwargs)
