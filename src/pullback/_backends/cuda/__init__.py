"""The back end for CUDA."""
