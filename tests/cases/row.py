"""What a row is, and the inputs that many rows share."""

from dataclasses import dataclass, field

import numpy as np
import torch

import opwright as ow


@dataclass
class Case:
    name: str
    """The op, then an optional label after a space."""
    theirs: object
    """The same thing in PyTorch."""
    shapes: list
    ours: object = None
    positive: bool = False
    """Whether the inputs must be above zero."""
    rejects: list = field(default_factory=list)
    """Arguments of the op that must raise. A tuple is a shape, and stands for an array."""

    def __post_init__(self):
        self.op = getattr(ow, self.name.split()[0], self.ours)
        self.ours = self.ours or self.op


ONE = [(3, 37)]
TWO = [(5, 1, 19), (3, 1)]
CUBE = [(5, 18, 21)]
IDS = np.array([[2, 0, 2], [6, 2, 5]])
COMPLEX = np.ones((2, 2), np.complex64)
MISMATCHED = [(2, 3), (4,)]


def same(name, *, positive=False, shapes=ONE, rejects=()):
    return Case(name, getattr(torch, name), shapes, positive=positive, rejects=rejects)


def operator(name, function, shapes=TWO, *, positive=False):
    """Code that reads the same for both libraries."""
    return Case(name, function, shapes, function, positive)


def either(name, function, shapes=ONE, **fields):
    """Code that takes the library as its first argument."""
    return Case(name, lambda *x: function(torch, *x), shapes, lambda *x: function(ow, *x), **fields)


def called(name, theirs, shapes, *args, rejects=(), **kwargs):
    """Both functions get the same options after their arrays."""
    op = getattr(ow, name.split()[0])
    return Case(
        name,
        lambda *x: theirs(*x, *args, **kwargs),
        shapes,
        lambda *x: op(*x, *args, **kwargs),
        rejects=rejects,
    )
