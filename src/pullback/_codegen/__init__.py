"""From scheduled nests to the kernel language, and from that to LLVM IR, CUDA C++ and WGSL."""
