"""Why a device cannot be used, or does not fit a request. One rule, one function."""

import re
from collections.abc import Callable, Mapping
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


_BRIDGE = "torch-hwsel's wgpu extra"
_BUILDS = {
    Backend.CUDA: "install a CUDA build of torch",
    Backend.ROCM: f"install a ROCm build of torch, or {_BRIDGE} if ROCm does not support this card",
    Backend.XPU: "install an XPU build of torch",
    Backend.MPS: "install an arm64 build of torch for macOS",
    Backend.TPU: "pip install torch-tpu",
    Backend.EXTERNAL: "import the package that registers it with torch",
    Backend.VULKAN: f"install {_BRIDGE}",
    Backend.WGPU: f"install {_BRIDGE}",
}
_JETSONS = (53, 62, 72, 87)
_CUDA_12 = "install the CUDA 12.6 build of torch 2.14, the last release that has one"


def gibibytes(amount: int) -> str:
    return f"{amount / 2**30:.1f} GiB"


def _major(version: str | None) -> int | None:
    return next(iter(_version(version)), None)


def _capability(arch: str | None) -> int | None:
    found = re.fullmatch(r"sm_(\d{2,3})[a-z]?", arch or "")
    return int(found[1]) if found else None


def _version(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,4}", text or "")[:2]))


def _cuda_build_for(device: DeviceInfo) -> str:
    """The way to a torch that has code for this card, and that its driver can run."""
    chip, driver = _capability(device.arch), _major(device.driver)
    if chip == 87:
        return "install JetPack with CUDA 13.2 or newer, and a CUDA 13.2 build of torch"
    if chip and (chip < 50 or chip in _JETSONS):
        return f"install {_BRIDGE}, since no torch from 2.11 on supports this card"
    if chip and chip < 75:  # CUDA 13 dropped these.
        return (
            "update the driver and " if driver is not None and driver < 12 else ""
        ) + f"{_CUDA_12}; or install {_BRIDGE}"
    if driver is None or driver >= 13:
        return "install a CUDA 13 build of torch"
    other_way = f"; or {_CUDA_12}" if driver == 12 and (chip or 0) < 100 else ""
    return f"update the driver to version 580 or newer, and use a CUDA 13 build of torch{other_way}"


def _stacked_masks(env: Mapping[str, str]) -> Rejection | None:
    """HIP's mask picks among the devices that ROCr's has left, so equal numbers in both often leave none."""
    first = [entry for entry in env.get("ROCR_VISIBLE_DEVICES", "").split(",") if entry.strip() not in ("", "-1")]
    name = next((name for name in MASKS[Backend.ROCM][:2] if name in env), "")
    second = re.match(r"\s*(\d{1,4})", env.get(name, ""))
    if not (first and second and int(second[1]) >= len(first)):
        return None
    cause = f"hidden, because {name}={env[name]!r} counts through ROCR_VISIBLE_DEVICES={env['ROCR_VISIBLE_DEVICES']!r}"
    return Rejection(cause, f"unset {name}")


def hidden(device: DeviceInfo, machine: Machine) -> Rejection | None:
    if device.index is not None or device.backend is Backend.CPU:
        return None
    if device.backend is Backend.ROCM and (mistake := _stacked_masks(machine.env)):
        return mistake
    masks = {name: machine.env[name] for name in MASKS.get(device.backend, ()) if name in machine.env}
    cause = "hidden by " + (" and ".join(f"{name}={value!r}" for name, value in masks.items()) or "the driver")
    if device.backend is Backend.TPU and not masks.get("TPU_VISIBLE_DEVICES", "").strip().isdigit():
        cause += ", and a process drives only one TPU device"
    mask = masks.get("CUDA_VISIBLE_DEVICES", "").strip()
    # Brackets, quotes and `cuda:0` were meant to show a card, and the driver reads them as showing none.
    if device.backend is Backend.CUDA and re.match(r"(?i:all$|cuda|gpu:)|gpu-|mig-|[\[(,]|[\"']\w|[0-9a-f]{8}-", mask):
        return Rejection(f"{cause}, which the driver cannot read", "list indices, as in 0,1, or unset it")
    return Rejection(cause, deliberate=True)


def faulty(device: DeviceInfo, machine: Machine) -> Rejection | None:
    return Rejection(device.fault) if device.fault else None


def defective(device: DeviceInfo, machine: Machine) -> Rejection | None:
    if not device.defect:
        return None
    return Rejection(f"needs service: {device.defect}", "have it reset, and replaced if that comes back")


