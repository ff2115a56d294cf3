"""Discover, decide, claim, and return a torch.device."""

import argparse
import contextlib
import dataclasses
import os
import threading
import time
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from ..errors import HwselWarning, NoDeviceError, UnknownBackendError
from . import claims, discovery, policy, request
from .backend import BRIDGED, Backend
from .machine import DeviceInfo, Machine, identity
from .policy import Decision
from .request import Request, Selector

_POLL_SECONDS = 0.5

_lock = threading.RLock()
_choices: dict[Request, tuple[DeviceInfo, ...]] = {}
_shortcuts: dict[Hashable, torch.device] = {}  # by the arguments as given, so that a repeat parses nothing
_verified: set[str] = set()
_warned: set[str] = set()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it, if any, is not in this process


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def best_device(
    *, prefer: Any = None, min_memory: int | float | str | None = None, dtype: torch.dtype | str | None = None,
    fallback: bool = True, verify: bool = False, wait: float | None = None,
) -> torch.device:  # fmt: skip
    """A device that works, fits and is free. The same request gives the same device until `release()`.

    `prefer` is a backend, a device such as "cuda:1", or a sequence of them; `HWSEL_DEVICE` overrides it.
    With `fallback=False` only those will do, or without them any device but the CPU. `min_memory` is
    bytes, or text such as "8GB". `verify` tries a kernel in a child process first. `wait` is how many
    seconds to wait for a device that fits and has no load. Raises `NoDeviceError` if none will do.

    >>> model = torch.nn.Linear(4, 2).to(best_device(min_memory="1MB"))
    """
    names = tuple(prefer) if type(prefer) is list else prefer
    key = (names, min_memory, dtype, fallback, verify, wait, os.environ.get("HWSEL_DEVICE"))
    try:
        return _shortcuts[key]
    except (KeyError, TypeError):
        pass
    (device,) = best_devices(
        1, prefer=prefer, min_memory=min_memory, dtype=dtype, fallback=fallback, verify=verify, wait=wait
    )
    with contextlib.suppress(TypeError):
        _shortcuts[key] = device
    return device


def best_devices(
    count: int, *, prefer: Any = None, min_memory: int | float | str | None = None,
    dtype: torch.dtype | str | None = None, fallback: bool = True, verify: bool = False, wait: float | None = None,
) -> list[torch.device]:  # fmt: skip
    """`count` distinct devices of one backend, best first. The other arguments are `best_device`'s.

    >>> best_devices(1, prefer="cpu")
    [device(type='cpu')]
    """
    asked = request.parse(prefer, min_memory, dtype, fallback, count).under_pin(os.environ.get("HWSEL_DEVICE"))
    return [device.torch_device for device in acquire(asked, verify, request.parse_wait(wait))]


class _UnknownBackendError(UnknownBackendError, argparse.ArgumentTypeError):
    """argparse shows the message of this class of error, where it would hide any other's."""


class _NoDeviceError(NoDeviceError, argparse.ArgumentTypeError):
    pass


def resolve(device: "str | int | torch.device | Backend | DeviceInfo") -> torch.device:
    """The device that a name such as "auto", "gpu", "rocm:1" or 0 stands for. It serves as an argparse `type=`.

    >>> resolve(" CPU ")
    device(type='cpu')
    """
    try:
        asked = request.parse(device)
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


def _within(inner: Selector, outer: Selector) -> bool:
    same = inner.backend is not Backend.CPU if outer.backend is None else inner.backend is outer.backend
    return same and outer.index in (None, inner.index)


def explain(
    *, machine: Machine | None = None, prefer: Any = None, min_memory: int | float | str | None = None,
    dtype: torch.dtype | str | None = None, fallback: bool = True, verify: bool = False, wait: float | None = None,
) -> Decision:  # fmt: skip
    """What `best_device` would choose, here or on `machine`, and why. It neither claims nor waits.

    >>> print(explain(prefer="cpu"))  # doctest: +ELLIPSIS
    Chose cpu ...
    """
    request.parse_wait(wait)
    return decide(request.parse(prefer, min_memory, dtype, fallback), machine, verify)


def decide(asked: Request, machine: Machine | None, verify: bool) -> Decision:
    if machine is not None:
        return policy.decide(machine, asked.under_pin(machine.env.get("HWSEL_DEVICE")))
    asked = asked.under_pin(os.environ.get("HWSEL_DEVICE"))
    with _lock:
        return _choose(asked, verify, claim=False, patient=False)


def release() -> None:
    """Give up this process's claims, and forget its choices.

    >>> release()
    """
    with _lock:
        claims.release(claims.held())
        for memory in (_choices, _shortcuts, _verified):
            memory.clear()


def acquire(asked: Request, verify: bool, wait: float) -> tuple[DeviceInfo, ...]:
    deadline = time.monotonic() + wait
    while True:
        with _lock:
            known = _choices.get(asked)
            if known and not (verify and _unverified(known)):
                return known
            patient = time.monotonic() < deadline
            decision = _choose(asked, verify, claim=True, patient=patient)
            if not (patient and decision._worth_waiting):
                if not decision._devices:
                    raise NoDeviceError(str(decision))
                _choices[asked] = decision._devices
                for message in set(decision.warnings) - _warned:
                    _warned.add(message)
                    warnings.warn(message, HwselWarning, stacklevel=4)
                return decision._devices
        time.sleep(max(0.0, min(_POLL_SECONDS, deadline - time.monotonic())))


def _unverified(devices: tuple[DeviceInfo, ...]) -> list[DeviceInfo]:
    return [d for d in devices if d.backend is not Backend.CPU and identity(d) not in _verified]


def _discover(asked: Request) -> Machine:
    """The machine, with wgpu adapters only if they could be chosen: listing those takes a second."""
    machine = discovery.native()
    if any(selector.backend in BRIDGED for selector in asked.prefer):
        return discovery.with_bridge(machine)
    return _with_rescue(machine, asked)


def _with_rescue(machine: Machine, asked: Request) -> Machine:
    if Backend.WGPU not in machine.torch.backends or any(d.backend in BRIDGED for d in machine.devices):
        return machine
    chosen = policy.decide(machine, asked).chosen
    wants_cpu = any(selector.backend is Backend.CPU for selector in asked.prefer[:1])
    if wants_cpu or (chosen and chosen.backend is not Backend.CPU) or not discovery.may_have_graphics():
        return machine
    return discovery.with_bridge(machine)


def _choose(asked: Request, verify: bool, claim: bool, patient: bool) -> Decision:
    machine = _discover(asked)
    while True:
        before = claims.held()
        with claims.turn(machine) as turn:
            decision = policy.decide(turn.count(machine), asked, before)
            if patient and decision._worth_waiting:
                return decision
            for device in decision._devices if claim else ():
                turn.claim(device)
        # Verifying takes seconds, so it happens under the claim and outside the turn.
        faults = {}
        for device in _unverified(decision._devices) if verify else ():
            if fault := discovery.verify(device):
                faults[str(device)] = fault
            else:
                _verified.add(identity(device))
        if not faults:
            return decision
        claims.release(claims.held() - before)
        devices = (dataclasses.replace(d, fault=faults.get(str(d), d.fault)) for d in machine.devices)
        machine = _with_rescue(dataclasses.replace(machine, devices=tuple(devices)), asked)
