"""With OPWRIGHT_DUMP_IR=1, the IR goes to standard error after every pass."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

_IR = TypeVar("_IR")


def is_dumping() -> bool:
    return os.environ.get("OPWRIGHT_DUMP_IR", "0") not in ("", "0")


def dumped(name: str, ir: _IR, text_of: Callable[[_IR], str] = str) -> _IR:
    if is_dumping():
        print(f"=== {name} ===\n{text_of(ir)}\n", file=sys.stderr)
    return ir


def run_passes(passes: Iterable[tuple[str, Callable[[_IR], _IR]]], ir: _IR) -> _IR:
    for name, run in passes:
        ir = dumped(name, run(ir))
    return ir
