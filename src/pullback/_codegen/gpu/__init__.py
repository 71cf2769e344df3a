"""Kernels for GPUs. Each says what one thread of a workgroup does."""
