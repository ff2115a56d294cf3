"""Discover, decide, claim, and return a torch.device."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import threading
import time
import warnings
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from ...errors import HwselWarning, NoDeviceError, UnknownBackendError
from .. import discovery, policy
from ..policy import cards, request
from ..policy.backend import BRIDGED, Backend
from ..policy.decision import Decision
from ..policy.machine import DeviceInfo, Machine, identity
from ..policy.request import Request, Selector
from ..sharing import claims, queue
from ..sharing.records import Job
from ..sharing.waiting import Wait

if TYPE_CHECKING:
    import torch

    Name: TypeAlias = str | int | torch.device | Backend | DeviceInfo
    Prefer: TypeAlias = Name | Iterable[Name] | None

_PATIENCE = 20.0  # the least seconds to wait for another process to let go of the directory's lock

_lock = threading.RLock()
_choices: dict[Request, tuple[DeviceInfo, ...]] = {}
_shortcuts: dict[Hashable, torch.device] = {}  # by the arguments as given, so that a repeat parses nothing
_verified: set[str] = set()
_shared: set[str] = set()  # the devices that were busy when this process took them
_unclaimed: set[str] = set()  # those that it chose with claim=False
_warned: set[str] = set()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # The thread that held it, if any, is not in this process.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def best_device(
    *,
    prefer: Prefer = None,
    min_memory: int | float | str | None = None,
    dtype: torch.dtype | str | None = None,
    fallback: bool = True,
    verify: bool = False,
    wait: float | None = None,
    idle: bool = False,
    claim: bool = True,
) -> torch.device:
    """A device that works, fits and is free. The same request gives the same device until `release()`.

    `prefer` is a backend, a device such as "cuda:1", or a sequence of them; `HWSEL_DEVICE` overrides it.
    With `fallback=False` only those will do, or without them any device but the CPU. `min_memory` is
    bytes, or text such as "8GB". `verify` tries a kernel in a child process first. `wait` is how many
    seconds to queue for a device that fits and has no load; after that the best there is will
    do, unless `idle` is set. Raises `NoDeviceError` if none will do. With `claim=False` this process holds
    nothing, so other jobs take no account of it.

    >>> model = torch.nn.Linear(4, 2).to(best_device(min_memory="1MB"))
    """
    names = tuple(prefer) if type(prefer) is list else prefer
    key: Any = (names, min_memory, dtype, fallback, verify, wait, idle, claim, os.environ.get("HWSEL_DEVICE"))
    try:
        return _shortcuts[key]
    except (KeyError, TypeError):
        pass
    (device,) = best_devices(
        1,
        prefer=prefer,
        min_memory=min_memory,
        dtype=dtype,
        fallback=fallback,
        verify=verify,
        wait=wait,
        idle=idle,
        claim=claim,
    )
    with contextlib.suppress(TypeError):
        _shortcuts[key] = device
    return device


def best_devices(
    count: int,
    *,
    prefer: Prefer = None,
    min_memory: int | float | str | None = None,
    dtype: torch.dtype | str | None = None,
    fallback: bool = True,
    verify: bool = False,
    wait: float | None = None,
    idle: bool = False,
    claim: bool = True,
) -> list[torch.device]:
    """`count` distinct devices of one backend, best first. The other arguments are `best_device`'s.

    >>> best_devices(1, prefer="cpu")
    [device(type='cpu')]
    """
    asked = request.parse(prefer, min_memory, dtype, fallback, count, idle, claim).under_pin(
        os.environ.get("HWSEL_DEVICE")
    )
    return [device.torch_device for device in acquire(asked, verify, request.parse_wait(wait))]


class _UnknownBackendError(UnknownBackendError, argparse.ArgumentTypeError):
    """argparse shows the message of this class of error, where it would hide any other's."""


class _NoDeviceError(NoDeviceError, argparse.ArgumentTypeError):
    pass


def resolve(device: Name | None) -> torch.device:
    """The device that a name such as "auto", "gpu", "rocm:1" or 0 stands for. It serves as an argparse `type=`.

    None is "auto". A name that only torch knows, such as "meta", gives that device as it is.

    >>> resolve(" CPU ")
    device(type='cpu')
    """
    try:
        asked = request.parse(device)
    except UnknownBackendError as error:
        return _known_to_torch(device, error)
    try:
        asked = asked._replace(fallback=not asked.prefer)
        pinned = asked.under_pin(os.environ.get("HWSEL_DEVICE"))
        # A pin narrows an open name such as "gpu". It does not overrule an explicit one.
        if not asked.prefer or all(any(_within(pin, name) for name in asked.prefer) for pin in pinned.prefer):
            asked = pinned
        return acquire(asked, verify=False, wait=0)[0].torch_device
    except UnknownBackendError as error:
        raise _UnknownBackendError(error) from None
    except NoDeviceError as error:
        raise _NoDeviceError(error) from None


