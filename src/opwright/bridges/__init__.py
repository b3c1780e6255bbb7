"""Other libraries' arrays in and out. Each bridge loads when its first array turns up."""

from opwright.frontend.hosts import BRIDGES

BRIDGES.update(numpy="opwright.bridges.numpy", torch="opwright.bridges.torch")
