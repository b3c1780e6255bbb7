"""Extracting the blueprint of a module that was written in Python."""