def _known_to_torch(name: object, error: UnknownBackendError) -> torch.device:
    import torch

    try:
        device = torch.device("".join(str(name).split()).lower() if len(str(name)) < 100 else "")
    except RuntimeError:
        raise _UnknownBackendError(error) from None
    try:
        Backend.parse(device.type)
    except UnknownBackendError:
        return device
    raise _UnknownBackendError(error)  # It is one of ours, with an index that no machine has.


def _within(inner: Selector, outer: Selector) -> bool:
    same = inner.backend is not Backend.CPU if outer.backend is None else inner.backend is outer.backend
    return same and outer.index in (None, inner.index)


def explain(
    *,
    machine: Machine | None = None,
    prefer: Prefer = None,
    min_memory: int | float | str | None = None,
    dtype: torch.dtype | str | None = None,
    fallback: bool = True,
    verify: bool = False,
    wait: float | None = None,
    idle: bool = False,
    claim: bool = True,
) -> Decision:
    """What `best_device` would choose, here or on `machine`, and why. It neither claims nor waits.

    >>> print(explain(prefer="cpu"))  # doctest: +ELLIPSIS
    Chose cpu ...
    """
    request.parse_wait(wait)
    return decide(request.parse(prefer, min_memory, dtype, fallback, idle=idle, claim=claim), machine, verify)


def decide(asked: Request, machine: Machine | None, verify: bool, may_mask: bool = True) -> Decision:
    """Without `may_mask`, only a device will do that torch can reach as things are."""
    seen = (lambda machine: machine) if may_mask else cards.as_torch_sees
    if machine is not None:
        return policy.decide(seen(machine), asked.under_pin(machine.env.get("HWSEL_DEVICE")))
    asked = asked.under_pin(os.environ.get("HWSEL_DEVICE"))
    with _lock:
        machine = seen(_discover(asked))
        while True:
            decision = policy.decide(queue.counted(machine), asked, _held(asked))
            if not (faults := _faults(decision, verify, opening=False)):
                return decision
            machine = _without(faults, machine, asked)


def release() -> None:
    """Give up this process's claims, and forget its choices.

    >>> release()
    """
    with _lock:
        claims.release(claims.held())
        for memory in (_choices, _shortcuts, _verified, _shared, _unclaimed):
            memory.clear()
        discovery.restore_masks()


def acquire(asked: Request, verify: bool, wait: float, job: Job | None = None) -> tuple[DeviceInfo, ...]:
    """Choose and claim, for this process or else for a `job` that it will start."""
    attempts = _Attempts(asked, verify, wait, job or Job())
    with contextlib.ExitStack() as stack:
        stack.callback(attempts.wait.leave)
        if wait:
            stack.enter_context(discovery.repeatedly())
        while True:
            with _lock:
                known = _choices.get(asked)
                if known and not (verify and _unverified(known)):
                    return known
                if decision := attempts.next():
                    break
            attempts.sleep()
    if not decision._devices:
        raise NoDeviceError(str(decision))
    messages = list(decision.warnings)
    if wait and decision._busy:
        names = ", ".join(f"{device} ({device.name})" for device in decision._busy)
        messages.append(f"using {names}, still busy after a wait of {wait:g} s. Fix: wait longer, or ask for idle")
    for message in [message for message in messages if message not in _warned]:
        _warned.add(message)
        warnings.warn(message, HwselWarning, stacklevel=4)
    return decision._devices


