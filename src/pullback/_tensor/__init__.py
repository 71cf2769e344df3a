"""The tensor, the functions on it, trees, and the public transformations."""
