"""Higher-order primitives: loops, branches, custom rules and attention.

Their rules transform the programs that they hold, so they stand after `_transforms`.
"""
