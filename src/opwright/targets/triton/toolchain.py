"""Triton itself: its compiler, which needs no GPU, and its interpreter.

Both take the same text, beside the names that `prelude.py` defines for each.
"""

import functools
import linecache
import math
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from packaging.version import Version
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from opwright.errors import ArgumentError, MissingExtraError
from opwright.targets.target import Source
from opwright.targets.triton import prelude
from opwright.targets.triton.text import PASSED_AS, pointer_to

Launcher = Callable[[int, Sequence[Any]], None]
"""Takes the number of programs, and the arguments."""

_MOST_KERNELS = 512
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, "gfx950": 160}

# The interpreter patches `triton.language` while it runs, and has one state for all threads.
_lock = threading.RLock()


class Resources(NamedTuple):
    registers: int
    """For each thread."""
    spills: int
    """Bytes on NVIDIA's GPUs, and registers on AMD's."""
    shared_bytes: int


class _Parameter(NamedTuple):
    name: str
    type: str
    """As in a Triton signature, such as "*fp32"."""
    divisor: int


def _parameters(source: Source) -> list[_Parameter]:
    pointers = [_Parameter(x.name, pointer_to(x.dtype), x.alignment) for x in source.memories]
    return pointers + [
        _Parameter(x.name, PASSED_AS.get(x.dtype, "i64"), x.divisor) for x in source.arguments
    ]


def _has_dot(source: Source) -> bool:
    return "tl.dot" in source.text


def _warps(source: Source, target: GPUTarget) -> int:
    """A schedule counts on the tensor cores of sm_80 or later. Other products need more threads."""
    threads = math.prod(source.threads)
    if _has_dot(source) and target.backend == "hip":
        threads = min(2 * threads, 512)
    elif _has_dot(source) and target.arch < 80:
        threads = min(4 * threads, 512)
    return math.ceil(threads / int(target.warp_size))


def _defined(name: str, text: str, **names: Any) -> dict[str, Any]:
    """Triton reads a function's text back through `linecache`."""
    path = f"<{name}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    # The interpreter is fast only with these very functions.
    combiners = (
        tl.standard._sum_combine,
        tl.standard._elementwise_max,
        tl.standard._elementwise_min,
    )
    names |= dict(
        zip(("add", "greater", "lesser"), combiners, strict=True), tl=tl, __name__=__name__
    )
    exec(compile(text, path, "exec"), names)
    return names


def target_named(arch: str) -> GPUTarget:
    if found := re.fullmatch(r"sm_(\d+)", arch):
        return GPUTarget("cuda", int(found[1]), 32)
    if re.fullmatch(r"gfx\w+", arch):
        return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    raise ArgumentError(f"An architecture is named like 'sm_90' or 'gfx942', not {arch!r}.")


