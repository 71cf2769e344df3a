"""Data sets, samplers, the loader of batches and image augmentations, with PyTorch's names.

The image functions take a Pillow image, or a tensor of shape `(..., channels, height, width)`, and
return a tensor. The random ones draw separately for each image of a batch, from `rng` or else the
default generator. A `size` is `(height, width)`, or one number. See docs/data.md.
"""

from pullback.data._collate import default_collate
from pullback.data._colors import color_jitter, normalize
from pullback.data._datasets import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from pullback.data._folder import ImageFolder
from pullback.data._geometry import (
    center_crop,
    random_crop,
    random_erasing,
    random_horizontal_flip,
    random_resized_crop,
    random_vertical_flip,
    resize,
)
from pullback.data._images import to_tensor
from pullback.data._jobs import get_worker_info
from pullback.data._loader import DataLoader
from pullback.data._samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "ImageFolder",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "center_crop",
    "color_jitter",
    "default_collate",
    "get_worker_info",
    "normalize",
    "random_crop",
    "random_erasing",
    "random_horizontal_flip",
    "random_resized_crop",
    "random_split",
    "random_vertical_flip",
    "resize",
    "to_tensor",
]
