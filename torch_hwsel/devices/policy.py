"""(Machine, Request) -> Decision. Pure: no torch, no I/O, no environment."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from . import dtypes, ranks, rules
from .backend import ORDER, Backend
from .machine import DeviceInfo, Machine, identity
from .request import Request, Selector
from .rules import Rejection

_KINDS = ("discrete", "integrated", "software")


class _Rank(NamedTuple):
    """A device's place in the order. Lower is better, and the first field that differs decides."""

    position: int  # in prefer
    unheld: bool
    is_cpu: bool
    emulates_dtype: bool
    backend: int
    kind: int
    load: int
    slowness: float
    fullness: int
    ordinal: int
    facts: str

    @property
    def fit(self) -> tuple[bool, bool, int]:
        """What the device offers the request, whoever else is using it."""
        return self.is_cpu, self.emulates_dtype, self.backend

    @property
    def shared_by_ranks(self) -> tuple[int, tuple[bool, bool, int], int]:
        """The part that no process can change."""
        return self.position, self.fit, self.kind

    def is_worth_waiting_for(self, other: "_Rank") -> bool:
        return (self.position, self.unheld, self.fit) < (other.position, other.unheld, other.fit)

    def advantage_over(self, other: "_Rank") -> str:
        return next(_ADVANTAGES[name] for name in self._fields if getattr(self, name) != getattr(other, name))


_ADVANTAGES = {
    "position": "comes earlier in prefer",
    "unheld": "is already held by this process",
    "is_cpu": "is an accelerator",
    "emulates_dtype": "has the dtype natively",
    "backend": "has a better backend",
    "kind": "is discrete",
    "load": "has less load",
    "slowness": "is faster",
    "fullness": "has more free memory",
    "ordinal": "has a lower index",
    "facts": "is listed first",
}


@dataclass(frozen=True)
class Decision:
    """The choice, and through `str`, each device and why it was or was not chosen."""

    _devices: tuple[DeviceInfo, ...] = field(repr=False)
    warnings: tuple[str, ...]
    _lines: tuple[str, ...] = field(repr=False)
    _worth_waiting: bool = field(repr=False)

    @property
    def chosen(self) -> DeviceInfo | None:
        return self._devices[0] if self._devices else None

    def __str__(self) -> str:
        return "\n".join(printable(line) for line in (*self._lines, *(f"Warning: {w}" for w in self.warnings)))


