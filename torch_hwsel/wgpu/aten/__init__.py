"""The ATen ops that have WGSL kernels. Importing this fills `dispatch.KERNELS`."""

from . import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    embeddings,
    indexing,
    losses,
    matmul,
    memory,
    normalization,
    optimizers,
    pooling,
    random,
    recurrent,
    reductions,
    resampling,
    scans,
    sorting,
    transformer,
)