def backend_missing(device: DeviceInfo, machine: Machine) -> Rejection | None:
    if device.backend is Backend.CPU or device.backend in machine.torch.backends:
        return None
    fix = _cuda_build_for(device) if device.backend is Backend.CUDA else _BUILDS[device.backend]
    return Rejection(f"this install of torch {machine.torch.version} cannot drive {device.backend} devices", fix)


def _runs_on(code: str, chip: int, runtime: str | None) -> bool:
    found = re.fullmatch(r"(sm|compute)_(\d{2,3})([af]?)", code)
    if not found:
        return False
    built, suffix = int(found[2]), found[3]
    if suffix == "a":
        return built == chip
    if found[1] == "compute" and not suffix:
        return built <= chip
    # That release let Orin run servers' code.
    if built in _JETSONS or (chip in _JETSONS and _version(runtime) < (13, 2)):
        return built == chip
    return built // 10 == chip // 10 and built <= chip


def architecture_missing(device: DeviceInfo, machine: Machine) -> Rejection | None:
    archs = machine.torch.archs
    if not archs or not device.arch:
        return None
    if device.backend is Backend.CUDA:
        chip = _capability(device.arch)
        runs = chip is None or any(_runs_on(code, chip, machine.torch.runtime) for code in archs)
        fix = _cuda_build_for(device)
    elif device.backend is Backend.ROCM:
        runs = any(_amd_runs_on(code, device.arch) for code in archs)
        fix = f"install a ROCm build of torch that lists it, or {_BRIDGE}"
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
        _cuda_build_for(device),
    )


def unusable(device: DeviceInfo, machine: Machine) -> Rejection | None:
    """The first lasting reason that torch cannot run on `device`."""
    rules = (hidden, faulty, defective, backend_missing, architecture_missing, driver_too_old)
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


def reached_natively(machine: Machine) -> Callable[[DeviceInfo], Rejection | None]:
    """Graphics APIs ignore masks and load. They are no way round a card that is hidden, full or taken."""
    owners: dict[tuple[str, str | None], Backend] = {}
    for other in sorted(machine.devices, key=str):
        if other.backend not in BRIDGED and (other.index is None or not unusable(other, machine)):
            owners.setdefault(("name", other.name), other.backend)
            owners.setdefault(("vendor", other.vendor), other.backend)
    owners.pop(("vendor", None), None)

    def rule(device: DeviceInfo) -> Rejection | None:
        owner = device.backend in BRIDGED and (
            owners.get(("name", device.name)) or owners.get(("vendor", device.vendor))
        )
        return Rejection(f"its card is left to {owner}", deliberate=True) if owner else None

    return rule


def busy(device: DeviceInfo) -> Rejection:
    """For a request that takes only idle devices."""
    why = "claimed by another job" if device.claims else "promised to a waiter" if device.waiters else "in use"
    return Rejection(f"not idle: {why}", "wait for it", passing=True)


def load_unknown(device: DeviceInfo) -> Rejection | None:
    """For a request that takes only idle devices. A device that never reports its load has no such error."""
    if not device.load_error:
        return None
    return Rejection(
        f"not known to be idle: {device.load_error}", "mend the driver, or do not ask for idle", passing=True
    )


def lacks_dtype(device: DeviceInfo, request: Request) -> Rejection | None:
    if request.dtype is None or dtypes.computes(device.backend, device.dtypes, request.dtype):
        return None
    return Rejection(f"cannot compute in {request.dtype}", f"use one of {', '.join(device.dtypes)}")


def lacks_memory(device: DeviceInfo, request: Request, host: DeviceInfo | None) -> Rejection | None:
    most, total = device.total_memory if device.free_memory is None else device.free_memory, device.total_memory
    if device.kind == "integrated" and device.free_memory is None and host and host.free_memory is not None:
        # It shares the host's memory, unless, as on large APUs, the firmware has set more than that aside for it.
        if not (device.backend is Backend.ROCM and (total or 0) > (host.total_memory or 0)):
            most, total = min(host.free_memory, total or host.free_memory), total or host.total_memory
    promised = device.promised_memory or 0
    if request.min_memory is None or most is None or most - promised >= request.min_memory:
        return None
    passing = total is None or total >= request.min_memory
    spoken_for = f" once {gibibytes(promised)} promised to other jobs is in use" if promised else ""
    left = gibibytes(max(0, most - promised))
    return Rejection(
        f"has {left} of memory free{spoken_for}, not the {gibibytes(request.min_memory)} asked for",
        "wait for it, or ask for less" if passing else "ask for less",
        passing=passing,
    )
