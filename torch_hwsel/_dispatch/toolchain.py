"""Whether Triton can run here, and on which tensors."""

import functools
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from ..errors import HwselWarning

if TYPE_CHECKING:
    from hwsel_kernels import tuning

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_complaints: set[str] = set()


@functools.cache
def _mode() -> str:
    typed = os.environ.get("HWSEL_KERNELS", "")
    mode = typed.strip().lower() or "auto"
    if mode not in ("auto", "aten", "triton"):
        raise ValueError(f"HWSEL_KERNELS is {typed!r}: set it to auto, aten or triton, or unset it")
    return mode


def _interprets() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@functools.cache
def _triton_runs_on(device_type: str) -> bool:
    if _mode() == "aten" or device_type not in ("cuda", "xpu", "cpu"):
        return False
    if device_type == "cpu":
        return _mode() == "triton" and _interprets()
    try:
        from hwsel_kernels.runtime import toolchain

        toolchain.build_a_launcher(device_type)
    except Exception as error:
        warnings.warn(
            f"torch.ops.hwsel runs ATen on {device_type}, because Triton cannot start: {error}. "
            "Install Triton (the `triton` extra), a C compiler and Python's headers, "
            "or set HWSEL_KERNELS=aten to keep ATen without this warning.",
            HwselWarning,
            stacklevel=2,
        )
        return False
    return True


def covers(*tensors: torch.Tensor | None, dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES) -> bool:
    """Whether the Triton kernels take these tensors."""
    present = [t for t in tensors if t is not None]
    device = present[0].device
    if any(t.device != device or t.dtype not in dtypes or t.layout != torch.strided or t.is_nested for t in present):
        return False
    if not _triton_runs_on(device.type):
        return False
    tuning_of(device)  # This warns of a record that was ignored.
    return all(t.dtype != torch.bfloat16 for t in present) or has_bfloat16(device)


def tuning_of(device: torch.device) -> "tuning.Found":
    from hwsel_kernels import tuning
    from hwsel_kernels.tuning import target

    found = tuning.find(target.of(device))
    if found.complaint and found.complaint not in _complaints:
        _complaints.add(found.complaint)
        message = f"ignoring a tuning record, since {found.complaint}. Run `hwsel tune` to measure the card again."
        warnings.warn(message, HwselWarning, stacklevel=2)
    return found


@functools.cache
def limits_of(device: torch.device) -> Mapping[str, int]:
    """The sizes from which the overrides win, where the card's record has them."""
    try:
        return tuning_of(device).tuning.limits
    except ImportError:  # Triton is not installed.
        return {}


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    from hwsel_kernels.tuning import target

    return target.of(device).has_bfloat16


def multiplies(device: torch.device) -> bool:
    """Whether Triton's matmuls use the matrix units. On NVIDIA cards before sm_80 they are plain multiply-adds."""
    return has_bfloat16(device)
