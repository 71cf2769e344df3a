"""The runtime for WebGPU."""
