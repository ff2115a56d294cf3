"""Every NVIDIA GPU or MIG slice, masked or not, with its load and health. Any query may be unsupported."""

import ctypes
import re
from typing import Any

import pynvml

_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus, and needs a reset or a reboot",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
}
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_RECOVERY_ACTION = 230  # a field, whose constant older bindings lack
_RECOVERIES = {1: "a reset", 2: "a reboot", 4: "a reset", 6: "a reset", 7: "a reboot"}
_MOST_DISPLAY_BYTES = 1 << 30
_MOST_DESKTOP_BYTES, _MOST_IDLE_BYTES = 4 << 30, 200 << 20  # in use on an idle card, with a screen and without
_DESKTOPS = re.compile(r"(?i)(^|[/\\])(xorg|xwayland|gnome-|kwin|mutter|plasmashell|dwm\.exe)[^/\\]*$")
_errors: dict[str, Exception] = {}  # of the card in hand, by query, but for those that it does not support


def _ask(query: str, *args: Any) -> Any:
    """None if it fails, or if these bindings are older than it."""
    try:
        return getattr(pynvml, f"nvml{query}", lambda *args: None)(*args)
    except pynvml.NVMLError as error:
        if error.value not in _UNSUPPORTED:
            _errors[query] = error
    except pynvml.NVMLLibraryMismatchError:  # The driver is older than the query.
        pass
    except UnicodeDecodeError as error:  # A process may give itself any name.
        return error.object.decode(errors="replace")
    except Exception as error:  # One bad reading must hide no other.
        _errors[query] = error
    return None


def _slices(card: Any) -> list[Any]:
    """What CUDA can run on: the card itself, or under MIG its slices."""
    mode = _ask("DeviceGetMigMode", card)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [card]
    places = range(_ask("DeviceGetMaxMigDeviceCount", card) or 0)
    found = [_ask("DeviceGetMigDeviceHandleByIndex", card, place) for place in places]
    return [handle for handle in found if handle is not None]


def _computing(handle: Any) -> list[Any] | None:
    """The processes that compute there. None if the driver does not say."""
    running = _ask("DeviceGetComputeRunningProcesses", handle)
    if not running:
        return running
    drawing = {process.pid for process in _ask("DeviceGetGraphicsRunningProcesses", handle) or ()}
    clients = _ask("DeviceGetMPSComputeRunningProcesses", handle) or []

    def counts(process: Any) -> bool:
        name = str(_ask("SystemGetProcessName", process.pid))
        # A desktop's programs draw, and compute a little on the side. A simulator that draws is large, or is Python.
        is_small = (process.usedGpuMemory or 0) < _MOST_DISPLAY_BYTES and "python" not in name.lower()
        is_display = _DESKTOPS.search(name) or (process.pid in drawing and is_small)
        return not is_display and "mps-server" not in name  # That server only stands for its clients.

    listed = {process.pid for process in running}
    return [*filter(counts, running), *(client for client in clients if client.pid not in listed)]


