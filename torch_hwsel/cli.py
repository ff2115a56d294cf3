"""The `hwsel` command. Exit status 1 means no device, and 2 bad usage."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence

from .devices import jobs, policy, request, router, rules, snapshot
from .devices.machine import DeviceInfo, Machine, torch_name
from .errors import NoDeviceError


def _parser() -> argparse.ArgumentParser:
    replay = argparse.ArgumentParser(add_help=False)
    replay.add_argument("--machine", metavar="FILE", help="use a snapshot (- for standard input), not this machine")
    asking = argparse.ArgumentParser(add_help=False)
    asking.add_argument("--prefer", metavar="NAMES", help="backends or devices, best first: cuda:1,mps")
    asking.add_argument("--min-memory", metavar="SIZE", help="free memory needed: 20GB, 512MiB")
    asking.add_argument("--dtype", help="a dtype that the device must compute in: bfloat16")
    asking.add_argument("--no-fallback", action="store_true", help="accept only --prefer, or without it no CPU")
    asking.add_argument("--verify", action="store_true", help="try a real kernel on the device first")
    asking.add_argument("--count", type=int, default=1, metavar="N", help="how many devices (default: 1)")

    parser = argparse.ArgumentParser(prog="hwsel", description="Find a PyTorch device that works, fits and is free.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, action, parents, purpose in (
        ("list", _list, [replay], "show every device"),
        ("select", _select, [replay, asking], "print the best device, as torch names it"),
        ("doctor", _doctor, [replay, asking], "say why each device is or is not chosen, and the fix"),
        ("snapshot", _snapshot, [], "print this machine as JSON, for --machine or a bug report"),
        ("run", _run, [asking], "claim devices, and run a command that sees only those"),
    ):
        commands.add_parser(name, parents=parents, help=purpose, description=purpose).set_defaults(action=action)
    commands.choices["list"].add_argument("--json", action="store_true", help="print JSON, not a table")
    run = commands.choices["run"]
    run.add_argument("--wait", type=float, metavar="SECONDS", help="wait this long for devices with no load")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    return parser


def _replayed(options: argparse.Namespace) -> Machine | None:
    if options.machine is None:
        return None
    with open(0 if options.machine == "-" else options.machine, "rb") as file:
        return Machine.from_json(file.read(snapshot.MOST_BYTES + 1))


def _request(options: argparse.Namespace) -> request.Request:
    return request.parse(options.prefer, options.min_memory, options.dtype, not options.no_fallback, options.count)


def _bold(text: str) -> str:
    return f"\x1b[1m{text}\x1b[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text


def _row(device: DeviceInfo, machine: Machine) -> list[str]:
    why = rules.unusable(device, machine) or rules.occupied(device) or rules.needs_naming(device, machine)
    cells = [
        device, device.name, device.arch,
        *(None if size is None else rules.gibibytes(size) for size in (device.free_memory, device.total_memory)),
        None if device.utilization is None else f"{device.utilization:g}%", device.claims,
        why.cause if why else "busy" if policy.load(device) else "ready",
    ]  # fmt: skip
    return ["-" if cell is None else policy.printable(str(cell)) for cell in cells]


def _list(options: argparse.Namespace) -> int:
    machine = _replayed(options) or Machine.current()
    if options.json:
        print(json.dumps([snapshot.device_fields(device) for device in machine.devices], indent=2))
        return 0
    rows = [["DEVICE", "NAME", "ARCH", "FREE", "TOTAL", "USE", "CLAIMS", "STATE"]]
    rows += [_row(device, machine) for device in machine.devices]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    print(_bold(heading), *lines, sep="\n")
    return 0


def _select(options: argparse.Namespace) -> int:
    decision = router.decide(_request(options), _replayed(options), options.verify)
    if not decision.chosen:
        raise NoDeviceError(str(decision))
    for warning in decision.warnings:
        _complain(f"warning: {policy.printable(warning)}")
    print(*map(torch_name, decision._devices), sep="\n")
    return 0


def _doctor(options: argparse.Namespace) -> int:
    decision = router.decide(_request(options), _replayed(options), options.verify)
    verdict, *lines = str(decision).splitlines()
    print(_bold(verdict), *lines, sep="\n")
    return 0 if decision.chosen else 1


def _snapshot(options: argparse.Namespace) -> int:
    print(Machine.current().to_json())
    return 0


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("run needs a command, as in: hwsel run -- python train.py")
    asked = _request(options).under_pin(os.environ.get("HWSEL_DEVICE"))
    devices = router.acquire(asked, options.verify, request.parse_wait(options.wait))
    try:
        return jobs.run(command, jobs.confined(os.environ, devices))
    except OSError as error:
        _complain(f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _complain(message: object) -> None:
    print(f"hwsel: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: _complain(f"warning: {message}")
            status: int = options.action(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has what it wanted; keep Python from flushing into the pipe at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (NoDeviceError, ValueError, OSError) as error:
        _complain(error)
        return 1 if isinstance(error, NoDeviceError) else 2
    return status
