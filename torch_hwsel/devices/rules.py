"""Why a device cannot be used, or does not fit a request. One rule, one function."""

import re
from typing import NamedTuple

from . import dtypes
from .backend import BRIDGED, MASKS, Backend
from .machine import DeviceInfo, Machine
from .request import Request


class Rejection(NamedTuple):
    cause: str
    fix: str | None = None
    deliberate: bool = False  # the user's own doing, so nothing to warn about
    passing: bool = False  # another process's doing, so waiting may help

    def __str__(self) -> str:
        return self.cause + (f". Fix: {self.fix}" if self.fix else "")


_BUILDS = {
    Backend.CUDA: "install a CUDA build of torch",
    Backend.ROCM: "install a ROCm build of torch, or torch-hwsel[wgpu] if ROCm does not support this card",
    Backend.XPU: "install an XPU build of torch",
    Backend.MPS: "install an arm64 build of torch for macOS",
    Backend.TPU: "install torch_xla[tpu]",
    Backend.VULKAN: "install torch-hwsel[wgpu]",
    Backend.WGPU: "install torch-hwsel[wgpu]",
}
_JETSONS = (53, 62, 72, 87)


def gibibytes(amount: int) -> str:
    return f"{amount / 2**30:.1f} GiB"


def _major(version: str | None) -> int | None:
    found = re.match(r"\d{1,4}", version or "")
    return int(found[0]) if found else None


def _capability(arch: str | None) -> int | None:
    found = re.fullmatch(r"sm_(\d{2,3})[a-z]?", arch or "")
    return int(found[1]) if found else None


def _cuda_build_for(device: DeviceInfo) -> str:
    chip, driver = _capability(device.arch), _major(device.driver)
    if chip is None:
        return _BUILDS[Backend.CUDA]
    if chip in _JETSONS:
        return "install NVIDIA's build of torch for this Jetson"
    if chip < 50:
        return "install torch-hwsel[wgpu], since no current CUDA build supports this card"
    if chip < 75:
        return "install a CUDA 12.6 build of torch, or torch-hwsel[wgpu]"
    if chip >= 100:
        return "install a build of torch for CUDA 12.8 or newer"
    return f"install a CUDA {driver} build of torch" if driver else _BUILDS[Backend.CUDA]


def hidden(device: DeviceInfo, machine: Machine) -> Rejection | None:
    if device.index is not None or device.backend is Backend.CPU:
        return None
    masks = {name: machine.env[name] for name in MASKS.get(device.backend, ()) if name in machine.env}
    cause = "hidden by " + (" and ".join(f"{name}={value!r}" for name, value in masks.items()) or "the driver")
    mask = masks.get("CUDA_VISIBLE_DEVICES", "").strip()
    # Brackets, quotes and `cuda:0` were meant to show a card, and the driver reads them as showing none.
    if device.backend is Backend.CUDA and re.match(r"(?i:all$|cuda|gpu:)|gpu-|mig-|[\[(,]|[\"']\w|[0-9a-f]{8}-", mask):
        return Rejection(f"{cause}, which the driver cannot read", "list indices, as in 0,1, or unset it")
    return Rejection(cause, deliberate=True)


def faulty(device: DeviceInfo, machine: Machine) -> Rejection | None:
    return Rejection(device.fault) if device.fault else None


def backend_missing(device: DeviceInfo, machine: Machine) -> Rejection | None:
    if device.backend is Backend.CPU or device.backend in machine.torch.backends:
        return None
    fix = _cuda_build_for(device) if device.backend is Backend.CUDA else _BUILDS[device.backend]
    return Rejection(f"this install of torch {machine.torch.version} cannot drive {device.backend} devices", fix)


def _runs_on(code: str, chip: int) -> bool:
    found = re.fullmatch(r"(sm|compute)_(\d{2,3})([af]?)", code)
    if not found:
        return False
    built, suffix = int(found[2]), found[3]
    if suffix == "a":
        return built == chip
    if found[1] == "compute" and not suffix:
        return built <= chip
    if chip in _JETSONS or built in _JETSONS:
        return built == chip
    return built // 10 == chip // 10 and built <= chip


