"""A trial of everything that a launch needs."""

from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl

from . import _private, native


@triton.jit
def hwsel_trial(out: tl.tensor) -> None:
    tl.store(out, 0.0)


def build_a_launcher(device_type: str) -> None:
    """Compile a kernel and its launcher. Raises if Triton cannot, for want of a C compiler, say."""
    with ThreadPoolExecutor() as pool:  # Each of the three takes about half a second.
        pool.submit(_private.hash_triton)
        ours = pool.submit(native.launcher) if device_type == "cuda" and native.is_usable() else None
        compiled = hwsel_trial.warmup(torch.float32, grid=(1,))
    if ours:
        ours.result()
    else:
        compiled[1, 1, 1]
