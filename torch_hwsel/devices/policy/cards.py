"""One physical card is one device, whichever backends reach it.

A graphics API lists a card again, and says nothing of its load. Such a row takes the identity and the state of the
card's native row, so that claims, the queue and load count for both.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable

from .backend import BRIDGED, Backend
from .machine import DeviceInfo, Machine, identity, is_mig_slice

_STATE = (
    *("total_memory", "free_memory", "promised_memory", "utilization", "processes", "load_error", "claims", "waiters"),
    *("temperature", "power", "power_limit", "defect"),
)
# The surest sign comes first. Cards that a sign does not tell apart are paired in order.
_SIGNS: tuple[Callable[[DeviceInfo], Hashable], ...] = (
    identity,
    lambda device: device.name.casefold(),
    lambda device: device.vendor and (device.vendor, device.kind),
)


def merged(machine: Machine) -> Machine:
    natives = [d for d in machine.devices if d.backend not in (*BRIDGED, Backend.CPU) and not is_mig_slice(d)]
    pairs: dict[DeviceInfo, DeviceInfo] = {}
    for backend in BRIDGED:
        pairs |= _pairs([d for d in machine.devices if d.backend is backend and d.kind != "software"], natives)
    if not pairs:
        return machine
    devices = (_with_state(device, pairs[device]) if device in pairs else device for device in machine.devices)
    return dataclasses.replace(machine, devices=tuple(devices))


def _pairs(adapters: list[DeviceInfo], natives: list[DeviceInfo]) -> dict[DeviceInfo, DeviceInfo]:
    pairs: dict[DeviceInfo, DeviceInfo] = {}
    for sign in _SIGNS:
        alike: dict[Hashable, tuple[list[DeviceInfo], list[DeviceInfo]]] = collections.defaultdict(lambda: ([], []))
        taken = {*pairs, *pairs.values()}
        for side, devices in enumerate((adapters, natives)):
            for device in devices:
                if device not in taken and sign(device):
                    alike[sign(device)][side].append(device)
        for ours, theirs in alike.values():
            if len(ours) == len(theirs):
                pairs |= zip(ours, theirs, strict=True)
    return pairs


def _with_state(adapter: DeviceInfo, card: DeviceInfo) -> DeviceInfo:
    known = {name: value for name in _STATE if (value := getattr(card, name)) is not None}
    return dataclasses.replace(adapter, uuid=identity(card), **known)


def as_torch_sees(machine: Machine) -> Machine:
    """With the MIG slices and TPU devices hidden that only another visibility mask would show."""
    devices = (dataclasses.replace(d, index=None, needs_mask=None) if d.needs_mask else d for d in machine.devices)
    return dataclasses.replace(machine, devices=tuple(devices))
