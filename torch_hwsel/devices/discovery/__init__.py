"""The only code that asks hardware anything.

Each backend has one module, with one function: `discover(notes) -> list[DeviceInfo]`. Whatever
calls into a driver does so from a child process, through `child.Probe`.
"""

import dataclasses
import importlib.util
import os
import sys

from ..policy import cards, ranks
from ..policy.backend import BRIDGED, MASKS, ORDER, Backend
from ..policy.machine import CLAIMED, DeviceInfo, Machine, TorchBuild, identity, torch_name
from . import child, cpu, cuda, external, installed_torch, mps, rocm, sysfs, tpu, wgpu, xpu
from .probes import kernel

repeatedly = child.repeatedly

_NATIVE = {
    Backend.CUDA: cuda,
    Backend.ROCM: rocm,
    Backend.TPU: tpu,
    Backend.XPU: xpu,
    Backend.MPS: mps,
    Backend.EXTERNAL: external,
    Backend.CPU: cpu,
}
# All that a snapshot records of the environment.
_VARIABLES = {
    "HWSEL_DEVICE",
    CLAIMED,
    "CUDA_DEVICE_ORDER",
    "HSA_OVERRIDE_GFX_VERSION",
    *(name for names in MASKS.values() for name in names),
    *ranks.VARIABLES,
}


def native(only: Backend | None = None) -> Machine:
    """This machine without its wgpu adapters, and without claims."""
    notes: list[str] = []
    devices: list[DeviceInfo] = []
    for backend, module in _NATIVE.items():
        if only in (None, backend):
            try:
                devices += module.discover(notes)
            except child.ProbeError as error:
                devices.append(_broken(backend, error))
    if wgpu.is_active():
        fault = "this process has registered the wgpu bridge, which breaks other GPUs' backward: use another process"
        devices = [dataclasses.replace(d, fault=fault) if d.backend.is_gpu else d for d in devices]
    devices.sort(key=lambda device: device.backend is not Backend.CPU)
    env = {name: os.environ[name] for name in sorted(_VARIABLES) if name in os.environ}
    return Machine(_build(devices, notes), tuple(devices), env, tuple(notes))


def with_bridge(machine: Machine, may_be_remembered: bool = False) -> Machine:
    """A list of adapters that was remembered from an earlier process is good for showing, and not for choosing."""
    if Backend.WGPU not in machine.torch.backends:
        return machine
    notes = list(machine.notes)
    try:
        adapters = wgpu.discover(notes, may_be_remembered)
    except child.ProbeError as error:
        adapters = [_broken(Backend.WGPU, error)]
    machine = cards.merged(dataclasses.replace(machine, devices=(*machine.devices, *adapters), notes=tuple(notes)))
    return dataclasses.replace(machine, devices=wgpu.with_memory(machine.devices))


def may_have_graphics() -> bool:
    """False only where it is certain, and cheap to learn, that no adapter is real hardware."""
    return sys.platform != "linux" or sysfs.any_exists("/dev/dri/renderD*", "/dev/nvidia*", "/dev/dxg", "/dev/mali*")


def verify(device: DeviceInfo) -> str | None:
    """Run a real kernel on `device` in a child process. Returns what went wrong, if anything did."""
    mask = ("CUDA_VISIBLE_DEVICES", identity(device) if device.needs_mask else "")
    if device.backend is Backend.TPU:
        if tpu.has_started():
            return None  # This process has the device open, so no other can try it.
        mask = (MASKS[Backend.TPU][0], str(tpu.number(device)))
    try:
        child.Probe(kernel.__name__.rpartition(".")[2], torch_name(device), *mask, imports_torch=True).answer()
    except child.ProbeError as error:
        return f"a trial kernel failed: {error}"
    return None


def fails_to_open(device: DeviceInfo) -> str | None:
    """Import what this process needs to use `device`. Returns what went wrong, if anything did."""
    if device.backend in BRIDGED:  # Importing torch may load a backend that takes the bridge's slot.
        return wgpu.obstacle()
    return tpu.fails_to_load() if device.backend is Backend.TPU else None


def show_to_torch(device: DeviceInfo) -> None:
    """Set the mask, if any, under which torch will reach `device`."""
    if device.backend is Backend.TPU:
        tpu.show_only(device)
    elif device.needs_mask:
        cuda.mask.set(identity(device), device)


def restore_masks() -> None:
    cuda.mask.restore()
    tpu.mask.restore()


def _broken(backend: Backend, error: Exception) -> DeviceInfo:
    return DeviceInfo(backend, f"{backend} driver", fault=str(error))


def _build(devices: list[DeviceInfo], notes: list[str]) -> TorchBuild:
    versions = installed_torch.versions()
    present = {device.backend for device in devices}
    drives = {
        Backend.CUDA: versions.cuda and not versions.hip,
        Backend.ROCM: versions.hip,
        Backend.XPU: versions.xpu,
        Backend.MPS: mps.is_built(),
        Backend.TPU: tpu.has_driver(),
        Backend.EXTERNAL: Backend.EXTERNAL in present,
        **dict.fromkeys(BRIDGED, importlib.util.find_spec("wgpu")),
    }
    backends = tuple(sorted((backend for backend, built in drives.items() if built), key=ORDER.__getitem__))
    archs = None
    if present & {*backends} & {Backend.CUDA, Backend.ROCM}:
        try:
            archs = child.compiled_architectures()
        except child.ProbeError as error:
            notes.append(f"the architectures in this torch are unknown: {error}")
    return TorchBuild(versions.torch, backends, versions.hip or versions.cuda, archs)
