"""The CPU backend: lowers a circuit to programs over fixed buffers, for our own kernels."""
