"""The words at the start of the CPU's workspace, through which kernels and the VM report."""

# A routine reports that it is SUSPENDED, and is told when it is RESUMING.
FAILED_CHECK, BAD_INDEX, BAD_SIZE, FUEL_LEFT, SUSPENDED, RESUMING, STATUS_SIZE = range(7)
