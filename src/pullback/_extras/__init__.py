"""NumPy's less common functions, written on the public API. Each file loads on first use."""
