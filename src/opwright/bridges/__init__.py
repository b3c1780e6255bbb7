"""Other libraries' arrays in and out. Each bridge loads when its first array turns up."""

from opwright.runtime.array_libraries import BRIDGES, REPORTING

BRIDGES.update({name: f"opwright.bridges.{name}" for name in ("numpy", "jax", "mlx")})
BRIDGES["torch"] = "opwright.bridges.torch.eager"
BRIDGES["jaxlib"] = BRIDGES["jax"]
REPORTING["torch"] = "Tensor"
