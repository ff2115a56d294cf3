"""Our kernels behind torch's own ops: the switch, and one module for each group of ops."""
