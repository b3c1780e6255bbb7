"""Optimizers, with PyTorch's names and defaults."""

from opwright.optim import lr_scheduler
from opwright.optim.optimizer import Optimizer
from opwright.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
