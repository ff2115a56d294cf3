"""CUDA's runtime: its devices, streams and graph pools."""

import contextlib
import ctypes
from pathlib import Path
from typing import Any

import torch

_c: Any = torch._C


def cuda_arch_flags() -> list[str]:
    """The architectures compiled in. Asking makes CUDA unusable in children forked afterwards."""
    return (_c._cuda_getArchFlags() or "").split()


def initialised_cuda_devices() -> list[Any]:
    """Each device's properties. The public calls may count by the mask as it is now, not as it was."""
    cuda: Any = torch.cuda
    return [cuda._get_device_properties(index) for index in range(_c._cuda_getDeviceCount())]


def cuda_has_context(index: int) -> bool:
    return bool(_c._cuda_hasPrimaryContext(index))


def current_cuda_stream(device: torch.device) -> int:
    return int(_c._cuda_getCurrentRawStream(device.index))


def current_stream_in_c() -> Any:
    """The C function that gives a CUDA device's current stream."""
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so")).aoti_torch_get_current_cuda_stream


def abandon_capture(device: torch.device, pool: Any) -> None:
    """What `CUDAGraph` leaves undone after a capture that CUDA has refused."""
    with contextlib.suppress(RuntimeError):  # Newer versions do this much.
        _c._cuda_endAllocateToPool(device.index, pool)
    _c._cuda_releasePool(device.index, pool)
