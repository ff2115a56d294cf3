"""(Machine, Request) -> Decision. Pure: no torch, no I/O, no environment."""

import collections
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from . import cards, dtypes, ranks, rules
from .backend import BRIDGED, ORDER, Backend
from .machine import DeviceInfo, Machine, identity, inherited_claims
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

    @property
    def tier(self) -> tuple[int, bool, tuple[bool, bool, int], int]:
        """A better tier is worth waiting for."""
        return self.position, self.unheld, self.fit, self.kind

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
    _wants: tuple[DeviceInfo, ...] = field(default=(), repr=False)  # what a wait would end on, once free
    _busy: tuple[DeviceInfo, ...] = field(default=(), repr=False)  # those chosen in spite of their load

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
    # An integrated GPU's memory is also filled by programs that do not use the GPU.
    half_full = device.kind == "discrete" and total is not None and free is not None and free < total / 2
    return device.claims or int(bool(device.waiters) or (device.utilization or 0) >= 30 or half_full)


class _Assessment:
    def __init__(self, machine: Machine, request: Request, held: Collection[str]) -> None:
        self.machine, self.request, self.held = machine, request, held
        self.host = next((device for device in machine.devices if device.backend is Backend.CPU), None)
        self.inherited = inherited_claims(machine.env)
        self.reached_natively = rules.reached_natively(machine)
        self.ranks = {device: self._rank(device) for device in machine.devices}

    @property
    def wanted(self) -> tuple[Selector, ...]:
        return self.request.prefer or (() if self.request.fallback else (Selector(),))

    def position(self, device: DeviceInfo) -> int:
        matches = (i for i, s in enumerate(self.wanted) if s.matches(device, self.machine.torch))
        return next(matches, len(self.wanted))

    def is_wanted(self, device: DeviceInfo) -> bool:
        return self.position(device) < len(self.wanted)

    def is_ours(self, device: DeviceInfo) -> bool:
        return identity(device) in self.held or identity(device) in self.inherited

    def load(self, device: DeviceInfo) -> int:
        if identity(device) in self.held:
            return 0
        if identity(device) in self.inherited:  # It is this job's, so only the job's own claims on it count.
            return device.claims or int(bool(device.waiters))
        # Another process is no load worth waiting out, unless the device must be idle.
        return load(device) or int(bool(self.request.idle and device.processes))

    def rank(self, device: DeviceInfo) -> _Rank:
        return self.ranks[device]

    def _rank(self, device: DeviceInfo) -> _Rank:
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
            or (None if naming else self.reached_natively(device))
            or rules.lacks_dtype(device, self.request)
        )
        if not rejection and not self.request.fallback and not self.is_wanted(device):
            return Rejection(f"not {self.asked}", deliberate=True)
        return rejection

    def rejection(self, device: DeviceInfo) -> Rejection | None:
        found = (
            self.lasting(device),
            None if identity(device) in self.held else rules.occupied(device),
            rules.lacks_memory(device, self.request, self.host),
            rules.busy(device) if self.request.idle and self.load(device) else None,
            rules.load_unknown(device) if self.request.idle and not self.is_ours(device) else None,
        )
        return min(filter(None, found), key=lambda why: why.passing, default=None)

    @property
    def asked(self) -> str:
        names = " or ".join(map(str, self.request.prefer)) or "an accelerator"
        return names + (" (HWSEL_DEVICE)" if self.request.pinned else "")


def decide(machine: Machine, request: Request, held: Collection[str] = ()) -> Decision:
    """`held` has the identities of the devices that this process already holds."""
    merged = cards.merged(machine)
    as_given, machine = dict(zip(merged.devices, machine.devices, strict=True)), merged
    assessment = _Assessment(machine, request, held)
    devices = sorted(machine.devices, key=assessment.rank)
    rejections = {device: assessment.rejection(device) for device in devices}
    place = ranks.place(machine.env)
    alone = not place or place.world_size < 2
    pool = _share_of_rank(assessment, place.local_rank) if place and not alone else devices
    for device in {*devices} - {*pool}:
        if place and not ((why := rejections[device]) and not why.passing):
            rejections[device] = Rejection(f"not local rank {place.local_rank}'s device", deliberate=True)
    if request.idle:
        rejections |= _stand_ins(assessment, rejections)
    chosen = _pick(assessment, [device for device in pool if not rejections[device]])

    # Waiting can free a better device, or take the load off a chosen one. Ranks take theirs whatever its load.
    possible = [device for device in pool if not (why := rejections[device]) or why.passing]
    ideal = _pick(assessment, possible)
    tiers = [assessment.rank(device).tier for device in ideal]
    wants = [d for d in possible if ideal and d.backend is ideal[0].backend and assessment.rank(d).tier <= tiers[-1]]
    wants = wants if alone else ideal
    busy = [device for device in chosen if alone and assessment.load(device)]
    worth_waiting = bool(ideal and (busy or not chosen or tiers < [assessment.rank(device).tier for device in chosen]))
    warnings = _warnings(assessment, devices, chosen, rejections) + (_mismatch(assessment, chosen) if alone else ())
    lines = _describe(assessment, devices, chosen, rejections)
    chosen, wants, busy = ([as_given[device] for device in some] for some in (chosen, wants, busy))
    return Decision(tuple(chosen), warnings, lines, worth_waiting, tuple(wants), tuple(busy))


