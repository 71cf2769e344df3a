"""Special functions, each written once for both tiers.

A formula gets an `Arithmetic`, and values that are NumPy arrays or the kernel language's.
docs/accuracy.md gives the method and the error of each.
"""
