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


def extra(module: str, name: str, user: str = "This") -> Any:
    """Imports a module that needs the extra called `name`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (library := (error.name or "").partition(".")[0]) not in _LIBRARIES.get(name, [name]):
            raise
        raise MissingExtraError(
            f"{user} needs {library}. Install it: pip install 'opwright[{name}]'"
        ) from None
