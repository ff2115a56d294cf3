"""The backends, in default order of preference, with their names and aliases."""

import enum

from ...errors import UnknownBackendError
from . import host


class Backend(enum.Enum):
    """A family of devices.

    >>> Backend.parse(" Level-Zero ")
    <Backend.XPU: 'xpu'>
    """

    CUDA = "cuda"
    ROCM = "rocm"
    TPU = "tpu"
    XPU = "xpu"
    MPS = "mps"
    EXTERNAL = "external"  # whichever other accelerator is registered with torch
    VULKAN = "vulkan"
    WGPU = "wgpu"
    CPU = "cpu"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def parse(cls, name: "str | Backend") -> "Backend":
        """The backend with this name or alias. Case and surrounding space do not count.

        The external backend also goes by the name that torch has for it here, such as "npu".
        """
        spelt = str(name).strip().lower().replace("-", "_")
        try:
            return cls(_ALIASES.get(spelt, spelt))
        except ValueError:
            if spelt == host.find().external_type():
                return cls.EXTERNAL
            raise UnknownBackendError(f"unknown backend {name!r:.80}. Use one of {', '.join(map(str, cls))}") from None

    @property
    def is_gpu(self) -> bool:
        return self not in (Backend.CPU, Backend.TPU, Backend.EXTERNAL)

    @property
    def supports_autograd(self) -> bool:
        """Every backend is a real torch device, so every one can train."""
        return True

    def is_available(self) -> bool:
        """Whether this machine has a device of this backend that torch can use."""
        return host.find().device_count(self) > 0


_ALIASES = {
    "nvidia": "cuda",
    "oxicuda": "cuda",
    "hip": "rocm",
    "amd": "rocm",
    "xla": "tpu",
    "levelzero": "xpu",
    "level_zero": "xpu",
    "intel": "xpu",
    "metal": "mps",
    "apple": "mps",
    "webgpu": "wgpu",
    "scirs": "cpu",
}

ORDER = {backend: position for position, backend in enumerate(Backend)}
BRIDGED = (Backend.VULKAN, Backend.WGPU)
TORCH_TYPES = {Backend.ROCM: "cuda", Backend.VULKAN: "wgpu"}
# The variables that hide a backend's devices. `hwsel run` sets the first.
MASKS = {
    Backend.CUDA: ("CUDA_VISIBLE_DEVICES",),
    Backend.ROCM: ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    Backend.XPU: ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
    Backend.TPU: ("TPU_VISIBLE_DEVICES",),
}
