"""Run a real kernel on one device, and check its result."""

import importlib
import os


def probe(name: str, mask: str) -> bool:
    if mask:
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
    import torch

    if name.startswith("wgpu"):
        from torch_hwsel.devices.discovery.wgpu import activate

        activate()
    elif name.startswith("xla"):
        importlib.import_module("torch_xla")
    x = torch.ones(16, 16, device=name)
    total = (x @ x + x).sum().item()
    if total != 17 * 256:
        raise RuntimeError(f"a sum came to {total}, not {17 * 256}")
    return True
