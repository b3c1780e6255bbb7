"""Passes from a graph to a graph. `passes.py` lists them in order."""
