"""The kernel language as WGSL."""
