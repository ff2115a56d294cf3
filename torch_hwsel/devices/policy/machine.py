"""Frozen facts about a machine. Unknown is None."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from . import dtypes, host, snapshot
from .backend import TORCH_TYPES, Backend

if TYPE_CHECKING:
    import torch

# `hwsel run` lists here the devices that it has claimed for its command, as IDENTITY=SLOT between commas.
CLAIMED = "HWSEL_CLAIMED"


def inherited_claims(env: Mapping[str, str]) -> dict[str, str]:
    """The slot of each device that an enclosing `hwsel run` has claimed. It is empty if no claim could be recorded."""
    pairs = (entry.partition("=") for entry in env.get(CLAIMED, "").split(",") if entry)
    return {name: slot for name, _, slot in pairs}


@dataclass(frozen=True)
class DeviceInfo:
    """One device. docs/snapshots.md gives the meaning of each field.

    >>> str(DeviceInfo(Backend.ROCM, "Instinct MI210", index=1))
    'rocm:1'
    """

    backend: Backend
    name: str
    index: int | None = 0
    uuid: str | None = None
    vendor: str | None = None
    arch: str | None = None
    driver: str | None = None
    kind: str = "discrete"
    total_memory: int | None = None
    free_memory: int | None = None
    utilization: float | None = None
    processes: int | None = None
    claims: int | None = None
    exclusive: bool | None = None
    peak_flops: float | None = None
    fault: str | None = None
    dtypes: tuple[str, ...] = ()
    threads_per_block: int | None = None
    multiprocessors: int | None = None
    vector_instructions: tuple[str, ...] | None = None
    cores: int | None = None
    waiters: int | None = None
    temperature: float | None = None
    power: float | None = None
    power_limit: float | None = None
    promised_memory: int | None = None
    load_error: str | None = None
    defect: str | None = None
    needs_mask: bool | None = None
    device_type: str | None = None

    def __post_init__(self) -> None:
        if not self.dtypes:
            object.__setattr__(self, "dtypes", dtypes.native(self.backend, self.arch))

    def __str__(self) -> str:
        if self.backend is Backend.CPU:
            return "cpu"
        return f"{self.device_type or self.backend}:{'hidden' if self.index is None else self.index}"

    @property
    def torch_device(self) -> "torch.device":
        """The device as torch names it. For wgpu this registers the bridge.

        For a TPU, or a MIG slice that CUDA would not show, it sets the visibility mask.
        """
        return host.find().torch_device(self)


def torch_name(device: DeviceInfo) -> str:
    if device.backend is Backend.CPU:
        return "cpu"
    if device.index is None:
        raise ValueError(f"{device.name} has no torch device, because a visibility mask hides it")
    # A mask that shows one device makes it the first.
    device_type = device.device_type or TORCH_TYPES.get(device.backend, str(device.backend))
    return f"{device_type}:{0 if device.needs_mask else device.index}"


def is_mig_slice(device: DeviceInfo) -> bool:
    return (device.uuid or "").startswith("MIG-")


def identity(device: DeviceInfo) -> str:
    """What a claim is keyed by: the same in every process, whatever its mask."""
    return device.uuid or str(device)


@dataclass(frozen=True)
class TorchBuild:
    version: str | None = None
    backends: tuple[Backend, ...] = ()
    runtime: str | None = None
    archs: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Machine:
    """Everything that a decision depends on.

    >>> machine = Machine.current()
    >>> Machine.from_json(machine.to_json()) == machine
    True
    """

    torch: TorchBuild
    devices: tuple[DeviceInfo, ...]
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    notes: tuple[str, ...] = ()  # what discovery could not learn, and why

    @classmethod
    def current(cls) -> "Machine":
        """This machine, now."""
        return host.find().current_machine()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Machine":
        """Read a snapshot. Raises ValueError, naming the cause, if it is malformed, too large or too new."""
        fields = snapshot.read(text)
        devices = tuple(DeviceInfo(**device) for device in fields.devices)
        return cls(TorchBuild(**fields.torch), devices, fields.env, fields.notes)

    def to_json(self) -> str:
        """A snapshot, which `from_json` reads in every later release."""
        return snapshot.write(self)
