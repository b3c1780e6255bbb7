"""From a graph to a plan of fused kernels, for no target in particular. Start at `plan.py`."""
