"""The transforms, tracers and modes that may be watching a call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_c: Any = torch._C
DispatchMode: Any = _python_dispatch.TorchDispatchMode


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def functorch_active() -> bool:
    return bool(_c._are_functorch_transforms_active())


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Tensors made here are plain ones, which may outlive `torch.func`'s transforms and inference mode."""
    with _c._DisableFuncTorch(), torch.inference_mode(False):
        yield


def is_batched(tensor: torch.Tensor) -> bool:
    return bool(_c._functorch.is_legacy_batchedtensor(tensor) or _c._functorch.is_functorch_wrapped_tensor(tensor))


def dispatch_mode_active() -> bool:
    return bool(_c._len_torch_dispatch_stack())


def function_mode_active() -> bool:
    """Other than the one that `torch.set_default_device` and `with device:` use."""
    if not _c._len_torch_function_stack():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def is_tracing() -> bool:
    """Whether `torch.jit.trace` or `torch.fx.symbolic_trace` is."""
    return bool(_c._is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing())
