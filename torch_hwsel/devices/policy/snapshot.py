"""A machine's JSON form: reading checks it, and gives the fields of the classes in `machine`."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .backend import Backend

FORMAT = 1
MOST_BYTES = 1 << 20


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30 and math.isfinite(value)


_Check = tuple[Callable[[Any], bool], str, Callable[[Any], Any]]
_TEXT: _Check = (_is_text, "text", str)
_COUNT: _Check = (lambda v: _is_amount(v) and v == int(v), "a whole number, 0 or more", int)
_AMOUNT: _Check = (_is_amount, "a number, 0 or more", lambda v: v)
_TEXTS: _Check = (lambda v: isinstance(v, list) and all(map(_is_text, v)), "a list of text", tuple)
_OBJECT: _Check = (lambda v: isinstance(v, dict), "an object", dict)

_BUILD = {
    "version": _TEXT,
    "runtime": _TEXT,
    "archs": _TEXTS,
    "backends": (*_TEXTS[:2], lambda names: tuple(map(Backend.parse, names))),
}
_DEVICE: dict[str, _Check] = {
    **dict.fromkeys(("name", "uuid", "vendor", "arch", "driver", "fault", "load_error", "defect"), _TEXT),
    **dict.fromkeys(
        ("index", "total_memory", "free_memory", "processes", "claims", "waiters", "promised_memory"), _COUNT
    ),
    **dict.fromkeys(("threads_per_block", "multiprocessors", "cores"), _COUNT),
    **dict.fromkeys(("utilization", "peak_flops", "temperature", "power", "power_limit"), _AMOUNT),
    **dict.fromkeys(("dtypes", "vector_instructions"), _TEXTS),
    "backend": (_is_text, "text", Backend.parse),
    "device_type": (lambda v: _is_text(v) and v.isidentifier(), "a name of torch's, such as npu", str),
    "kind": (lambda v: v in ("discrete", "integrated", "software"), "discrete, integrated or software", str),
    **dict.fromkeys(("exclusive", "needs_mask"), (lambda v: isinstance(v, bool), "true or false", bool)),
}
_TOP: dict[str, _Check] = {
    "format": _COUNT,
    "torch": _OBJECT,
    "env": _OBJECT,
    "notes": _TEXTS,
    "devices": (lambda v: isinstance(v, list), "a list", list),
}


def _fields(source: Any, where: str, checks: dict[str, _Check], required: tuple[str, ...] = ()) -> dict[str, Any]:
    """The known keys of the object `source` that have a value."""
    if not isinstance(source, dict):
        raise ValueError(f"{where} must be an object, not {source!r:.40}")
    fields = {}
    for key, (is_valid, expected, convert) in checks.items():
        if (value := source.get(key)) is not None:
            if not is_valid(value):
                raise ValueError(f"{where}.{key} must be {expected}, not {value!r:.40}")
            fields[key] = convert(value)
        elif key in required:
            raise ValueError(f"{where} has no {key!r}")
    return fields


def read_device(source: Any, where: str) -> dict[str, Any]:
    return {"index": None} | _fields(source, where, _DEVICE, ("backend", "name"))


class Fields(NamedTuple):
    torch: dict[str, Any]
    devices: list[dict[str, Any]]
    env: dict[str, str]
    notes: tuple[str, ...]


def read(text: str | bytes) -> Fields:
    if len(text) > MOST_BYTES:
        raise ValueError(f"the snapshot is larger than the limit of {MOST_BYTES} bytes")
    try:
        # As bytes, which json lets start with a byte order mark.
        source = json.loads(text.encode(errors="surrogatepass") if isinstance(text, str) else text)
    except RecursionError:
        raise ValueError("the snapshot is nested too deeply to be one") from None
    except ValueError as error:
        raise ValueError(f"the snapshot is not JSON: {error}") from None
    version = _fields(source, "snapshot", {"format": _COUNT}, ("format",))["format"]
    if version != FORMAT:
        advice = ": upgrade torch-hwsel" if version > FORMAT else ""
        raise ValueError(f"the snapshot has format {version}, and this torch-hwsel reads format {FORMAT}{advice}")
    top = _fields(source, "snapshot", _TOP, ("torch", "devices"))
    devices = [read_device(entry, f"devices[{i}]") for i, entry in enumerate(top["devices"])]
    taken = {(device["backend"], device["index"]) for device in devices}
    next_index = dict.fromkeys(Backend, 0)
    for device, entry in zip(devices, top["devices"], strict=True):
        if "index" not in entry:  # It is unknown, which is not hidden, so take the first free ordinal.
            backend = device["backend"]
            while (backend, next_index[backend]) in taken:
                next_index[backend] += 1
            device["index"] = next_index[backend]
            next_index[backend] += 1
    build, env = _fields(top["torch"], "torch", _BUILD), top.get("env", {})
    return Fields(build, devices, _fields(env, "env", dict.fromkeys(env, _TEXT)), top.get("notes", ()))


def device_fields(device: Any) -> dict[str, Any]:
    """Of a `DeviceInfo`."""
    fields = dataclasses.asdict(device) | {"backend": str(device.backend)}
    return {key: value for key, value in fields.items() if value is not None or key == "index"}


def write(machine: Any) -> str:
    snapshot = {
        "format": FORMAT,
        "torch": dataclasses.asdict(machine.torch),
        "env": dict(machine.env),
        "devices": [device_fields(device) for device in machine.devices],
        "notes": machine.notes,
    }
    return json.dumps(snapshot, indent=2, default=str)
