"""Time a short, wide set on this checkout beside another commit, and print what has slowed.

    python -m benchmarks.compare main
    python -m benchmarks.compare 4f039aa -k "forest|stall" --device cuda:0

Each commit runs in processes of its own, which take turns on the device. The cases are this checkout's, from
short_set.py. The exit status is 1 if a case has slowed, or has failed here.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
SOURCES = ("torch_hwsel", "triton_kernels")
SLOWER = 1.03
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HWSEL_CACHE_DIR")
_TURN_SECONDS = 0.03
_CASE_SECONDS = 1.5  # A case whose calls are long has fewer turns, down to the fewest.
_FEWEST_TURNS, _MOST_TURNS = 4, 16


class Result(NamedTuple):
    case: str
    ours: list[float]  # the seconds of a call, in each turn
    theirs: list[float]
    kernels: str = ""  # how they differ

    def ratio(self) -> float:
        return statistics.median(ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True))

    def has_slowed(self) -> bool:
        """By more than the limit, and in three turns of four, so that noise alone seldom does it."""
        lost = sum(ours > theirs for ours, theirs in zip(self.ours, self.theirs, strict=True))
        return self.ratio() > SLOWER and 4 * lost >= 3 * len(self.ours)

    def __str__(self) -> str:
        ours, theirs = (1e3 * statistics.median(times) for times in (self.ours, self.theirs))
        verdict = "SLOWER" if self.has_slowed() else ""
        return f"{self.case:52} {ours:11.4f} {theirs:11.4f} {self.ratio():6.3f} {verdict} {self.kernels}".rstrip()


def kernel_changes(ours: collections.Counter[str], theirs: collections.Counter[str]) -> str:
    if ours == theirs:
        return f"the same {ours.total()} kernels" if ours else ""
    changes = [f"{ours[name] - theirs[name]:+} {name:.50}" for name in {*ours - theirs, *theirs - ours}]
    return f"other kernels: {', '.join(sorted(changes)[:4])}{', ...' if changes[4:] else ''}"


def _enter(sources: Path, variables: dict[str, str]) -> None:
    """In a new process, before it has imported the package. Its children must find the same one."""
    sys.path[:0] = paths = [str(sources), str(sources / "triton_kernels")]
    os.environ.update(variables, PYTHONPATH=os.pathsep.join([*paths, os.environ.get("PYTHONPATH", "")]))
    os.chdir(sources)


@functools.cache
def _worker(device: str) -> Any:
    from . import short_set

    assert Path(short_set.hw.__file__).is_relative_to(Path.cwd())
    return short_set.Worker(device)


def _call(device: str, method: str, *args: Any) -> Any:
    return getattr(_worker(device), method)(*args)


@contextlib.contextmanager
def _process(sources: Path, device: str, **variables: str) -> Iterator[Any]:
    """It gives `start(method, *args)`, which returns the future of a call of `short_set.Worker`."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, _enter, (sources, variables)) as pool:
        yield functools.partial(pool.submit, _call, device)


def _export(commit: str, folder: Path) -> Path:
    folder.mkdir()
    if Path(commit).is_dir():
        for name in SOURCES:
            shutil.copytree(Path(commit, name), folder / name)
    else:
        archive = subprocess.run(["git", "archive", commit, *SOURCES], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder.resolve()


def _in_turns(sides: list[Any], group: str, cases: list[str]) -> Iterator[Result]:
    for side in sides:
        side("settle").result()
    times = {}
    for case in cases:
        calls, times[case] = 1, [[], []]
        for _ in range(3):  # One short call is mostly the wait for the device.
            once = min(side("seconds", case, calls).result() for side in sides)
            calls = max(1, round(_TURN_SECONDS / once))
        for turn in range(min(max(int(_CASE_SECONDS / once), _FEWEST_TURNS), _MOST_TURNS)):
            for i in (turn % 2, 1 - turn % 2):
                times[case][i].append(sides[i]("seconds", case, calls).result())
    for case in cases:
        kernels = [each.result() for each in [side("kernels", case) for side in sides]]
        yield Result(case or group, *times[case], kernel_changes(*kernels))


def _groups(trees: list[Path], device: str, groups: list[str]) -> Iterator[Result | tuple[str, list[Any]]]:
    """They are built side by side, and then timed one at a time. One that fails gives each commit's error."""
    with contextlib.ExitStack() as stack:
        sides = {group: [stack.enter_context(_process(tree, device)) for tree in trees] for group in groups}
        built = {group: [side("build", group) for side in sides[group]] for group in groups}
        errors = {group: [future.exception() for future in built[group]] for group in groups}
        for group in groups:
            if any(errors[group]):
                yield group, errors[group]
            else:
                yield from _in_turns(sides[group], group, built[group][0].result())


def _stall(trees: list[Path], device: str, name: str, rounds: int) -> Result | tuple[str, list[Any]]:
    times: list[list[float]] = [[], []]
    for turn in range(rounds):
        for i in (turn % 2, 1 - turn % 2):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
                with _process(trees[i], device, **dict.fromkeys(_CACHES, caches)) as side:
                    if error := (future := side("stall", name)).exception():
                        return name, [None, error] if i else [error, None]
                    times[i].append(future.result())
    return Result(name, *times)


def _results(trees: list[Path], options: argparse.Namespace) -> Iterator[Result | tuple[str, list[Any]]]:
    with _process(ROOT, options.device) as side:
        groups, stalls = ([*filter(options.k.search, names)] for names in side("names").result())
    if not groups + stalls:
        sys.exit(f"no group of cases matches {options.k.pattern!r}")
    for start in range(0, len(groups), options.jobs):
        yield from _groups(trees, options.device, groups[start : start + options.jobs])
    yield from (_stall(trees, options.device, name, options.rounds) for name in stalls)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", help="a commit, or a folder with a checkout of one")
    parser.add_argument("--device", default="cuda:0" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("-k", type=functools.partial(re.compile, flags=re.I), default="", help="a pattern of groups")
    parser.add_argument("--jobs", type=int, default=2, help="the groups that compile, and hold memory, at one time")
    parser.add_argument("--rounds", type=int, default=2, help="of each stall")
    options = parser.parse_args()
    bad = []
    with tempfile.TemporaryDirectory() as folder:
        # Both are copies, so that neither has bytecode that the other lacks.
        trees = [_export(str(ROOT), Path(folder, "ours")), _export(options.commit, Path(folder, "theirs"))]
        for tree in trees:
            subprocess.run([sys.executable, "-m", "compileall", "-q", tree], check=True)
        print(f"{'wall time in ms, on ' + options.device:52} {'here':>11} {options.commit[-11:]:>11}  ratio")
        for result in _results(trees, options):
            if isinstance(result, Result):
                print(result, flush=True)
                bad += [result.case] if result.has_slowed() else []
            else:
                name, (ours, theirs) = result
                print(f"{name:52} failed {'here' if ours else 'there'}: {ours or theirs!r:.200}", flush=True)
                bad += [name] if ours else []
    print(f"Slower by over {SLOWER - 1:.0%}, or failed: {'; '.join(bad) or 'nothing'}")
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
