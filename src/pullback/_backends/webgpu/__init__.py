"""The back end for WebGPU."""
