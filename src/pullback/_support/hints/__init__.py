"""Errors that say what to write for a spelling of PyTorch or JAX. None of those is an alias."""
