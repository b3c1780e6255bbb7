"""An interrupt that arrives while a program writes its state waits for the caller to catch up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Waiting(threading.local):
    errors: list[BaseException] | None = None


_waiting = _Waiting()


@contextmanager
def postponed() -> Iterator[None]:
    """Inside it, a run that has reached its end returns, and what interrupted it is raised last."""
    errors: list[BaseException] = []
    outer, _waiting.errors = _waiting.errors, errors
    try:
        yield
    finally:
        _waiting.errors = outer
        if errors:
            raise errors[0]


def postpone(error: BaseException) -> None:
    if _waiting.errors is None:
        raise error
    _waiting.errors.append(error)
