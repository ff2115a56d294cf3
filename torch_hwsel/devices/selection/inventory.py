"""Questions about this machine that choose nothing and claim nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import NoDeviceError
from .. import discovery
from ..policy import cards, request, rules
from ..policy.backend import BRIDGED, Backend
from ..policy.machine import DeviceInfo, Machine, torch_name
from ..policy.request import Selector
from ..sharing import queue

if TYPE_CHECKING:
    import torch


def current_machine(may_be_remembered: bool = False) -> Machine:
    return queue.counted(discovery.with_bridge(discovery.native(), may_be_remembered))


def torch_device(device: DeviceInfo) -> torch.device:
    """It first loads whatever makes torch know such a device."""
    discovery.show_to_torch(device)
    import torch

    if device.backend in BRIDGED and device.index is not None:
        discovery.wgpu.activate(device.index)
    return torch.device(torch_name(device))


def external_type() -> str | None:
    return discovery.external.device_type()


def list_devices() -> list[DeviceInfo]:
    """Every device, the CPU first, unusable ones too.

    >>> str(list_devices()[0])
    'cpu'
    """
    return list(current_machine().devices)


def available_backends() -> list[Backend]:
    """The backends that have a usable device, best first.

    >>> available_backends()[-1]
    <Backend.CPU: 'cpu'>
    """
    machine = current_machine()
    found = {device.backend for device in usable(machine)}
    return [backend for backend in Backend if backend in found]


def device_count(backend: Backend | str) -> int:
    """How many devices of `backend` torch can use.

    >>> device_count("cpu")
    1
    """
    selector = Selector(Backend.parse(backend))
    machine = _machine_for(selector)
    return len({d.index for d in usable(machine) if selector.matches(d, machine.torch)})


def device_info(device: torch.device | str | int | DeviceInfo) -> DeviceInfo:
    """Fresh facts about one device. A backend alone, such as "cuda", means its current device.

    >>> device_info("cpu").cores >= 1
    True
    """
    import torch

    selectors = request.parse_selectors(device)
    if len(selectors) != 1:
        raise ValueError(f"device_info needs one device, such as 'cuda:0', not {device!r:.80}")
    selector = selectors[0]
    if selector.index is None and selector.backend in (Backend.CUDA, Backend.ROCM) and torch.cuda.is_initialized():
        selector = selector._replace(index=torch.cuda.current_device())
    machine = _machine_for(selector)
    found = [d for d in machine.devices if d.index is not None and selector.matches(d, machine.torch)]
    if not found:
        raise NoDeviceError(f"there is no {selector} here, only {', '.join(map(str, machine.devices))}")
    return min(found, key=lambda d: d.backend is not selector.backend)


def usable(machine: Machine) -> list[DeviceInfo]:
    return [device for device in cards.as_torch_sees(machine).devices if not rules.unusable(device, machine)]


def _machine_for(selector: Selector) -> Machine:
    if selector.backend is Backend.CPU:
        return discovery.native(only=Backend.CPU)
    return current_machine() if selector.backend in BRIDGED else queue.counted(discovery.native())


def devices_named(names: str) -> list[DeviceInfo | tuple[str, str]]:
    """The usable devices that `names` select, or all of them. For a name that selects none, that name and why.

    wgpu, which excludes CUDA, must be named.
    """
    selectors = request.parse_selectors(names)
    bridged = any(selector.backend in BRIDGED for selector in selectors)
    machine = cards.as_torch_sees(current_machine() if bridged else discovery.native())
    verdicts = {device: rules.unusable(device, machine) or rules.occupied(device) for device in machine.devices}
    found: dict[str, DeviceInfo | tuple[str, str]] = {}
    for selector in selectors or [None]:
        named = [device for device in machine.devices if not selector or selector.matches(device, machine.torch)]
        found |= {torch_name(device): device for device in named if not verdicts[device]}
        if all(verdicts[device] for device in named):
            why = "; ".join(f"{device} ({device.name}): {verdicts[device]}" for device in named)
            found[f"no {selector}"] = str(selector), why or f"there is no {selector} here"
    return list(found.values())
