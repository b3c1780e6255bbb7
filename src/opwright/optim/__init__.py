"""Optimizers, with PyTorch's names and defaults."""

from opwright.optim import lr_scheduler
from opwright.optim.adam import Adam, AdamW
from opwright.optim.optimizer import Optimizer

__all__ = ["Adam", "AdamW", "Optimizer", "lr_scheduler"]
