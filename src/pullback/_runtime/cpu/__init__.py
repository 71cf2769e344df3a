"""The CPU's execution plans, VM, thread pool and extern calls."""
