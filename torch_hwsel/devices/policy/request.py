"""What the caller asked for, read from the forms that people type."""

import math
import numbers
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from ...errors import UnknownBackendError
from . import dtypes
from .backend import Backend
from .machine import DeviceInfo, TorchBuild

_LONGEST_TEXT = 1000


class Selector(NamedTuple):
    """A set of devices: those of `backend` and `index`. Without a backend, any but the CPU."""

    backend: Backend | None = None
    index: int | None = None  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.backend or 'gpu'}" + ("" if self.index is None else f":{self.index}")

    def matches(self, device: DeviceInfo, build: TorchBuild) -> bool:
        if self.backend is None:
            same = device.backend is not Backend.CPU
        elif self.backend is Backend.CUDA and Backend.ROCM in build.backends:
            same = device.backend is Backend.ROCM
        else:
            same = device.backend is self.backend or (self.backend, device.backend) == (Backend.WGPU, Backend.VULKAN)
        return same and self.index in (None, device.index)


class Request(NamedTuple):
    prefer: tuple[Selector, ...] = ()
    min_memory: int | None = None
    dtype: str | None = None
    fallback: bool = True
    count: int = 1  # type: ignore[assignment]
    pinned: bool = False  # `prefer` came from HWSEL_DEVICE
    idle: bool = False
    claim: bool = True

    def under_pin(self, pin: str | None) -> "Request":
        try:
            selectors = parse_selectors(pin)
        except UnknownBackendError as error:
            raise UnknownBackendError(f"HWSEL_DEVICE: {error}") from None
        return self._replace(prefer=selectors, fallback=False, pinned=True) if selectors else self


def parse(
    prefer: Any = None,
    min_memory: Any = None,
    dtype: Any = None,
    fallback: bool = True,
    count: int = 1,
    idle: bool = False,
    claim: bool = True,
) -> Request:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"count must be a whole number of at least 1, not {count!r}")
    return Request(
        parse_selectors(prefer),
        None if min_memory is None else parse_bytes(min_memory),
        None if dtype is None else dtypes.parse(dtype),
        bool(fallback),
        int(count),
        idle=bool(idle),
        claim=bool(claim),
    )


def parse_selectors(names: Any) -> tuple[Selector, ...]:
    """One name or several, in a sequence or between commas. `auto` ends the list."""
    if names is None:
        return ()
    if isinstance(names, str):
        if len(names) > _LONGEST_TEXT:
            raise UnknownBackendError(f"a device name is longer than the limit of {_LONGEST_TEXT} characters")
        names = [name for name in re.split("[,;]", names) if name.strip()]
    selectors = []
    for name in names if isinstance(names, Iterable) else [names]:
        if str(name).strip().lower() == "auto":
            break
        selectors.append(_parse_selector(str(name)))
    return tuple(selectors)


def _parse_selector(name: str) -> Selector:
    kind, colon, index = (part.strip() for part in name.partition(":"))
    if not colon and kind.lstrip("-").isdigit():
        kind, colon, index = "gpu", ":", kind
    if colon and not re.fullmatch("[0-9]{1,4}", index):
        raise UnknownBackendError(f"cannot read the device {name!r:.80}: its index must be 0 or more, as in 'cuda:0'")
    return Selector(None if kind.lower() == "gpu" else Backend.parse(kind), int(index) if colon else None)


def parse_bytes(amount: Any) -> int:
    """Bytes, from a number or from text such as `8GB` (10^9), `8 GiB` (2^30) or `1.5g`."""
    if isinstance(amount, numbers.Real) and not isinstance(amount, bool) and 0 <= float(amount) < math.inf:
        return int(math.ceil(amount))  # noqa: RUF046
    text = str(amount).strip().lower().replace("_", "")
    found = re.fullmatch(r"(\d{1,20}(?:[.,]\d{0,20})?(?:e\d{1,2})?|\.\d{1,20})\s*(?:([kmgt])(i?))?(?:b|bytes)?", text)
    if not found:
        raise ValueError(f"cannot read the memory size {amount!r:.80}. Give bytes, or text such as '8GB' or '512 MiB'")
    if re.fullmatch(r"\d+,\d{3}", found[1]):
        raise ValueError(f"the comma in {amount!r} could mark decimals or thousands. Use a point, or leave it out")
    power = " kmgt".index(found[2] or " ")
    return math.ceil(Decimal(found[1].replace(",", ".")) * (1024 if found[3] else 1000) ** power)


def parse_wait(wait: Any) -> float:
    if wait is None:
        return 0.0
    if isinstance(wait, bool) or not isinstance(wait, numbers.Real) or not float(wait) >= 0:
        raise ValueError(f"wait must be a number of seconds, 0 or more, not {wait!r}")
    return float(wait)
