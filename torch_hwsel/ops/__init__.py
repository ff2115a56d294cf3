"""`torch.ops.hwsel`. Importing this package registers the ops, but for those of `torch_hwsel.eml`."""

from typing import Any

# Importing torch sets off the registration of our ops. That must come before any module here is half imported.
import torch  # noqa: F401

from .._dispatch import bridge, registry
from . import (  # noqa: F401
    activations,
    add,
    attention,
    batch_norm,
    conv2d,
    cross_entropy,
    decode_attention,
    expert_linear,
    few_rows,
    group_norm,
    layer_norm,
    linear,
    linear_cross_entropy,
    matmul,
    mul,
    packed_attention,
    sampling,
)


def kernel_for(name: str, *args: Any, **kwargs: Any) -> str:
    """Which kernel `torch.ops.hwsel.<name>(*args, **kwargs)` runs: "triton", "aten" or "wgsl".

    >>> import torch
    >>> kernel_for("relu", torch.ones(3, dtype=torch.int64))
    'aten'
    """
    public = sorted(known for known in registry.OPS if not known.startswith("_"))
    if name not in public:
        raise ValueError(f"kernel_for: there is no op {name!r}. The ops are {', '.join(public)}")
    call = registry.autocast(registry.OPS[name](*args, **kwargs))
    if call.uses_triton():
        return "triton"
    return "wgsl" if any(map(bridge.holds, call.tensors())) and bridge.runs_natively(call) else "aten"
