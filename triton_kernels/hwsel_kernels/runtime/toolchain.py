"""A trial of everything that a launch needs."""

import torch
import triton
import triton.language as tl

from .launch import Launch


@triton.jit
def hwsel_trial(out: tl.tensor) -> None:
    tl.store(out, 0.0)


def build_a_launcher(device_type: str) -> None:
    """Compile and load a kernel without running it. Raises if Triton cannot, for want of a C compiler, say."""
    Launch(hwsel_trial, torch.device(device_type)).compile(torch.float32)[1, 1, 1]
