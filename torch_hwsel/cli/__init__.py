"""The `hwsel` command. Exit status 1 means no device, and 2 bad usage."""

import argparse
import io
import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .._version import __version__
from ..devices import discovery, policy
from ..devices.launch import jobs, masks
from ..devices.policy import cards, request, snapshot
from ..devices.policy.machine import Machine, torch_name
from ..devices.selection import inventory, router
from ..devices.sharing import claims, records, usage
from ..errors import NoDeviceError

_SHORTEST_WATCH, _LONGEST_WATCH = 0.05, 86400  # seconds

_STARTUP = Path(__file__).parent / "startup"


def _parser() -> argparse.ArgumentParser:
    replay = argparse.ArgumentParser(add_help=False)
    replay.add_argument("--machine", metavar="FILE", help="use a snapshot (- for standard input), not this machine")
    asking = argparse.ArgumentParser(add_help=False)
    asking.add_argument("--prefer", metavar="NAMES", help="backends or devices, best first: cuda:1,mps")
    asking.add_argument("--min-memory", metavar="SIZE", help="free memory needed: 20GB, 512MiB")
    asking.add_argument("--dtype", help="a dtype that the device must compute in: bfloat16")
    asking.add_argument("--no-fallback", action="store_true", help="accept only --prefer, or without it no CPU")
    asking.add_argument("--idle", action="store_true", help="accept only devices with no load")
    asking.add_argument("--verify", action="store_true", help="try a real kernel on the device first")
    asking.add_argument("--count", type=int, default=1, metavar="N", help="how many devices (default: 1)")

    parser = argparse.ArgumentParser(prog="hwsel", description="Find a PyTorch device that works, fits and is free.")
    parser.add_argument("--version", action="version", version=f"torch-hwsel {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, action, parents, purpose in (
        ("list", _list, [replay], "show every device, and who holds it, uses it or waits for it"),
        ("select", _select, [replay, asking], "print the best device, as torch names it"),
        ("doctor", _doctor, [replay, asking], "say why each device is or is not chosen, and the fix"),
        ("snapshot", _snapshot, [], "print this machine as JSON, for --machine or a bug report"),
        ("tune", _tune, [], "measure a GPU, so that the ops and accelerate() use what wins on it"),
        ("run", _run, [asking], "claim devices, and run a command that sees only those"),
    ):
        commands.add_parser(name, parents=parents, help=purpose, description=purpose).set_defaults(action=action)
    listing = commands.choices["list"]
    listing.add_argument("--json", action="store_true", help="print JSON, not a table")
    listing.add_argument(
        "--watch", nargs="?", const=1.0, type=_seconds, metavar="SECONDS", help="refresh in place (default: every 1)"
    )
    commands.choices["tune"].add_argument("--device", metavar="NAME", help="as in cuda:1 (default: the best idle GPU)")
    run = commands.choices["run"]
    run.add_argument("--name", default="", help="what `hwsel list` calls the job")
    run.add_argument("--wait", type=float, metavar="SECONDS", help="queue this long for devices with no load")
    run.add_argument("--compile", action="store_true", help="compile the script's models, and report at exit")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text.strip().lower().removesuffix("s").replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not _SHORTEST_WATCH <= seconds <= _LONGEST_WATCH:
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is not a number of seconds from {_SHORTEST_WATCH} to {_LONGEST_WATCH}"
        )
    return seconds


def _replayed(options: argparse.Namespace) -> Machine | None:
    if options.machine is None:
        return None
    with open(0 if options.machine == "-" else options.machine, "rb") as file:
        return Machine.from_json(file.read(snapshot.MOST_BYTES + 1))


def _request(options: argparse.Namespace) -> request.Request:
    fallback = not options.no_fallback
    return request.parse(options.prefer, options.min_memory, options.dtype, fallback, options.count, options.idle)


def _bold(text: str) -> str:
    return f"\x1b[1m{text}\x1b[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text


def _list(options: argparse.Namespace) -> int:
    from . import listing

    replayed = _replayed(options)

    def read() -> listing.Listing:
        if replayed:
            return listing.Listing(cards.merged(replayed), {})
        machine = inventory.current_machine(may_be_remembered=True)
        return listing.Listing(machine, usage.current(machine))

    if options.watch:
        from . import watching

        with discovery.repeatedly():
            watching.watch(read, options.watch, options.json)
    print(listing.as_json(read()) if options.json else listing.as_text(read(), listing.console()))
    return 0


def _select(options: argparse.Namespace) -> int:
    decision = router.decide(_request(options), _replayed(options), options.verify, may_mask=False)
    if not decision.chosen:
        raise NoDeviceError(str(decision))
    for warning in decision.warnings:
        _complain(f"warning: {policy.printable(warning)}")
    print(*map(torch_name, decision._devices), sep="\n")
    return 0


def _doctor(options: argparse.Namespace) -> int:
    decision = router.decide(_request(options), _replayed(options), options.verify)
    verdict, *lines = str(decision).splitlines()
    print(_bold(verdict), *lines, sep="\n", flush=True)
    if decision.chosen:
        from . import kernels  # This imports torch.

        print(*map(policy.printable, kernels.report(decision.chosen, is_here=options.machine is None)), sep="\n")
    return 0 if decision.chosen else 1


def _snapshot(options: argparse.Namespace) -> int:
    print(Machine.current().to_json())
    return 0


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("run needs a command, as in: hwsel run -- python train.py")
    asked = _request(options).under_pin(os.environ.get("HWSEL_DEVICE"))
    job = records.Job(command[0], options.name.strip())
    try:
        devices = router.acquire(asked, options.verify, request.parse_wait(options.wait), job)
        env = masks.confined(os.environ, devices)
        if options.compile:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), env.get("PYTHONPATH")]))
        if not masks.is_binding(devices):
            names = ", ".join(map(str, devices))
            _complain(f"warning: the command will use {names} only if it calls torch_hwsel.best_device()")
        try:
            return jobs.run(command, env, claims.Inherited(devices))
        except OSError as error:
            _complain(f"cannot run {command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        router.release()


def _tune(options: argparse.Namespace) -> int:
    from . import kernels

    asked = request.parse(options.device, fallback=False, idle=True)
    try:
        (device,) = router.acquire(
            asked.under_pin(None if options.device else os.environ.get("HWSEL_DEVICE")), False, 0
        )
    except NoDeviceError as error:
        raise NoDeviceError(f"tune needs an idle GPU, since timings on a busy one would mislead. {error}") from None
    try:
        print(*map(policy.printable, kernels.tune(device)), sep="\n")
    finally:
        router.release()
    return 0


def _complain(message: object) -> None:
    print(f"hwsel: {message}", file=sys.stderr)


def _mend_streams() -> None:
    """A closed stream's number would go to the next file opened, such as a claim, and the command would write to it."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout, sys.stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def main(argv: Sequence[str] | None = None) -> int:
    _mend_streams()
    options = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: _complain(f"warning: {message}")
            status: int = options.action(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has what it wanted; keep Python from flushing into the pipe at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (NoDeviceError, ValueError, OSError) as error:
        _complain(error)
        return 1 if isinstance(error, NoDeviceError) else 2
    return status
