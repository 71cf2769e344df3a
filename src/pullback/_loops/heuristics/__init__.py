"""The default schedule for each kind of nest, and the alternatives that the autotuner tries."""
