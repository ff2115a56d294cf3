"""What `hwsel list` prints."""

import json
from collections.abc import Mapping, Sequence

from ..devices import policy
from ..devices.policy import rules, snapshot
from ..devices.policy.machine import DeviceInfo, Machine
from ..devices.sharing.usage import Usage

_ROLES = ("holds", "uses", "waits")


def _size(amount: int | None) -> str | None:
    return None if amount is None else rules.gibibytes(amount)


def _table(heading: str, rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [heading.split(), *(["-" if cell is None else policy.printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _row(device: DeviceInfo, machine: Machine) -> list[object]:
    why = rules.unusable(device, machine) or rules.occupied(device) or rules.needs_naming(device, machine)
    return [
        device,
        device.name,
        device.arch,
        _size(device.free_memory),
        _size(device.total_memory),
        None if device.utilization is None else f"{device.utilization:g}%",
        device.claims,
        why.cause if why else "busy" if policy.load(device) else "ready",
    ]


def tables(machine: Machine, usage: Mapping[DeviceInfo, Usage]) -> list[list[str]]:
    """The devices, then if there are any the processes. The first line of each is its heading."""
    devices = _table("DEVICE NAME ARCH FREE TOTAL USE CLAIMS STATE", [_row(d, machine) for d in machine.devices])
    rows = [
        [
            device,
            role if p.place is None else f"{role} #{p.place}",
            p.user,
            p.pid,
            p.program,
            p.since and p.since[:19].replace("T", " "),
            _size(p.memory),
            p.request,
        ]
        for device, groups in usage.items()
        for role, group in zip(_ROLES, groups, strict=True)
        for p in group
    ]
    return [devices, _table("DEVICE ROLE USER PID PROGRAM SINCE MEMORY WANTS", rows)] if rows else [devices]


def as_json(machine: Machine, usage: Mapping[DeviceInfo, Usage]) -> str:
    def fields(device: DeviceInfo) -> dict[str, object]:
        groups = usage[device]._asdict() if device in usage else {}
        people = {name: [process._asdict() for process in group] for name, group in groups.items()}
        return snapshot.device_fields(device) | people

    return json.dumps([fields(device) for device in machine.devices], indent=2)
