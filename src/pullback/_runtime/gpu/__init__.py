"""What the runtimes of all GPUs share."""
