"""What the back ends of all GPUs share."""
