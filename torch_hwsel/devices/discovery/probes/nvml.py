"""Every NVIDIA GPU or MIG slice, masked or not, with its load. Any query may be unsupported."""

from collections.abc import Callable
from typing import Any

import pynvml

_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus, and needs a reset or a reboot",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
}
_faults: list[str] = []  # of the card in hand


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError as error:
        _faults.extend(filter(None, [_FAULTS.get(error.value)]))
        return None


def _slices(card: Any) -> list[Any]:
    """What CUDA can run on: the card itself, or under MIG its slices."""
    mode = _ask(pynvml.nvmlDeviceGetMigMode, card)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [card]
    places = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    found = [_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place) for place in places]
    return [handle for handle in found if handle is not None]


def _facts(handle: Any, card: Any, asker: int) -> dict[str, Any]:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    running = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, card)
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, card)
    # Under MPS, the server holds an exclusive card on behalf of any number of clients.
    others = [p for p in running or () if p.pid != asker and "mps-server" not in _process_name(p.pid)]
    return {
        "name": _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        "uuid": _ask(pynvml.nvmlDeviceGetUUID, handle),
        "arch": capability and "sm_{}{}".format(*capability),
        "total_memory": memory and memory.total,
        "free_memory": memory and memory.free,
        "utilization": rates and rates.gpu,
        "processes": None if running is None else len(others),
        "running": [[p.pid, p.usedGpuMemory] for p in others],
        "lists_asker": any(p.pid == asker for p in running or ()),
        "exclusive": None if mode is None else mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    }


def _process_name(pid: int) -> str:
    return str(_ask(pynvml.nvmlSystemGetProcessName, pid))


def probe(asker: str) -> dict[str, Any]:
    pynvml.nvmlInit()
    devices, unnamed_fault = [], None
    for index in range(pynvml.nvmlDeviceGetCount()):
        _faults.clear()
        card = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        parts = [] if card is None else [_facts(part, card, int(asker)) for part in _slices(card)]
        fault = next(iter(_faults), None)
        devices += [facts | {"fault": fault} for facts in parts]
        if fault and not any(facts["uuid"] for facts in parts):
            unnamed_fault = fault
    version = _ask(pynvml.nvmlSystemGetCudaDriverVersion_v2)
    return {
        "version": version and f"{version // 1000}.{version % 1000 // 10}",
        "devices": devices,
        "unnamed_fault": unnamed_fault,  # The card is too far gone to give its UUID.
    }
