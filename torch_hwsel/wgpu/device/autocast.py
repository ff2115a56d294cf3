"""Autocast, by the lists that torch documents for CUDA."""

from collections.abc import Callable
from typing import Any

import torch

from ... import _torch_private as private
from ..._torch_private import privateuse

_KEY = "AutocastPrivateUse1"
_LOWER = """addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear
    lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention _thnn_fused_gru_cell
    _thnn_fused_lstm_cell"""
_FULL = """acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log log10 log1p log2 log_softmax.int
    logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss
    nll_loss2d norm.Scalar norm.ScalarOpt_dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod
    prod.dim_int reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax.int softplus sum
    sum.dim_IntList tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
DTYPES = [torch.float16, torch.bfloat16]


def _is_eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float32, *DTYPES) and value.device.type == "wgpu"


def _lower(args: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype("wgpu")


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    dtypes = {value.dtype for value in args if _is_eligible(value)}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _casting(op: Any, choose: Callable[[tuple[Any, ...]], torch.dtype]) -> Callable[..., Any]:
    def cast(value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list):
            return [cast(each, dtype) for each in value]
        return value.to(dtype) if _is_eligible(value) else value

    @private.hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        dtype = choose(args)
        with privateuse.without_autocast():
            return op(*cast([*args], dtype), **kwargs)

    return run


def register(library: torch.library.Library, catch_all: torch.library.Library) -> None:
    catch_all.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, choose in ((_LOWER, _lower), (_FULL, lambda args: torch.float32), (_WIDEST, _widest)):
        for name, _, overload in (entry.partition(".") for entry in names.split()):
            if op := getattr(getattr(torch.ops.aten, name, None), overload or "default", None):  # torch drops old ones.
                library.impl(op, _casting(op, choose), _KEY)
