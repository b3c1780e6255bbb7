"""Loops that carry a state: their layout, their tiles, and chunks of time for the linear ones."""
