"""What `hwsel doctor` says of the kernels on the chosen device."""

from importlib import resources

from .. import ops
from ..devices.backend import Backend
from ..devices.discovery import child
from ..devices.machine import DeviceInfo, torch_name


def _triton(device: DeviceInfo) -> str:
    try:
        version = child.Probe("checkup", torch_name(device), package=ops, imports_torch=True).answer()
    except child.ProbeError as error:
        fix = "install Triton (the triton extra), a C compiler and Python's headers"
        return f"cannot start on {device}, so ATen runs in its place: {error}. Fix: {fix}"
    return f"version {version} starts on {device}"


def _tuning(device: DeviceInfo) -> str:
    tables = resources.files("hwsel_kernels") / "runtime" / "tables"
    if f"{device.arch}.json" in (table.name for table in tables.iterdir()):
        return f"{device} is tuned: the package has tiles for {device.arch}"
    return f"{device} is not tuned, so the ops use portable tiles, and accelerate() changes nothing"


def report(device: DeviceInfo, is_here: bool) -> list[str]:
    if device.backend not in (Backend.CUDA, Backend.ROCM, Backend.XPU):
        return [f"Triton: not used on {device}, so there is nothing to tune"]
    return [f"Triton: {_triton(device) if is_here else 'a snapshot does not say'}", f"Tuning: {_tuning(device)}"]
