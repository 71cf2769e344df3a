"""Schedules: how a nest becomes a kernel."""
