"""Datasets, and a loader whose order can be saved, resumed and shared among processes."""

from opwright.data.datasets import Dataset, Subset, TensorDataset, random_split
from opwright.data.loader import DataLoader
from opwright.data.tokens import TokenDataset, write_tokens

__all__ = [
    "DataLoader",
    "Dataset",
    "Subset",
    "TensorDataset",
    "TokenDataset",
    "random_split",
    "write_tokens",
]
