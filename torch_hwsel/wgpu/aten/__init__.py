"""The ATen ops that have WGSL kernels. Importing this fills `dispatch.KERNELS`."""

from . import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    embeddings,
    indexing,
    losses,
    memory,
    normalization,
    optimizers,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    resampling,
    scans,
    sorting,
    transformer,
)
