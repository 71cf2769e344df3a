"""Transformations of programs: jvp, transpose and batching."""
