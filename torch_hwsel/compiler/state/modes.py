"""The settings that change what a graph computes."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

AUTOCAST_DEVICE_TYPES: list[str] = []  # those that have a compiler
_cuda = torch.backends.cuda
_ATTENTION_BACKENDS = (
    (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
)


def attention_backends() -> list[bool]:
    """Which of them `sdpa_kernel` allows now."""
    return [is_enabled() for is_enabled, _ in _ATTENTION_BACKENDS]


def has_backends_besides_cudnn() -> bool:
    return bool(_cuda.mem_efficient_sdp_enabled() and _cuda.math_sdp_enabled())


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """For attention, where the script allows other backends. cuDNN takes 100 ms or more to plan each new call."""
    was_enabled = _cuda.cudnn_sdp_enabled()
    _cuda.enable_cudnn_sdp(was_enabled and not has_backends_besides_cudnn())
    try:
        yield
    finally:
        _cuda.enable_cudnn_sdp(was_enabled)


class Modes(NamedTuple):
    has_gradients: bool
    autocast: list[tuple[str, bool, torch.dtype]]  # for each type of device
    autocast_depth: int  # Autocast keeps its casts of the weights until this falls to 0.
    attention_backends: list[bool]

    @classmethod
    def current(cls) -> "Modes":
        autocast = [
            (name, torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name in AUTOCAST_DEVICE_TYPES
        ]
        torch.autocast_increment_nesting()
        depth = torch.autocast_decrement_nesting()
        return cls(torch.is_grad_enabled(), autocast, depth, attention_backends())

    def without_autocast(self) -> "Modes":
        return self._replace(autocast=[(name, False, dtype) for name, _, dtype in self.autocast])

    def restore(self) -> None:
        torch.set_grad_enabled(self.has_gradients)
        for name, is_enabled, dtype in self.autocast:
            torch.set_autocast_enabled(name, is_enabled)
            torch.set_autocast_dtype(name, dtype)
        depth = torch.autocast_increment_nesting()
        while depth != self.autocast_depth:
            is_deeper = depth > self.autocast_depth
            depth = torch.autocast_decrement_nesting() if is_deeper else torch.autocast_increment_nesting()
        if not self.autocast_depth:
            torch.clear_autocast_cache()
        for (_, enable), is_enabled in zip(_ATTENTION_BACKENDS, self.attention_backends, strict=True):
            enable(is_enabled)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """These settings inside the block, and the present ones again after it."""
        outside = Modes.current()
        try:
            self.restore()
            yield
        finally:
            outside.restore()
