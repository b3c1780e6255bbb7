"""Cortex: a small language whose tensors, derivatives and networks are Opwright's."""

from opwright.cortex.interpreter import Interpreter, check
from opwright.cortex.source import CortexError

__all__ = ["CortexError", "Interpreter", "check"]
