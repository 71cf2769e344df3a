"""The runtime for NVIDIA GPUs."""
