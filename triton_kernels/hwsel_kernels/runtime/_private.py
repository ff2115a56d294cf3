"""Every use of private torch and Triton API by the kernels. tests/test_private_api.py pins them."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor


def cuda_shortcuts() -> tuple[Callable[[], int] | None, Callable[[int], int], Callable[..., torch.Tensor]]:
    """Current device, its raw stream and `empty_strided`, without the public wrappers' microseconds.

    The first is None where there is only one device, and so no need to ask.
    """
    c: Any = torch._C
    current_device = c._cuda_getDevice if c._cuda_getDeviceCount() > 1 else None
    return current_device, c._cuda_getCurrentRawStream, c._dynamo.guards._empty_strided_cuda


def direct_launch(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A compiled kernel's entry point, and the arguments that go between its stream and its own."""
    launcher, rest = compiled.run, (compiled.packed_metadata, None, None, None)
    if triton.__version__.startswith("3.6.") and type(launcher).__name__ == "CudaLauncher":
        # This release's Python wrapper only allocates scratch memory, which our kernels do not ask for.
        if not (launcher.global_scratch_size or launcher.profile_scratch_size):
            flags = (launcher.launch_cooperative_grid, launcher.launch_pdl)
            return launcher.launch, (compiled.function, *flags, None, None, *rest)
    return launcher, (compiled.function, *rest)


def rebase(fields: dict[str, Any], base: torch.Tensor) -> TensorDescriptor:
    """A descriptor from fields that were validated once already."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__.update(fields, base=base)
    return descriptor
