"""`pb.script`: plain Python and NumPy, translated so that loops and branches are traced."""