def _stand_ins(assessment: _Assessment, rejections: dict[DeviceInfo, Rejection | None]) -> dict[DeviceInfo, Rejection]:
    """The devices that would be chosen only because a better one is busy, and that nobody waits for."""
    best = next((device for device, why in rejections.items() if why and why.passing), None)
    return {
        device: Rejection(f"no stand-in for a busy {best}", deliberate=True)
        for device, why in rejections.items()
        if best
        and not why
        and device.backend is not best.backend
        and assessment.rank(best) < assessment.rank(device)
        and (device.backend is Backend.CPU or (device.backend in BRIDGED and not assessment.is_wanted(device)))
    }


def _model(device: DeviceInfo) -> Hashable:
    return device.name, device.arch


def _pick(assessment: _Assessment, devices: list[DeviceInfo]) -> list[DeviceInfo]:
    """The best of one backend, and of one model if as good and as free ones of a model are there."""
    count = assessment.request.count

    def groups(among: list[DeviceInfo], by: Callable[[DeviceInfo], Hashable]) -> list[list[DeviceInfo]]:
        found = collections.defaultdict(list)
        for device in among:
            found[by(device)].append(device)
        return [group for group in found.values() if len(group) >= count]

    def standing(group: list[DeviceInfo]) -> list[tuple[object, int]]:
        return [(assessment.rank(device).tier, assessment.load(device)) for device in group[:count]]

    mixed = next(iter(groups(devices, lambda device: device.backend)), [])
    return next((group for group in groups(mixed, _model) if standing(group) == standing(mixed)), mixed)[:count]


def _mismatch(assessment: _Assessment, chosen: list[DeviceInfo]) -> tuple[str, ...]:
    named = all(assessment.is_wanted(d) and assessment.wanted[assessment.position(d)].index is not None for d in chosen)
    if named or len({*map(_model, chosen)}) < 2:
        return ()
    names = ", ".join(f"{device} ({device.name})" for device in chosen)
    return (f"using unlike cards, so the slowest sets the pace: {names}. Fix: name matching ones in prefer",)


def _share_of_rank(assessment: _Assessment, local_rank: int) -> list[DeviceInfo]:
    """Ranks agree without talking, so this reads nothing that they change: not load, memory or holds."""
    usable = [device for device in assessment.machine.devices if not assessment.lasting(device)]
    if not usable:
        return []
    best = min(usable, key=lambda d: assessment.rank(d).shared_by_ranks)
    pool = [
        d
        for d in usable
        if (d.backend, d.kind, assessment.is_wanted(d)) == (best.backend, best.kind, assessment.is_wanted(best))
    ]
    pool.sort(key=lambda device: device.index or 0)
    count = assessment.request.count
    return [pool[(local_rank * count + i) % len(pool)] for i in range(min(count, len(pool)))]


def _warnings(
    assessment: _Assessment,
    devices: list[DeviceInfo],
    chosen: list[DeviceInfo],
    rejections: dict[DeviceInfo, Rejection | None],
) -> tuple[str, ...]:
    if not chosen:
        return ()
    best, prefer = chosen[0], assessment.request.prefer
    if prefer and assessment.is_wanted(best) and prefer[assessment.position(best)].backend:
        return ()  # The caller named it.
    missed = bool(prefer) and not assessment.is_wanted(best)
    passed_over = [
        f"{device} ({device.name}): {why}"
        for device in devices
        if (why := rejections[device])
        and not why.deliberate
        and (ORDER[device.backend] < ORDER[best.backend] or (missed and assessment.is_wanted(device)))
    ]
    if missed:
        detail = "; ".join(passed_over) or "there is none here. Fix: change prefer, or run `hwsel doctor`"
        return (f"using {best}, not the preferred {assessment.asked}: {detail}",)
    return (f"using {best}, and passing over {'; '.join(passed_over)}",) if passed_over else ()


def _describe(
    assessment: _Assessment,
    devices: list[DeviceInfo],
    chosen: list[DeviceInfo],
    rejections: dict[DeviceInfo, Rejection | None],
) -> tuple[str, ...]:
    request = assessment.request
    if chosen:
        lines = ["Chose " + ", ".join(f"{device} ({device.name})" for device in chosen)]
    else:
        needs = [] if request.fallback else [assessment.asked]
        needs += [f"{request.count} of one backend"] if request.count > 1 else []
        needs += ["no load"] if request.idle else []
        lines = ["No device meets the request" + (f" for {', '.join(needs)}" if needs else "")]
    taken = {*chosen}
    for device in devices:
        if device in taken:
            verdict = "chosen" + (
                f", though it has a load of {assessment.load(device)}" if assessment.load(device) else ""
            )
        elif rejections[device]:
            verdict = str(rejections[device])
        elif chosen and assessment.rank(chosen[-1]) < assessment.rank(device):
            verdict = f"usable, but {chosen[-1]} {assessment.rank(chosen[-1]).advantage_over(assessment.rank(device))}"
        elif chosen and device.backend is chosen[0].backend:
            verdict = "usable, but unlike the others"
        else:
            verdict = f"usable, but its backend has fewer than {request.count} that fit"
        lines.append(f"  {device} ({device.name}): {verdict}")
    return (*lines, *(f"Note: {note}" for note in assessment.machine.notes))
