"""torch's switches of precision, read more quickly than its public properties allow."""

from typing import Any

import torch

_c: Any = torch._C
cudnn_is_deterministic = _c._get_cudnn_deterministic


def matmul_precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`, which the older switches also set, read quickly."""
    return str(_c._get_fp32_precision_getter("cuda", "matmul"))


def precision_switches() -> tuple[str, str, bool]:
    """All that `matmul_precision` and `conv_allows_tf32` read."""
    precision = _c._get_fp32_precision_getter
    return precision("cuda", "matmul"), precision("cuda", "conv"), _c._get_cudnn_enabled()


def matmul_allows_tf32() -> bool:
    return matmul_precision() == "tf32"


def conv_allows_tf32() -> bool:
    if not torch.backends.cudnn.enabled:
        return matmul_allows_tf32()
    return bool(_c._get_fp32_precision_getter("cuda", "conv") == "tf32")
