"""Transformations of programs: jvp, transpose, batching and activity analysis."""
