"""What `hwsel doctor` says of the kernels on the chosen device, and `hwsel tune`."""

import json
from importlib import resources

import torch

from .. import _dispatch
from .._dispatch import toolchain
from ..devices.discovery import child
from ..devices.policy.backend import Backend
from ..devices.policy.machine import DeviceInfo, torch_name

_WITH_TRITON = (Backend.CUDA, Backend.ROCM, Backend.XPU)
_INSTALL = "install Triton (the triton extra), a C compiler and Python's headers"


def _tuning(device: DeviceInfo, record: str | None = None, complaint: str | None = None) -> str:
    if record:
        return f"{device} is tuned: its record is {record}"
    ignored = f". A record is ignored, since {complaint}" if complaint else ""
    table = resources.files("hwsel_kernels") / "tuning" / "tables" / f"{device.arch}.json"
    if table.is_file() and not set(json.loads(table.read_bytes())["except"]) & set(device.name.split()):
        return f"{device} is tuned: the package has a table for {device.arch}{ignored}"
    harm = "the ops use portable tiles, and accelerate() changes nothing"
    return f"{device} is not tuned, so {harm}{ignored}. Fix: hwsel tune --device {device}"


def report(device: DeviceInfo, is_here: bool) -> list[str]:
    if device.backend not in _WITH_TRITON:
        return [f"Triton: not used on {device}, so there is nothing to tune"]
    triton, found = "a snapshot does not say", []
    if is_here:
        try:
            version, *found = child.Probe(
                "triton_probe", torch_name(device), package=_dispatch, imports_torch=True
            ).answer()
            triton = f"version {version} starts on {device}"
        except child.ProbeError as error:
            triton = f"cannot start on {device}, so ATen runs in its place: {error}. Fix: {_INSTALL}"
    return [f"Triton: {triton}", f"Tuning: {_tuning(device, *found)}"]


def tune(device: DeviceInfo) -> list[str]:
    if device.backend not in _WITH_TRITON:
        raise ValueError(
            f"Triton is not used on {device}, so there is nothing to tune. Name a CUDA, ROCm or XPU device"
        )
    place = device.torch_device
    if not toolchain.covers(torch.empty(0, device=place)):
        raise OSError(f"our kernels do not run on {device}. Fix: unset HWSEL_KERNELS, or {_INSTALL}")
    from .. import tuner

    return tuner.tune(place)
