"""Datasets, and a loader whose order can be saved, resumed and shared among processes."""

from opwright.data.augment import random_flip, random_shift
from opwright.data.datasets import Dataset, Subset, TensorDataset, random_split
from opwright.data.idx import read_idx
from opwright.data.loader import DataLoader
from opwright.data.mnist import MNIST
from opwright.data.padding import PaddingCollator
from opwright.data.tokens import TokenDataset, write_tokens

__all__ = [
    "MNIST",
    "DataLoader",
    "Dataset",
    "PaddingCollator",
    "Subset",
    "TensorDataset",
    "TokenDataset",
    "random_flip",
    "random_shift",
    "random_split",
    "read_idx",
    "write_tokens",
]
