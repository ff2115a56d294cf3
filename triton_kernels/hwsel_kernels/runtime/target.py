"""What the launchers need to know about the chip that holds a tensor."""

import functools
import re
from dataclasses import dataclass

import torch
import triton


@dataclass(frozen=True)
class Target:
    arch: str
    multiprocessors: int
    name: str = ""

    @property
    def has_bfloat16(self) -> bool:
        return not self.arch.startswith("sm_") or int(self.arch[3:]) >= 80

    @property
    def has_tf32(self) -> bool:
        return self.arch.startswith("sm_") and int(self.arch[3:]) >= 80

    @property
    def splits_float32(self) -> bool:
        """Whether three float16 products are known to beat one in float32.

        The H20 is a Hopper whose tensor cores are cut to about three times its float32 rate.
        """
        return self.arch == "sm_90" and not re.search(r"\bH20\b", self.name)

    @property
    def truncation(self) -> float:
        """The mean share by which Hopper's tensor cores, which round towards zero, shrink a sum of 64 mixed terms."""
        return 0.0 if triton.knobs.runtime.interpret else 0.75 * 2**-23

    def precision(self, dtype: torch.dtype, allow_tf32: bool) -> str:
        """How `formulas.multiply` treats operands of `dtype`."""
        if dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
            return "widen"
        return "tf32" if dtype == torch.float32 and allow_tf32 and self.has_tf32 else "ieee"


@functools.cache
def of(device: torch.device) -> Target:
    if device.type == "meta":  # a rehearsal
        return of(torch.device("cuda", torch.cuda.current_device()))
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        arch = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        return Target(arch, card.multi_processor_count, card.name)
    if device.type == "xpu":
        return Target("xpu", torch.xpu.get_device_properties(device).gpu_subslice_count)
    return Target("interpreter", 4)
