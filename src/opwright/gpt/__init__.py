"""A GPT language model in GPT-2's layout, and its tokenizers."""

from opwright.gpt.config import GPTConfig
from opwright.gpt.model import GPT
from opwright.gpt.tokenizers import BPETokenizer, CharTokenizer, Tokenizer

__all__ = ["GPT", "BPETokenizer", "CharTokenizer", "GPTConfig", "Tokenizer"]
