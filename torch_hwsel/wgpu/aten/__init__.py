"""The ATen ops that have WGSL kernels. Importing this fills `dispatch.KERNELS`."""

from . import elementwise, indexing, memory, normalization, pooling, products, random, recurrent, reductions  # noqa: F401