def architecture_missing(device: DeviceInfo, machine: Machine) -> Rejection | None:
    archs = machine.torch.archs
    if not archs or not device.arch:
        return None
    if device.backend is Backend.CUDA:
        chip = _capability(device.arch)
        runs, fix = chip is None or any(_runs_on(code, chip) for code in archs), _cuda_build_for(device)
    elif device.backend is Backend.ROCM:
        runs = any(_amd_runs_on(code, device.arch) for code in archs)
        fix = "install a ROCm build of torch that lists it, or torch-hwsel[wgpu]"
    else:
        return None
    return None if runs else Rejection(f"this torch has code for {', '.join(archs)}, not {device.arch}", fix)


def _amd_runs_on(code: str, arch: str) -> bool:
    """Code for `gfx90a` runs on `gfx90a:sramecc+:xnack-`. Code for `gfx90a:xnack+` does not."""
    (built, *needs), (chip, *features) = code.split(":"), arch.split(":")
    opposite = {feature[:-1] + ("-" if feature.endswith("+") else "+") for feature in features}
    return built == chip and opposite.isdisjoint(needs)


def driver_too_old(device: DeviceInfo, machine: Machine) -> Rejection | None:
    driver, runtime = _major(device.driver), _major(machine.torch.runtime)
    if device.backend is not Backend.CUDA or driver is None or runtime is None or driver >= runtime:
        return None
    return Rejection(
        f"the driver supports CUDA {device.driver}, and this torch needs {machine.torch.runtime}",
        f"update the driver, or install a CUDA {driver} build of torch",
    )


def unusable(device: DeviceInfo, machine: Machine) -> Rejection | None:
    """The first lasting reason that torch cannot run on `device`."""
    rules = (hidden, faulty, backend_missing, architecture_missing, driver_too_old)
    return next(filter(None, (rule(device, machine) for rule in rules)), None)


def occupied(device: DeviceInfo) -> Rejection | None:
    if device.exclusive and (device.processes or device.claims):
        return Rejection("in exclusive mode, and another process has it", "wait for it", passing=True)
    return None


def needs_naming(device: DeviceInfo, machine: Machine) -> Rejection | None:
    """Adapters that are used only when the request names them."""
    if device.kind == "software":
        return Rejection("a software adapter", f"name it, as in HWSEL_DEVICE={device}", deliberate=True)
    return None


def reached_natively(device: DeviceInfo, machine: Machine) -> Rejection | None:
    """Graphics APIs ignore masks and load. They are no way round a card that is hidden, full or taken."""
    if device.backend in BRIDGED:
        for other in sorted(machine.devices, key=str):
            same_card = other.name == device.name or (other.vendor is not None and other.vendor == device.vendor)
            if same_card and other.backend not in BRIDGED and (other.index is None or not unusable(other, machine)):
                return Rejection(f"its card is left to {other.backend}", deliberate=True)
    return None


def lacks_dtype(device: DeviceInfo, request: Request) -> Rejection | None:
    if request.dtype is None or dtypes.computes(device.backend, device.dtypes, request.dtype):
        return None
    return Rejection(f"cannot compute in {request.dtype}", f"use one of {', '.join(device.dtypes)}")


def lacks_memory(device: DeviceInfo, request: Request) -> Rejection | None:
    most = device.total_memory if device.free_memory is None else device.free_memory
    if request.min_memory is None or most is None or most >= request.min_memory:
        return None
    passing = device.total_memory is None or device.total_memory >= request.min_memory
    return Rejection(
        f"has {gibibytes(most)} of memory free, not the {gibibytes(request.min_memory)} asked for",
        "wait for it, or ask for less" if passing else "ask for less",
        passing=passing,
    )