def printable(text: str) -> str:
    """Names come from drivers and from other people's snapshots, and must not steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


def load(device: DeviceInfo) -> int:
    if device.backend is Backend.CPU:
        return 0
    total, free = device.total_memory, device.free_memory
    half_full = total is not None and free is not None and free < total / 2
    return device.claims or int((device.utilization or 0) >= 30 or half_full)


@dataclass(frozen=True)
class _Judge:
    machine: Machine
    request: Request
    held: Collection[str]

    @property
    def wanted(self) -> tuple[Selector, ...]:
        return self.request.prefer or (() if self.request.fallback else (Selector(),))

    def position(self, device: DeviceInfo) -> int:
        matches = (i for i, s in enumerate(self.wanted) if s.matches(device, self.machine.torch))
        return next(matches, len(self.wanted))

    def is_wanted(self, device: DeviceInfo) -> bool:
        return self.position(device) < len(self.wanted)

    def load(self, device: DeviceInfo) -> int:
        return 0 if identity(device) in self.held else load(device)

    def rank(self, device: DeviceInfo) -> _Rank:
        return _Rank(
            position=self.position(device),
            unheld=identity(device) not in self.held,
            is_cpu=device.backend is Backend.CPU,
            emulates_dtype=dtypes.is_emulated(device.dtypes, self.request.dtype),
            backend=ORDER[device.backend],
            kind=_KINDS.index(device.kind),
            load=self.load(device),
            slowness=-(device.peak_flops or 0),
            fullness=-(device.free_memory or 0),
            ordinal=device.index or 0,
            facts=repr(device),
        )

    def lasting(self, device: DeviceInfo) -> Rejection | None:
        """A rejection that no other process can change, so that every rank of a job sees it."""
        naming = [s for s in self.wanted if s.backend and s.matches(device, self.machine.torch)]
        rejection = (
            rules.unusable(device, self.machine)
            or (None if any(s.index is not None for s in naming) else rules.needs_naming(device, self.machine))
            or (None if naming else rules.reached_natively(device, self.machine))
            or rules.lacks_dtype(device, self.request)
        )
        if not rejection and not self.request.fallback and not self.is_wanted(device):
            return Rejection(f"not {self.asked}", deliberate=True)
        return rejection

    def rejection(self, device: DeviceInfo) -> Rejection | None:
        occupied = None if identity(device) in self.held else rules.occupied(device)
        return self.lasting(device) or occupied or rules.lacks_memory(device, self.request)

    @property
    def asked(self) -> str:
        names = " or ".join(map(str, self.request.prefer)) or "an accelerator"
        return names + " (HWSEL_DEVICE)" * self.request.pinned


def decide(machine: Machine, request: Request, held: Collection[str] = ()) -> Decision:
    """`held` has the identities of the devices that this process already holds."""
    judge = _Judge(machine, request, held)
    devices = sorted(machine.devices, key=judge.rank)
    rejections = {device: judge.rejection(device) for device in devices}
    place = ranks.place(machine.env)
    if place and place.world_size > 1:
        pool = _share_of_rank(judge, place.local_rank)
        for device in devices:
            if device not in pool and not rejections[device]:
                rejections[device] = Rejection(f"not local rank {place.local_rank}'s device", deliberate=True)
    else:
        pool = devices
    fitting = [device for device in pool if not rejections[device]]
    by_backend = ([d for d in fitting if d.backend is best.backend][: request.count] for best in fitting)
    chosen = next((group for group in by_backend if len(group) == request.count), [])

    # Waiting can free a better device, or take the load off a chosen one. Ranks never wait on load.
    freeable = [d for d in pool if (why := rejections[d]) and why.passing]
    worth_waiting = any(not chosen or judge.rank(d).is_worth_waiting_for(judge.rank(chosen[-1])) for d in freeable)
    worth_waiting |= pool is devices and any(judge.load(d) for d in chosen)
    lines = _describe(judge, devices, chosen, rejections)
    return Decision(tuple(chosen), _warnings(judge, devices, chosen, rejections), lines, worth_waiting)


def _share_of_rank(judge: _Judge, local_rank: int) -> list[DeviceInfo]:
    """Ranks agree without talking, so this reads nothing that they change: not load, memory or holds."""
    usable = [device for device in judge.machine.devices if not judge.lasting(device)]
    if not usable:
        return []
    best = min(usable, key=lambda d: judge.rank(d).shared_by_ranks)
    pool = [
        d for d in usable if (d.backend, d.kind, judge.is_wanted(d)) == (best.backend, best.kind, judge.is_wanted(best))
    ]
    pool.sort(key=lambda device: device.index or 0)
    count = judge.request.count
    return [pool[(local_rank * count + i) % len(pool)] for i in range(min(count, len(pool)))]


def _warnings(
    judge: _Judge,
    devices: list[DeviceInfo],
    chosen: list[DeviceInfo],
    rejections: dict[DeviceInfo, Rejection | None],
) -> tuple[str, ...]:
    if not chosen:
        return ()
    best, prefer = chosen[0], judge.request.prefer
    if prefer and judge.is_wanted(best) and prefer[judge.position(best)].backend:
        return ()  # the caller named it
    missed = bool(prefer) and not judge.is_wanted(best)
    passed_over = [
        f"{device} ({device.name}): {why}"
        for device in devices
        if (why := rejections[device]) and not why.deliberate
        and (ORDER[device.backend] < ORDER[best.backend] or (missed and judge.is_wanted(device)))
    ]  # fmt: skip
    if missed:
        detail = "; ".join(passed_over) or "there is none here. Fix: change prefer, or run `hwsel doctor`"
        return (f"using {best}, not the preferred {judge.asked}: {detail}",)
    return (f"using {best}, and passing over {'; '.join(passed_over)}",) if passed_over else ()


def _describe(
    judge: _Judge,
    devices: list[DeviceInfo],
    chosen: list[DeviceInfo],
    rejections: dict[DeviceInfo, Rejection | None],
) -> tuple[str, ...]:
    request = judge.request
    if chosen:
        lines = ["Chose " + ", ".join(f"{device} ({device.name})" for device in chosen)]
    else:
        needs = [judge.asked] * (not request.fallback) + [f"{request.count} of one backend"] * (request.count > 1)
        needs += [f"{rules.gibibytes(request.min_memory)} of free memory"] if request.min_memory else []
        needs += [request.dtype] if request.dtype else []
        lines = ["No device meets the request" + (f" for {', '.join(needs)}" if needs else "")]
    for device in devices:
        if device in chosen:
            verdict = "chosen" + f", though it has a load of {judge.load(device)}" * bool(judge.load(device))
        elif rejections[device]:
            verdict = str(rejections[device])
        elif chosen and judge.rank(chosen[-1]) < judge.rank(device):
            verdict = f"usable, but {chosen[-1]} {judge.rank(chosen[-1]).advantage_over(judge.rank(device))}"
        else:
            verdict = f"usable, but its backend has fewer than {request.count} that fit"
        lines.append(f"  {device} ({device.name}): {verdict}")
    return (*lines, *(f"Note: {note}" for note in judge.machine.notes))
