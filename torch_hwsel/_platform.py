"""File names that differ between systems."""

import os

CUDA_DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
