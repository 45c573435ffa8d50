"""Reading, writing and converting LLVM IR."""
