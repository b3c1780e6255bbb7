"""Optional libraries, imported when they are first needed."""

import importlib
from typing import Any

from opwright.errors import MissingExtraError

_LIBRARIES = {
    "gpu": ("torch", "triton"),
    "opencl": ("pyopencl",),
    "hub": ("huggingface_hub",),
    "plot": ("matplotlib",),
}
_NOTES = {"triton": ", with a PyTorch that is built for a GPU. With any other: pip install triton"}


def extra(module: str, name: str, user: str = "This") -> Any:
    """Imports a module that needs the extra called `name`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (library := (error.name or "").partition(".")[0]) not in _LIBRARIES.get(name, [name]):
            raise
        raise MissingExtraError(
            f"{user} needs {library}. Install it: pip install 'opwright[{name}]'"
            + _NOTES.get(library, "")
        ) from None
