"""Which dtypes a device computes in. They go by name, so that the policy needs no torch."""

import re

from .backend import BRIDGED, Backend

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_EXACT = ("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64")
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_NAMES = ("float16", "bfloat16", "float32", "float64", *FLOAT8, *_PARTS, *_EXACT)
_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "f16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "f32": "float32",
    "double": "float64",
    "fp64": "float64",
    "f64": "float64",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "cfloat": "complex64",
    "cdouble": "complex128",
}


def parse(dtype: object) -> str:
    """The canonical name of a `torch.dtype`, or of a name as people type it."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        raise ValueError(f"unknown dtype {dtype!r:.80}. Use one of {', '.join(_NAMES)}")
    return name


def native(backend: Backend, arch: str | None) -> tuple[str, ...]:
    """The floating-point types that hardware of this backend and architecture has."""
    chip = (arch or "").partition(":")[0]
    if backend is Backend.CUDA:
        number = int(found[1]) if (found := re.fullmatch(r"sm_(\d{2,3})[a-z]?", chip)) else 53
        newer = (("float16", 53), ("bfloat16", 80), ("float8_e4m3fn", 89), ("float8_e5m2", 89))
        return ("float32", "float64", *(name for name, since in newer if number >= since))
    if backend is Backend.ROCM:
        bfloat16 = ("bfloat16",) if re.match(r"gfx(908|90a|9[45].|1[12]..)$", chip) else ()
        float8 = FLOAT8[1::2] if re.match("gfx94", chip) else FLOAT8[::2] if re.match("gfx(95|12)", chip) else ()
        return ("float32", "float64", "float16", *bfloat16, *float8)
    return {
        Backend.CPU: ("float32", "float64"),
        Backend.TPU: ("float32", "bfloat16"),
        Backend.XPU: ("float32", "float16", "bfloat16"),
        Backend.MPS: ("float32", "float16", "bfloat16"),
    }.get(backend, ("float32",))


def computes(backend: Backend, natives: tuple[str, ...], dtype: str) -> bool:
    """Whether a device can compute in `dtype` at all, natively or not."""
    if backend in BRIDGED and (dtype in _PARTS or dtype in _EXACT[6:]):
        return False
    dtype = _PARTS.get(dtype, dtype)
    return backend is Backend.CPU or dtype in natives or dtype in ("float16", "bfloat16", *_EXACT)


def is_emulated(natives: tuple[str, ...], dtype: str | None) -> bool:
    return dtype is not None and dtype not in _EXACT and _PARTS.get(dtype, dtype) not in natives
