"""Pretrained models from Hugging Face, as ordinary modules."""

from pullback.models._loading import load

__all__ = ["load"]