@functools.lru_cache(_MOST_KERNELS)
def compiled(source: Source, target: GPUTarget, device: int | None = None) -> Any:
    """Triton keeps the result on disk. Loaded code belongs to one `device`."""
    text = source.text + prelude.FOR_COMPILER[target.backend]
    names = _defined(source.name, text, libdevice=libdevice)
    names |= {x: triton.JITFunction(names[x]) for x in re.findall(r"def (\w+)", text)}
    signature = {x.name: x.type for x in _parameters(source)}
    hints = {
        (n,): [["tt.divisibility", x.divisor]]
        for n, x in enumerate(_parameters(source))
        if x.divisor > 1
    }
    warps = _warps(source, target)
    options: dict[str, Any] = {"num_warps": warps, "enable_fp_fusion": False}
    # Left to itself, the assembler may spill to fit one more program on a multiprocessor.
    all_registers = {"maxnreg": min(255, 2048 // warps)} if target.backend == "cuda" else {}
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False
    with _lock:
        tree = ASTSource(names[source.name], signature, attrs=hints)
        kernel = triton.compile(tree, target=target, options=options)
        while _has_too_many_stages(kernel.metadata, target):
            options["num_stages"] = kernel.metadata.num_stages - 1
            kernel = triton.compile(tree, target=target, options=options)
        if all_registers and _resources(kernel, target).spills:
            kernel = triton.compile(tree, target=target, options=options | all_registers)
        return kernel


def _has_too_many_stages(kernel: Any, target: GPUTarget) -> bool:
    """Each holds operands in shared memory. A second program there gains more than a third one."""
    room = _SHARED_KIB.get(target.arch, 99 if target.backend == "cuda" else 64) << 10
    programs = 2 if kernel.num_stages > 2 and kernel.num_warps <= 4 else 1
    return bool(kernel.num_stages > 1 and programs * kernel.shared > room)


def assembly(source: Source, arch: str) -> str:
    target = target_named(arch)
    return str(compiled(source, target).asm["ptx" if target.backend == "cuda" else "amdgcn"])


def resources(source: Source, arch: str) -> Resources:
    target = target_named(arch)
    return _resources(compiled(source, target), target)


@functools.lru_cache(_MOST_KERNELS)
def _resources(kernel: Any, target: GPUTarget) -> Resources:
    if target.backend == "hip":
        report = kernel.asm["amdgcn"]
        counts = (_number(rf"\.vgpr_{x}:\s+(\d+)", report) for x in ("count", "spill_count"))
        return Resources(next(counts), next(counts), kernel.metadata.shared)
    report = _output([triton.knobs.nvidia.cuobjdump.path, "-res-usage"], kernel.asm["cubin"])
    registers, spills = _number(r"REG:(\d+)", report), _number(r"STACK:(\d+)", report)
    if spills:  # Only the assembler tells spills from the stack that a sine of a huge angle needs.
        name = re.findall(r"\.target (\w+)", ptx := kernel.asm["ptx"])[0]
        command = [get_ptxas(target.arch).path, "-v", "--fmad=false", f"--gpu-name={name}"]
        spills = _number(r"(\d+) bytes spill stores", _output(command, ptx.encode()))
    return Resources(registers, spills, kernel.metadata.shared)


def _number(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)))


def _output(command: list[str], content: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel").write_bytes(content)
        return subprocess.check_output(
            [*command, "kernel"], cwd=folder, stderr=subprocess.STDOUT, text=True
        )


_HELD_AS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}


@functools.lru_cache(_MOST_KERNELS)
def interpreted(source: Source) -> Launcher:
    if Version(triton.__version__).release < (3, 9):  # Older interpreters round inside `fma`.
        raise MissingExtraError(
            f"The device 'triton-cpu' needs Triton 3.9, not {triton.__version__}. Upgrade it."
        )
    names = _defined(source.name, source.text + prelude.ROUND_TO_TF32, **prelude.FOR_INTERPRETER)
    names |= {x: triton.JITFunction(names[x]) for x in re.findall(r"def (combine\w+)", source.text)}
    function, signature = names[source.name], [x.name for x in _parameters(source)]
    types = [tl.str_to_ty(x.type, None) for x in _parameters(source)]
    held_as = [_HELD_AS.get(x.type, np.uint64) for x in _parameters(source)]
    promises = [(n, x.divisor) for n, x in enumerate(_parameters(source)) if x.divisor > 1]

    def launch(programs: int, arguments: Sequence[Any]) -> None:
        # A GPU would fault on a broken promise, so the interpreter must not let one pass.
        assert not any(arguments[n] % divisor for n, divisor in promises)
        given = zip(arguments, held_as, types, strict=True)
        typed = [
            tl.tensor(TensorHandle(np.array([x], held), kind), kind) for x, held, kind in given
        ]
        with _lock, np.errstate(all="ignore"), _wrapping_integers():
            interpreter.GridExecutor(function, signature, (programs,))(*typed)

    return launch


@contextmanager
def _wrapping_integers() -> Iterator[None]:
    """Hashes overflow on purpose, and looking for that takes a third of the interpreter's time."""
    builder = interpreter.interpreter_builder
    usual, builder.options = builder.options, replace(builder.options, sanitize_overflow=False)
    try:
        yield
    finally:
        builder.options = usual
