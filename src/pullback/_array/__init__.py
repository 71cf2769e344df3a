"""The array functions, einsum, and structured tensors."""
