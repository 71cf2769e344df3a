"""Machine code for the host's processor, through LLVM."""
