"""Run a real kernel on one device, and check its result."""

import os


def probe(name: str, variable: str, mask: str) -> bool:
    if mask:
        os.environ[variable] = mask
    import torch

    if name.startswith("wgpu"):
        from torch_hwsel.devices.discovery.wgpu import activate

        activate()
    x = torch.ones(16, 16, device=name)
    total = (x @ x + x).sum().item()
    if total != 17 * 256:
        raise RuntimeError(f"a sum came to {total}, not {17 * 256}")
    return True
