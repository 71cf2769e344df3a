"""Batches from arrays and from any indexable data set, with PyTorch's names."""

from pullback.data._collate import default_collate
from pullback.data._datasets import Subset, TensorDataset, random_split
from pullback.data._loader import DataLoader

__all__ = ["DataLoader", "Subset", "TensorDataset", "default_collate", "random_split"]
