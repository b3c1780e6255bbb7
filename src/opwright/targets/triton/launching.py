"""Starts compiled kernels on a GPU."""

import triton

from opwright.targets.target import Source
from opwright.targets.triton.toolchain import Launcher, compiled


def on_gpu(source: Source, device: int) -> Launcher:
    """It launches on the current stream of the current device, which must be `device`."""
    kernel = compiled(source, triton.runtime.driver.active.get_current_target(), device)
    kernel[1, 1, 1]  # This loads it, which would otherwise wait for a launch, perhaps in a capture.
    return lambda programs, arguments: kernel[programs, 1, 1](*arguments)
