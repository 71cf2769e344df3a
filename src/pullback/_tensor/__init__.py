"""The tensor handle, lazy evaluation, the tape, and trees."""
