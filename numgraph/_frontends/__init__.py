"""The compilers of kernels. Every use of their internals is here."""
