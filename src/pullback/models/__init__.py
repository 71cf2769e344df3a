"""Pretrained models from Hugging Face, as ordinary modules."""

from pullback.models._loading import load, load_tokenizer

__all__ = ["load", "load_tokenizer"]
