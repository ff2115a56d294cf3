"""Keep a kernel's workspace from raising a program's peak memory by more than a tenth.

The float32 product and attention each have a lean plan beside their fastest. The two give the same bits, so the state
of memory decides only how long a call takes.
"""

from collections.abc import Callable
from typing import Any

import torch


def has_room(device: torch.device, workspace: int, result: int) -> bool:
    """Whether it fits below the peak so far, or within a twentieth more than torch would now hold.

    The rest of the tenth is for what a lean plan needs too. front.cpp decides alike.
    """
    if device.type != "cuda":
        return True
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    torchs = allocated["current"] + result
    return bool(torchs + workspace <= max(allocated["peak"], torchs + torchs // 20))


def by_room(
    fastest: Callable[..., Any], lean: Callable[..., Any], device: torch.device, workspace: int, result: int
) -> Callable[..., Any]:
    """A plan that runs either. `workspace` is the bytes that `lean` saves, and `result` those that torch takes."""
    from hwsel_kernels.runtime import tape

    def run(*args: Any) -> Any:
        try:
            is_roomy = has_room(device, workspace, result)
        except RuntimeError:  # a pluggable allocator keeps no figures
            is_roomy = True
        else:
            tape.depends_on_room(workspace, result, not is_roomy)
        if is_roomy:
            try:
                return fastest(*args)
            except torch.OutOfMemoryError:
                tape.spoil()
        return lean(*args)

    return run
