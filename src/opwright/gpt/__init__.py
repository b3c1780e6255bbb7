"""A GPT language model in GPT-2's layout."""

from opwright.gpt.model import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]
