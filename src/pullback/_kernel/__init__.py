"""The kernel language: loops over explicit vectors, and the functions written in it."""
