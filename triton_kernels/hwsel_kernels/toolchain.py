"""A trial of everything that a launch needs."""

import torch
import triton
import triton.language as tl


@triton.jit
def hwsel_trial(out: tl.tensor) -> None:
    tl.store(out, 0.0)


def build_a_launcher() -> None:
    """Compile and load a kernel without running it. Raises if Triton cannot, for want of a C compiler, say."""
    hwsel_trial.warmup(torch.float32, grid=(1,))[1, 1, 1]
