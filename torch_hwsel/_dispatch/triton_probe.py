"""Whether Triton can start on a device. `hwsel doctor` runs `probe` in a child process, from this file alone."""

from pathlib import Path

import torch


def probe(device: str) -> tuple[str, str | None, str | None]:
    """Triton's version, the card's tuning record, and why one was ignored."""
    import triton

    from hwsel_kernels import tuning
    from hwsel_kernels.runtime import toolchain
    from hwsel_kernels.tuning import target

    place = torch.device(device)
    with torch.get_device_module(place).device(place):
        toolchain.build_a_launcher(place.type)
    _, source, complaint = tuning.find(target.of(place))
    return str(triton.__version__), str(source) if isinstance(source, Path) else None, complaint
