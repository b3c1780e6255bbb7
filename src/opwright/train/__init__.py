"""Training and sampling a character-level GPT. It serves the command, and exports nothing."""

__all__: list[str] = []
