"""Starts compiled kernels on a GPU."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import triton

from opwright.errors import NoCompilerError
from opwright.targets.target import Source
from opwright.targets.triton.toolchain import Launcher, compiled


def on_gpu(source: Source, device: int) -> Launcher:
    """It launches on the current stream of the current device, which must be `device`."""
    with _building_c():
        driver = triton.runtime.driver.active
    kernel, stream = (
        compiled(source, driver.get_current_target(), device),
        driver.get_current_stream,
    )
    with _building_c():
        kernel[1, 1, 1]  # This loads it, which would otherwise happen in a launch, or a capture.
    return lambda programs, arguments: kernel[programs, 1, 1](*arguments, stream=stream(device))


@contextmanager
def _building_c() -> Iterator[None]:
    """Triton builds its driver's bindings on first use, and in 3.6 a launcher for each kernel."""
    try:
        yield
    except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise NoCompilerError(
            "Triton needs a C compiler and Python's headers to launch kernels on a GPU. Install "
            f"them, as with `apt install gcc python3-dev`, or set CC. It reported: {error}"
        ) from None
