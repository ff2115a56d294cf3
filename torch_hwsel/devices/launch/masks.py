"""The variables that show a command only its own devices, numbered from 0."""

import re
from collections.abc import Callable, Mapping, Sequence

from ..discovery import cuda, tpu
from ..policy.backend import MASKS, Backend
from ..policy.machine import DeviceInfo, identity

Env = Mapping[str, str]
Changes = Mapping[str, str | None]  # None unsets
_MOST_XPUS = 256


def _through(mask: str | None, indices: Sequence[int]) -> str:
    """An index counts through the mask that is in force, which the new one replaces."""
    return ",".join(mask.split(",")[index].strip() if mask else str(index) for index in indices)


def _indices(devices: Sequence[DeviceInfo]) -> list[int]:
    return [device.index or 0 for device in devices]


def _cuda(env: Env, devices: Sequence[DeviceInfo]) -> Changes:
    """Numbers where they will do, since some libraries take each entry for a number of NVML's."""
    if (numbers := cuda.bus_indices(devices)) is None:
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(identity, devices))}
    return {"CUDA_VISIBLE_DEVICES": _through(None, numbers), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _rocm(env: Env, devices: Sequence[DeviceInfo]) -> Changes:
    mask = env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES"))
    return {"HIP_VISIBLE_DEVICES": _through(mask, _indices(devices)), "CUDA_VISIBLE_DEVICES": None}


def _selected(selector: str) -> list[int]:
    """The Level Zero devices that ONEAPI_DEVICE_SELECTOR lets through."""
    shown: set[int] = set()
    discarded: set[int] = set()
    terms = [term.partition(":") for term in selector.lower().replace(" ", "").split(";") if term]
    for backend, _, names in terms:
        for name in names.split(",") if backend.lstrip("!") in ("level_zero", "*") else ():
            if "." in name:
                raise ValueError(f"cannot narrow ONEAPI_DEVICE_SELECTOR={selector!r:.80}: it names parts of devices")
            numbers = range(_MOST_XPUS) if name in ("*", "gpu") else [int(name)] if re.fullmatch(r"\d+", name) else []
            (discarded if backend.startswith("!") else shown).update(numbers)
    only_discards = all(backend.startswith("!") for backend, _, _ in terms)
    return sorted((set(range(_MOST_XPUS)) if only_discards else shown) - discarded)


def _xpu(env: Env, devices: Sequence[DeviceInfo]) -> Changes:
    """SYCL's selector picks among the devices that Level Zero's mask has left, so it must let all of ours through."""
    selected = _selected(selector := env.get("ONEAPI_DEVICE_SELECTOR", ""))
    if max(_indices(devices)) >= len(selected):
        raise ValueError(f"cannot narrow ONEAPI_DEVICE_SELECTOR={selector!r:.80}: it picks no Level Zero device")
    mask = _through(env.get("ZE_AFFINITY_MASK"), [selected[index] for index in _indices(devices)])
    return {"ZE_AFFINITY_MASK": mask, "ONEAPI_DEVICE_SELECTOR": "level_zero:*" if selector else None}


def _tpu(env: Env, devices: Sequence[DeviceInfo]) -> Changes:
    return {"TPU_VISIBLE_DEVICES": _through(None, [tpu.number(device) for device in devices])}


_VENDORS: dict[Backend, Callable[[Env, Sequence[DeviceInfo]], Changes]] = {
    Backend.CUDA: _cuda,
    Backend.ROCM: _rocm,
    Backend.XPU: _xpu,
    Backend.TPU: _tpu,
}


def is_binding(devices: Sequence[DeviceInfo]) -> bool:
    """Whether even a program that does not ask us keeps to `devices`. torch-tpu obeys only a mask of one device."""
    backend = devices[0].backend
    return len(devices) == 1 if backend is Backend.TPU else backend in (*MASKS, Backend.CPU, Backend.MPS)


def _name(device: DeviceInfo) -> str:
    """An external backend's own name means nothing until its package is loaded."""
    return f"{device.backend}:{device.index}" if device.device_type else str(device)


def confined(env: Env, devices: Sequence[DeviceInfo]) -> dict[str, str]:
    """`env`, changed so that a program sees only `devices`."""
    backend = devices[0].backend
    changes: Changes = {"HWSEL_DEVICE": ",".join(_name(device) for device in devices)}
    if backend in MASKS:
        changes = {**_VENDORS[backend](env, devices), "HWSEL_DEVICE": str(backend)}
    elif backend is Backend.CPU:
        changes = {**changes, "CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
    return {name: value for name, value in {**env, **changes}.items() if value is not None}
