"""From a plan to running kernels. `builder` makes a `plan`, `compiler` compiles its kernels, and `executor` runs it."""

# Importing torch sets off the registration of our ops. That must come before any module here is half imported.
import torch  # noqa: F401
