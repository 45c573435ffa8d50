"""The CPU device: the GPU's own LLVM IR, retargeted to the host."""
