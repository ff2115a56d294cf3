"""Triton kernels and their launchers. Private to torch-hwsel: call them through `torch.ops.hwsel`.

Each kernel has a `plan` function. It reads shapes, strides and dtypes once, and returns a `Plan`:
a function that only allocates and launches, for any tensors laid out the same way.
"""
