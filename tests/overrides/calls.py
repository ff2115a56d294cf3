"""A call for each override, as a program makes it: full-sized on a GPU, and tiny for the interpreter."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .efficient_on_cpu import OP, attend


class Call(NamedTuple):
    op: str  # the override that must take it, as the `taken` fixture names it
    function: Callable[..., torch.Tensor]
    small: list[tuple[int, ...]]  # the shapes of the tensors that get gradients
    large: list[tuple[int, ...]]
    others: Callable[..., list[torch.Tensor]] = lambda *tensors: []  # the arguments that get none
    dtype: torch.dtype = torch.float32

    def arguments(self, device):
        shapes = self.small if device.type == "cpu" else self.large
        tensors = [torch.randn(shape, device=device, dtype=self.dtype).requires_grad_() for shape in shapes]
        return tensors + self.others(*tensors)


def left_padding(q, k, *rest):
    """True where a query sees a key. The first three queries see none."""
    keys = torch.arange(k.shape[2], device=q.device)
    return [(keys <= torch.arange(q.shape[2], device=q.device)[:, None]) & (keys >= 3)]


def lowest_float_mask(*tensors):
    return [torch.where(left_padding(*tensors)[0], 0.0, torch.finfo().min)]


def labels(logits):
    shape, classes = (logits.shape[0], *logits.shape[2:]), logits.shape[1]
    target = torch.randint(classes, shape, device=logits.device)
    return [target.masked_fill(torch.rand(shape, device=logits.device) < 0.2, -100)]


def grouped(*tensors, **options):
    return F.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)


def batch_norm(x, weight, bias, mean, variance):
    return F.batch_norm(x, mean, variance, weight, bias, True, 0.3)


def running_statistics(x, weight, bias):
    return [torch.zeros_like(weight), torch.ones_like(weight)]


# The values are narrower than the keys, since the CPU too then gives grouped heads to the math backend.
GROUPED = [(1, 2, 33, 16), (1, 1, 35, 16), (1, 1, 35, 8)], [(4, 12, 512, 64), (4, 4, 512, 64), (4, 4, 512, 64)]
HEADS = [(1, 2, 33, 16), (1, 2, 35, 16), (1, 2, 35, 16)], [(4, 12, 500, 64), (4, 12, 515, 64), (4, 12, 515, 64)]
CALLS = {
    "linear": Call("addmm", F.linear, [(9, 20), (12, 20), (12,)], [(4096, 1024), (1536, 1024), (1536,)]),
    "gram": Call("mm", lambda x: x @ x.T, [(12, 70)], [(2048, 2048)]),
    "baddbmm": Call(
        "baddbmm",
        lambda *tensors: torch.baddbmm(*tensors, alpha=0.5),
        [(2, 1, 6), (2, 5, 9), (2, 9, 6)],
        [(8, 1, 768), (8, 1024, 768), (8, 768, 768)],
    ),
    "odd product": Call("mm", F.linear, [(9, 16), (11, 16)], [(2048, 1024), (8193, 1024)], dtype=torch.float16),
    "causal attention with dropout": Call(OP, lambda *tensors: attend(*tensors, None, 0.2, True), *HEADS),
    "attention, left-padded": Call(OP, attend, *HEADS, lowest_float_mask),
    "attention, bool mask": Call(OP, attend, *HEADS, left_padding),
    "attention, learnt mask": Call(OP, attend, [*HEADS[0], (1, 2, 33, 35)], [*HEADS[1], (1, 12, 500, 515)]),
    "grouped heads": Call("scaled_dot_product_attention", lambda *t: grouped(*t, is_causal=True), *GROUPED),
    "grouped heads, left-padded": Call("scaled_dot_product_attention", grouped, *GROUPED, lowest_float_mask),
    "layer norm": Call(
        "layer_norm",
        lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine),
        [(6, 24), (24,), (24,)],
        [(16384, 768), (768,), (768,)],
    ),
    "group norm": Call(
        "group_norm",
        lambda x, *affine: F.group_norm(x, 2, *affine),
        [(2, 4, 5, 6), (4,), (4,)],
        [(64, 64, 64, 64), (64,), (64,)],
    ),
    "batch norm": Call(
        "batch_norm", batch_norm, [(3, 2, 5, 6), (2,), (2,)], [(48, 64, 56, 56), (64,), (64,)], running_statistics
    ),
    "loss": Call("cross_entropy_loss", F.cross_entropy, [(7, 33)], [(1024, 50257)], labels),
    "smoothed loss for each pixel": Call(
        "cross_entropy_loss",
        lambda *args: F.cross_entropy(*args, reduction="none", label_smoothing=0.1),
        [(2, 5, 3, 4)],
        [(16, 40, 256, 256)],
        labels,
    ),
    "depthwise": Call(
        "convolution",
        lambda x, *weights: F.conv2d(x, *weights, padding="same", groups=x.shape[1]),
        [(1, 2, 6, 7), (2, 1, 3, 3), (2,)],
        [(16, 96, 56, 56), (96, 1, 5, 5), (96,)],
    ),
}
