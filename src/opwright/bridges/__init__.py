"""Other libraries' arrays in and out. Each bridge loads when its first array turns up."""

from opwright.frontend.hosts import BRIDGES, REPORTING

BRIDGES.update({name: f"opwright.bridges.{name}" for name in ("numpy", "torch", "jax", "mlx")})
BRIDGES["jaxlib"] = BRIDGES["jax"]
REPORTING["torch"] = "Tensor"
