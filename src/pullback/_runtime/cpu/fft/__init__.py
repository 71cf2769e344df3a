"""Native Fourier transforms: one kernel for each type, and a table of steps for each size."""