def _unexplained_memory(handle: Any) -> int:
    """In a container the driver may leave out the processes of other containers, but their bytes still show."""
    memory = _ask("DeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)  # This form leaves out the driver's own.
    queries = (f"DeviceGet{kind}RunningProcesses" for kind in ("Compute", "Graphics"))
    listed = {process.pid: process.usedGpuMemory for query in queries for process in _ask(query, handle) or ()}
    if memory is None or None in listed.values():
        return 0
    allowed = _MOST_DESKTOP_BYTES if _ask("DeviceGetDisplayActive", handle) else _MOST_IDLE_BYTES
    return int(memory.used - sum(listed.values()) - allowed)


def _load_error() -> str | None:
    for query in ("DeviceGetMemoryInfo", "DeviceGetUtilizationRates", "DeviceGetComputeRunningProcesses"):
        if error := _errors.get(query):
            return f"nvml{query} failed: {error}"
    return None


def _defect(card: Any) -> str | None:
    """Errors that were corrected, or that a reset has dealt with, are none."""
    uncorrected = _ask(
        "DeviceGetTotalEccErrors", card, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    )
    *_, remap_is_pending, remap_has_failed = _ask("DeviceGetRemappedRows", card) or (0, 0)
    field = (_ask("DeviceGetFieldValues", card, [_RECOVERY_ACTION]) or [None])[0]
    recovery = field and field.nvmlReturn == pynvml.NVML_SUCCESS and _RECOVERIES.get(field.value.uiVal)
    signs = {
        f"{uncorrected} uncorrected ECC errors since its last reset": uncorrected,
        "a row remap is pending": remap_is_pending,
        "a row remap has failed": remap_has_failed,
        "a page retirement is pending": _ask("DeviceGetRetiredPagesPendingStatus", card),
        "a repair is pending": any(_ask("DeviceGetRepairStatus", card) or ()),
        "its SRAM has had too many uncorrected ECC errors": _sram_is_worn(card),
        f"the driver asks for {recovery}": recovery,
    }
    return ", and ".join(sign for sign, is_there in signs.items() if is_there) or None


def _sram_is_worn(card: Any) -> bool:
    if not hasattr(pynvml, "c_nvmlEccSramErrorStatus_v1_t"):
        return False
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    _ask("DeviceGetSramEccErrorStatus", card, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


def _whole(card: Any) -> dict[str, Any]:
    """What the slices of a card share."""
    capability, mode = _ask("DeviceGetCudaComputeCapability", card), _ask("DeviceGetComputeMode", card)
    milliwatts, most = _ask("DeviceGetPowerUsage", card), _ask("DeviceGetEnforcedPowerLimit", card)
    return {
        "arch": capability and "sm_{}{}".format(*capability),
        "exclusive": None if mode is None else mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        "temperature": _ask("DeviceGetTemperature", card, pynvml.NVML_TEMPERATURE_GPU),
        "power": milliwatts and milliwatts / 1000,
        "power_limit": most and most / 1000,
        "defect": _defect(card),
    }


def _facts(handle: Any, is_slice: bool, asker: int) -> dict[str, Any]:
    memory, running = _ask("DeviceGetMemoryInfo", handle), _computing(handle)
    rates = None if is_slice else _ask("DeviceGetUtilizationRates", handle)  # NVML has none for a slice.
    others = [process for process in running or () if process.pid != asker]
    load_error = _load_error()
    return {
        "name": _ask("DeviceGetName", handle) or "NVIDIA GPU",
        "uuid": _ask("DeviceGetUUID", handle),
        "total_memory": memory and memory.total,
        "free_memory": memory and memory.free,
        "utilization": rates and rates.gpu,
        "processes": None if running is None else len(others),
        "unexplained_memory": 0 if others or running is None else _unexplained_memory(handle),
        "numa_node": None if is_slice else _ask("DeviceGetNumaNodeId", handle),
        "load_error": load_error,
        "running": [[process.pid, process.usedGpuMemory] for process in running or ()],
        "lists_asker": len(others) < len(running or ()),
    }


def probe(asker: str) -> dict[str, Any]:
    pynvml.nvmlInit()
    devices, unnamed_fault = [], None
    for index in range(pynvml.nvmlDeviceGetCount()):
        _errors.clear()
        parts = []
        if (card := _ask("DeviceGetHandleByIndex", index)) is not None:
            parts = [_facts(part, part is not card, int(asker)) for part in _slices(card)]
        # A lost card fails the queries above. Those of `_whole` are left out, since some fail so on sound cards.
        fault = next(filter(None, (_FAULTS.get(getattr(error, "value", None)) for error in _errors.values())), None)
        shared = _whole(card) if parts else {}
        devices += [facts | shared | {"fault": fault} for facts in parts]
        if fault and not any(facts["uuid"] for facts in parts):
            unnamed_fault = fault
    version = _ask("SystemGetCudaDriverVersion_v2")
    return {
        "version": version and f"{version // 1000}.{version % 1000 // 10}",
        "devices": devices,
        "unnamed_fault": unnamed_fault,  # The card is too far gone to give its UUID.
    }
