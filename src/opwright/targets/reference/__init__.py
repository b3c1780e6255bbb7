"""The slow ways to run each IR, which the targets are tested against."""
