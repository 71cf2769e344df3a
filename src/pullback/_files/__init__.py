"""Saving and loading trees of tensors."""
