"""Convolutions as products or sums over windows. `lowering.py` has the pass."""
