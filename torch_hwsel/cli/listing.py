"""What `hwsel list` prints."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..devices import policy
from ..devices.policy import rules, snapshot
from ..devices.policy.machine import DeviceInfo, Machine, identity
from ..devices.sharing.usage import Process, Usage

_ROLES = ("holds", "uses", "waits")
_GAP, _NARROWEST = 2, 8
_PIPE_WIDTH = 1_000_000
_WARM, _HOT = 75, 85  # degrees Celsius
# A narrow window loses these columns, in this order. The `_ELASTIC` ones are cut short before the later half goes.
_SPARE = ("ARCH", "SINCE", "CLAIMS", "TOTAL", "PROGRAM", "PID", "POWER", "PROMISED", "NAME", "MEMORY", "TEMP", "WANTS")
_ELASTIC = ("NAME", "STATE", "JOB", "PROGRAM", "WANTS")
_OPTIONAL = ("PROMISED", "TEMP", "POWER", "JOB")  # These are left out if no row has a value.
_Row = dict[str, Text | None]  # by heading


class Listing(NamedTuple):
    machine: Machine
    usage: Mapping[DeviceInfo, Usage]


def _text(value: object, style: str = "") -> Text | None:
    """rich reads no markup in a `Text`."""
    return None if value is None else Text(policy.printable(str(value)), style)


def _size(amount: int | None) -> Text | None:
    return None if amount is None else _text(rules.gibibytes(amount))


def _state(device: DeviceInfo, machine: Machine) -> Text | None:
    if why := rules.unusable(device, machine) or rules.occupied(device) or rules.needs_naming(device, machine):
        return _text(why.cause, "dim" if why.deliberate else "red")
    if policy.load(device) or device.processes:
        return _text("busy", "yellow")
    return _text(f"load unknown: {device.load_error}", "red") if device.load_error else _text("ready", "green")


def _device_row(device: DeviceInfo, machine: Machine) -> _Row:
    degrees, limit = device.temperature, "" if device.power_limit is None else f"/{device.power_limit:.0f}"
    heat = "" if degrees is None or degrees < _WARM else "yellow" if degrees < _HOT else "red"
    return {
        "DEVICE": _text(device),
        "NAME": _text(device.name),
        "ARCH": _text(device.arch),
        "FREE": _size(device.free_memory),
        "PROMISED": _size(device.promised_memory or None),
        "TOTAL": _size(device.total_memory),
        "USE": None if device.utilization is None else _text(f"{device.utilization:g}%"),
        "TEMP": None if degrees is None else _text(f"{degrees:.0f} C", heat),
        "POWER": None if device.power is None else _text(f"{device.power:.0f}{limit} W"),
        "CLAIMS": _text(device.claims),
        "STATE": _state(device, machine),
    }


def _process_row(device: DeviceInfo, role: str, process: Process) -> _Row:
    return {
        "DEVICE": _text(device),
        "ROLE": _text(role if process.place is None else f"{role} #{process.place}"),
        "USER": _text(process.user),
        "PID": _text(process.pid),
        "JOB": _text(process.name),
        "PROGRAM": _text(process.program),
        "SINCE": _text(process.since and process.since[:19].replace("T", " ")),
        "MEMORY": _size(process.memory),
        "WANTS": _text(process.request),
    }


def _fitted(widths: dict[str, int], room: int) -> dict[str, int]:
    """The columns that a window has room for, with their widths."""
    widths = dict(widths)

    def excess() -> int:
        return sum(widths.values()) + _GAP * (len(widths) - 1) - room

    for at, spare in enumerate([*_SPARE, None]):
        floor = 4 * _NARROWEST if at < len(_SPARE) // 2 else _NARROWEST
        while excess() > 0 and (wide := [name for name in _ELASTIC if widths.get(name, 0) > floor]):
            widest = max(wide, key=widths.__getitem__)
            widths[widest] -= max(1, min(excess(), widths[widest] - floor) // 2)
        if excess() > 0 and spare:
            widths.pop(spare, None)
    return widths


def _table(rows: Sequence[_Row], room: int) -> Table:
    cells = {name: [row[name] for row in rows] for name in rows[0]}
    cells = {name: column for name, column in cells.items() if name not in _OPTIONAL or any(column)}
    texts = {name: [name, *(cell.plain for cell in column if cell)] for name, column in cells.items()}
    widths = _fitted({name: max(map(cell_len, column)) for name, column in texts.items()}, room)
    table = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False)
    for name, width in widths.items():
        table.add_column(name, max_width=width, no_wrap=True, overflow="ellipsis")
    for row in rows:
        table.add_row(*(row[name] or "-" for name in widths))
    return table


def tables(listing: Listing, room: int) -> list[Table]:
    """The devices, and then any processes. A card that two backends reach has its processes listed once."""
    machine, usage = listing
    cards = {identity(device): device for device in reversed([*usage])}.values()
    processes = [
        _process_row(device, role, process)
        for device, groups in usage.items()
        if device in cards
        for role, group in zip(_ROLES, groups, strict=True)
        for process in group
    ]
    devices = [_device_row(device, machine) for device in machine.devices]
    return [_table(rows, room) for rows in (devices, processes) if rows]


def console() -> Console:
    """In a pipe, text is plain and never cut short."""
    if not sys.stdout.isatty():
        return Console(width=_PIPE_WIDTH, force_terminal=False, color_system=None)
    return Console(force_terminal=True, color_system=None if os.environ.get("NO_COLOR") else "standard")


def as_text(listing: Listing, screen: Console) -> str:
    pieces = []
    for table in tables(listing, screen.width):
        with screen.capture() as captured:
            screen.print(table)
        pieces.append("\n".join(line.rstrip() for line in captured.get().splitlines()))
    return "\n\n".join(pieces)


def as_json(listing: Listing, indent: int | None = 2) -> str:
    def fields(device: DeviceInfo) -> dict[str, object]:
        groups = listing.usage[device]._asdict() if device in listing.usage else {}
        people = {name: [process._asdict() for process in group] for name, group in groups.items()}
        return snapshot.device_fields(device) | people

    return json.dumps([fields(device) for device in listing.machine.devices], indent=indent)
