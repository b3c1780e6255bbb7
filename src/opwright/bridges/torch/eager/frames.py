"""Keeps Dynamo out of the functions that autograd calls back."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def unread(function: _Function) -> _Function:
    """A `.backward()` inside a compiled function has Dynamo on, and it would read our compiler.

    `torch.compiler.disable` does the same, but takes seconds to import.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
