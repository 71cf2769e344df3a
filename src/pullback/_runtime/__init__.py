"""Running programs: the choice of tier, execution plans, the VM, and devices."""
