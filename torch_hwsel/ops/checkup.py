"""Whether Triton can start on a device. `hwsel doctor` runs `probe` in a child process, from this file alone."""

import torch


def probe(device: str) -> str:
    import triton

    from hwsel_kernels.runtime import toolchain

    place = torch.device(device)
    with torch.get_device_module(place).device(place):
        toolchain.build_a_launcher(place.type)
    return str(triton.__version__)
