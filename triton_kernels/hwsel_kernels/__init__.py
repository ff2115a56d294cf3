"""Triton kernels. They are private to torch-hwsel: call them through `torch.ops.hwsel`.

Beside each kernel is a `plan` function. It reads its tensors' shapes, strides and dtypes, and tells a `Builder` what to
allocate and launch. The plan that results serves any tensors that are laid out the same way.
"""
