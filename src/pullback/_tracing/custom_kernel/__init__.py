"""`pb.kernel`: from a Python function on scalars to the lines of a kernel."""
