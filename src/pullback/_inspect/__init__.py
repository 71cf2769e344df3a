"""`explain`: reports on what the compiler makes of a function."""
