"""`torch.ops.hwsel`. Importing this package registers the ops."""

import inspect
from typing import Any

import torch

from . import conv, eml, linear, matmul, pointwise  # noqa: F401
from .op import OPS


def kernel_for(name: str, *args: Any, **kwargs: Any) -> str:
    """Which kernel `torch.ops.hwsel.<name>(*args, **kwargs)` runs: "triton", "aten" or "wgsl".

    >>> kernel_for("relu", torch.ones(3, dtype=torch.int64))
    'aten'
    """
    public = sorted(known for known in OPS if not known.startswith("_"))
    if name not in public:
        raise ValueError(f"kernel_for: there is no op {name!r}. The ops are {', '.join(public)}")
    op = OPS[name]
    bound = inspect.signature(op.twin).bind(*args, **kwargs)
    bound.apply_defaults()
    pairs = ("stride", "padding", "dilation")  # the dispatcher turns an int into a list for these
    full = op.autocast(tuple([v] if k in pairs and isinstance(v, int) else v for k, v in bound.arguments.items()))
    if op.uses_triton(*full):
        return "triton"
    tensors = [a for a in full if isinstance(a, torch.Tensor)]
    if any(t.device.type == "wgpu" for t in tensors):
        from ..wgpu.dispatch import runs_natively

        return "wgsl" if runs_natively(op.twin, *full) else "aten"
    return "aten"
