"""What the chip that holds a tensor can do. How fast it does that is in `tuning`."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton


@dataclass(frozen=True)
class Target:
    arch: str
    multiprocessors: int
    name: str = ""
    shared_memory: int = 64 << 10  # bytes that one program may use
    has_tma: bool = False

    @property
    def has_bfloat16(self) -> bool:
        return not self.arch.startswith("sm_") or int(self.arch[3:]) >= 80

    @property
    def has_tf32(self) -> bool:
        return self.arch.startswith("sm_") and int(self.arch[3:]) >= 80

    def precision(self, dtype: torch.dtype, allow_tf32: bool) -> str:
        """How `formulas.multiply` treats operands of `dtype`."""
        if dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
            return "widen"
        return "tf32" if dtype == torch.float32 and allow_tf32 and self.has_tf32 else "ieee"

    def full_precision(self, dtype: torch.dtype) -> str:
        """The same, where float32 must keep its accuracy. Three products in TF32 are quicker than one without."""
        return "tf32x3" if dtype == torch.float32 and self.has_tf32 else self.precision(dtype, allow_tf32=False)


@functools.cache
def of(device: torch.device) -> Target:
    if device.type == "xpu":
        intel = torch.xpu.get_device_properties(device)
        return Target("xpu", intel.gpu_subslice_count, intel.name)
    if device.type != "cuda":
        return Target("interpreter", 4)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(card.gcnArchName.partition(":")[0], card.multi_processor_count, card.name)
    arch = f"sm_{card.major}{card.minor}"
    return Target(arch, card.multi_processor_count, card.name, card.shared_memory_per_block_optin, card.major >= 9)