class _Attempts:
    """The decisions that one call makes, until one of them stands."""

    def __init__(self, asked: Request, verify: bool, wait: float, job: Job) -> None:
        self._asked, self._verify, self._job, self._queues = asked, verify, job, wait > 0
        self._given_up = time.monotonic() + max(wait, _PATIENCE)
        self._faults: dict[str, str] = {}
        self._state: queue.State | None = None
        self._stalled = False
        self.wait = Wait(asked, wait, job)

    def _machine(self) -> Machine:
        machine = _without(self._faults, _discover(self._asked), self._asked)
        # One process cannot use several of the slices that each need a mask of their own.
        return cards.as_torch_sees(machine) if self._asked.count > 1 and not self._job.program else machine

    def next(self) -> Decision | None:
        """The final decision, with its devices claimed. None means sleep, and try again."""
        asked, machine = self._asked, self._machine()
        while True:
            problems: list[OSError] = []
            folder, before = claims.folder_for(machine, problems.append), claims.held()
            if self.wait.left > 0:
                self.wait.join(folder, policy.decide(machine, asked, _held(asked))._wants, problems.append)
            # The wait for the directory's lock is short, so that the facts are still fresh when it comes.
            with claims.locked(folder, 2, settled=self._queues or asked.idle, report=problems.append) as had:
                if not had and not self._goes_on_without_the_lock():
                    self._state = None
                    return None
                self._state = queue.state(folder, machine, self.wait.ticket)
                decision = policy.decide(self._state.counted_on(machine) if folder else machine, asked, _held(asked))
                is_final = not (decision._worth_waiting and self.wait.left > 0)
                for device in decision._devices if is_final and asked.claim else ():
                    claims.claim(folder, device, self._job, asked.min_memory, problems.append)
                if problems:
                    self._without_the_directory(problems[0], decision, before)
                if not is_final:
                    return None
                if not self._verify:
                    self.wait.leave()
            # Verifying takes seconds, so it happens under the claim and outside the directory's lock.
            if not (faults := _faults(decision, self._verify, opening=self._job.program is None)):
                if decision._devices:
                    _choices[asked] = decision._devices
                    taken = [d for d in decision._devices if identity(d) not in before and not asked.idle]
                    _shared.update(identity(d) for d in taken if d in decision._busy or d.processes)
                    _unclaimed.update(() if asked.claim else map(identity, decision._devices))
                return decision
            claims.release(claims.held() - before)
            self._faults |= faults
            machine = _without(faults, machine, asked)

    def _without_the_directory(self, problem: OSError, decision: Decision, held_before: frozenset[str]) -> None:
        """A job that asks for an idle device must be sure of it. Any other goes on, with a warning."""
        if self._asked.idle and any(d.backend is not Backend.CPU for d in (*decision._devices, *decision._wants)):
            claims.release(claims.held() - held_before)
            raise NoDeviceError(
                f"cannot make sure that a device is idle, since claims cannot be recorded: {problem}. "
                "Fix: set HWSEL_CLAIM_DIR to a directory that you can write to"
            )
        claims.warn(problem)

    def _goes_on_without_the_lock(self) -> bool:
        problem = "another process has stalled while it holds the lock in the claim directory"
        if time.monotonic() < self._given_up:
            if self._queues and not self._stalled:
                self.wait.say(problem)
            self._stalled = True
            return False
        if self._asked.idle:
            raise NoDeviceError(f"cannot make sure that a device is idle: {problem}")
        warnings.warn(f"jobs that start together may pick the same device: {problem}", HwselWarning, stacklevel=6)
        return True

    def sleep(self) -> None:
        def has_eased() -> bool:
            with _lock:
                machine = state.counted_on(self._machine())
                return not policy.decide(machine, self._asked, _held(self._asked))._worth_waiting

        if self._state:
            self.wait.sleep(state := self._state, has_eased)


def _held(asked: Request) -> frozenset[str]:
    return claims.held() - _shared if asked.idle else claims.held() | _unclaimed


def _unverified(devices: tuple[DeviceInfo, ...]) -> list[DeviceInfo]:
    return [d for d in devices if d.backend is not Backend.CPU and f"{d} {identity(d)}" not in _verified]


def _faults(decision: Decision, verify: bool, opening: bool) -> dict[str, str]:
    """What only a trial shows to be wrong with the chosen devices."""
    faults = {}
    for device in _unverified(decision._devices):
        if fault := (verify and discovery.verify(device)) or (opening and discovery.fails_to_open(device)):
            faults[str(device)] = fault
        elif verify:
            _verified.add(f"{device} {identity(device)}")
    return faults


def _without(faults: dict[str, str], machine: Machine, asked: Request) -> Machine:
    if not faults:
        return machine

    def marked(machine: Machine) -> Machine:
        devices = (dataclasses.replace(d, fault=faults.get(str(d), d.fault)) for d in machine.devices)
        return dataclasses.replace(machine, devices=tuple(devices))

    return marked(_with_rescue(marked(machine), asked))


def _discover(asked: Request) -> Machine:
    """The machine, with wgpu adapters only if they could be chosen: listing those takes a second."""
    machine = discovery.native()
    if any(selector.backend in BRIDGED for selector in asked.prefer):
        return discovery.with_bridge(machine)
    return _with_rescue(machine, asked)


def _with_rescue(machine: Machine, asked: Request) -> Machine:
    if Backend.WGPU not in machine.torch.backends or any(d.backend in BRIDGED for d in machine.devices):
        return machine
    chosen = policy.decide(machine, asked._replace(idle=False)).chosen
    wants_cpu = any(selector.backend is Backend.CPU for selector in asked.prefer[:1])
    if wants_cpu or (chosen and chosen.backend is not Backend.CPU) or not discovery.may_have_graphics():
        return machine
    return discovery.with_bridge(machine)
