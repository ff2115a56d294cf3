"""The devices of a backend that only torch's own runtime can number."""

import contextlib
from typing import Any

_OWN_BACKENDS = ("cuda", "hip", "xpu", "mps", "tpu", "wgpu")


def _rocm() -> list[dict[str, Any]]:
    import torch

    devices = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card: Any = torch.cuda.get_device_properties(index)
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        # HIP counts RDNA's pairs of compute units, and RDNA 3 and later issue two operations at once.
        lanes = 64 if card.gcnArchName.startswith("gfx9") else 128 if card.gcnArchName.startswith("gfx10") else 256
        facts = {
            "index": index,
            "name": card.name,
            "arch": card.gcnArchName,
            "address": address,
            "uuid": f"{address}-{card.uuid}",  # Consumer cards all report the same UUID.
            "total_memory": card.total_memory,
            "multiprocessors": card.multi_processor_count,
            "threads_per_block": card.max_threads_per_block,
            "lanes": lanes * card.multi_processor_count,
            "kilohertz": card.clock_rate,
        }
        # An integrated GPU mostly uses system memory, which the driver's VRAM figures leave out.
        devices.append(facts | ({"kind": "integrated", "free_memory": None} if card.is_integrated else {}))
    return devices


def _xpu() -> list[dict[str, Any]]:
    import torch

    devices = []
    for index in range(torch.xpu.device_count()):
        card = torch.xpu.get_device_properties(index)
        try:
            free = torch.xpu.mem_get_info(index)[0]
        except RuntimeError:  # Not every card reports it.
            free = None
        has = {"float16": card.has_fp16, "bfloat16": card.has_bfloat16_conversions, "float64": card.has_fp64}
        devices.append(
            {
                "index": index,
                "name": card.name,
                "uuid": str(card.uuid),
                "product": card.device_id,
                "total_memory": card.total_memory,
                "free_memory": free,
                "multiprocessors": card.gpu_subslice_count,
                "threads_per_block": card.max_work_group_size,
                "dtypes": ["float32", *filter(has.get, has)],
            }
        )
    return devices


def _mps() -> list[dict[str, Any]]:
    import torch

    if not torch.backends.mps.is_available():
        return []
    facts = {"index": 0, "name": torch.backends.mps.get_name(), "kind": "integrated", "vendor": "apple"}
    try:  # Virtual machines say that MPS is available, and then cannot allocate.
        torch.ones(1024, device="mps").sum().item()
    except RuntimeError as error:
        return [facts | {"fault": str(error).splitlines()[0]}]
    return [facts | {"total_memory": torch.mps.recommended_max_memory()}]


def external_type() -> str | None:
    import torch

    accelerator = torch.accelerator.current_accelerator()
    if not accelerator or accelerator.type in _OWN_BACKENDS:
        return None
    return accelerator.type if hasattr(getattr(torch, accelerator.type, None), "is_available") else None


def _external() -> list[dict[str, Any]]:
    """torch asks only a few functions of a backend. Any other may be missing or may fail, and its fact is unknown."""
    import torch

    name = external_type()
    if not name or not (module := getattr(torch, name)).is_available():
        return []

    def ask(function: Any, *args: int) -> Any:
        with contextlib.suppress(Exception):
            return function(*args)
        return None

    def own(function: str, *args: int) -> Any:
        return ask(getattr(module, function, None), *args)

    halves = [str(dtype).removeprefix("torch.") for dtype in own("get_amp_supported_dtype") or ()]
    count, devices = own("device_count"), []
    for index in range(1 if count is None else count):
        card = own("get_device_properties", index)
        free, total = own("mem_get_info", index) or ask(torch.accelerator.get_memory_info, index) or (None, None)
        uuid = getattr(card, "uuid", None)
        devices.append(
            {
                "index": index,
                "device_type": name,
                "name": getattr(card, "name", None) or own("get_device_name", index) or name,
                "uuid": f"{name}-{uuid}" if uuid else None,
                "total_memory": total or getattr(card, "total_memory", None),
                "free_memory": free,
                "dtypes": ["float32", *(half for half in ("float16", "bfloat16") if half in halves)],
            }
        )
    return devices


def probe(backend: str) -> list[dict[str, Any]]:
    return {"rocm": _rocm, "xpu": _xpu, "mps": _mps, "external": _external}[backend]()
