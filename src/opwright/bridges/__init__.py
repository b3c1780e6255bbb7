"""Other libraries' arrays in and out. Each bridge loads when its first array turns up."""

import importlib
import sys

from opwright.runtime.array_libraries import BRIDGES, REPORTING

BRIDGES.update({name: f"opwright.bridges.{name}" for name in ("numpy", "jax", "mlx")})
BRIDGES["torch"] = "opwright.bridges.torch.eager"
BRIDGES["jaxlib"] = BRIDGES["jax"]
REPORTING["torch"] = "Tensor"


class _BeforeLoading:
    """`torch.export.load` must find our op, and `import opwright` must not import PyTorch."""

    module = "torch._export.serde.serialize"

    def find_spec(self, name: str, *_: object) -> None:
        if name == self.module:
            importlib.import_module(BRIDGES["torch"])


if _BeforeLoading.module in sys.modules:
    importlib.import_module(BRIDGES["torch"])
else:
    sys.meta_path.insert(0, _BeforeLoading())
