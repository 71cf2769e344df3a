"""Kernels for the CPU: SIMD loops, and the microkernels."""
