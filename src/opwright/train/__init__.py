"""A training loop with validation, logs and checkpoints, in one process or many."""

from opwright.train.trainer import Trainer

__all__ = ["Trainer"]
