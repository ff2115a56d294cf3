"""Every use of private or experimental torch API by the bridge. tests/test_private_api.py pins them."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

_c: Any = torch._C
OpOverload = Any

_EXTERNAL_DEVICE = 12  # DLPack's kDLExtDev, which torch reads as the outside backend
_DLPACK_CODES = {torch.bool: 6, torch.bfloat16: 4, torch.uint8: 1}


class _Managed(ctypes.Structure):
    """DLPack's DLManagedTensor."""

    _fields_ = (
        ("address", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("index", ctypes.c_int32),
        ("rank", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p), ("strides", ctypes.c_void_p), ("offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p),
    )  # fmt: skip


# One record serves every tensor, and lasts for good: torch looks for its deleter as each one dies.
_lock = threading.RLock()
_shape, _strides = (ctypes.c_int64 * 64)(), (ctypes.c_int64 * 64)()
_record = _Managed(
    device_type=_EXTERNAL_DEVICE, lanes=1, shape=ctypes.addressof(_shape), strides=ctypes.addressof(_strides)
)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_record))
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def tensor_at(
    address: int, index: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """A plain tensor on `wgpu:index`. Its address is a label, which nothing may read through."""
    # The engine has a thread for device 0 alone, and for none if a backward ran before registration.
    # On the calling thread it needs neither. The switch is per thread, so each one sets it here.
    _c._set_multithreading_enabled(False)
    plain = dtype in _DLPACK_CODES or (dtype.is_signed and (dtype.itemsize > 1 or dtype == torch.int8))
    code = _DLPACK_CODES.get(dtype, 5 if dtype.is_complex else 2 if dtype.is_floating_point else 0) if plain else 0
    with _lock:
        rank = len(shape)
        _shape[:rank], _strides[:rank] = [*shape], [*strides]
        _record.address, _record.index, _record.rank = address, index, rank
        _record.code, _record.bits = code, 8 * dtype.itemsize
        tensor: torch.Tensor = _c._from_dlpack(_capsule(ctypes.addressof(_record), b"dltensor", None))
    return tensor if plain else tensor.view(dtype)


def slot_owner() -> str | None:
    name: str = _c._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def claim_slot(module: object) -> None:
    from torch.utils import backend_registration

    backend_registration._setup_privateuseone_for_python_backend("wgpu", module)


def before_printing(convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Pass every tensor through `convert` before torch formats its values."""
    formatting: Any = torch._tensor_str
    original = formatting._tensor_str
    formatting._tensor_str = lambda tensor, indent: original(convert(tensor), indent)


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    import torch._decomp

    return dict(torch._decomp.decomposition_table)


def schema(op: OpOverload) -> Any:
    return op._schema


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    from torch.utils import _pytree

    return _pytree.tree_map(function, tree)
