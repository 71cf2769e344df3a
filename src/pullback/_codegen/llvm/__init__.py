"""The kernel language as LLVM IR."""
