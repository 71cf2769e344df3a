"""Schedules for GPUs: a kernel is what one thread does, in a grid of groups of threads."""
