"""From a plan to running kernels. `builder` makes a `plan`, `compiler` compiles its kernels, and `executor` runs it."""
