"""The ops as users call them: at torch's default switches, in NCHW, with the backward, at sizes not tuned on."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F

import torch_hwsel as hw

from . import models
from .conftest import relative_error
from .test_layers import with_backward
from .test_ops import both_dtypes, hwsel, label, randn
from .test_training import built

# Input channels, output channels, image side, kernel side, stride and groups, at batch 32.
CONVOLUTIONS = [(3, 64, 224, 7, 2, 1), (96, 96, 40, 3, 1, 1), (320, 320, 32, 3, 1, 1), (512, 128, 28, 1, 1, 1)]
CONVOLUTIONS += [(192, 192, 28, 7, 1, 192)]
OTHERS = {
    "strided": (160, 224, 44, 3, 2, 1),
    "strided 1x1": (384, 768, 30, 1, 2, 1),
    "patches": (3, 768, 224, 16, 16, 1),
    "strided depthwise": (144, 144, 56, 3, 2, 144),
    "32 groups": (256, 256, 28, 3, 1, 32),
}
LINEARS = [(256, 512, 512), (200000, 128, 128), (3000, 1536, 384), (4096, 11008, 4096)]
_seeded = random.Random(0)
LARGE = [tuple(64 * _seeded.randint(32, 160) for _ in "mnk") for _ in range(8)]
GELU = [(64 * _seeded.randint(32, 160), *(64 * _seeded.randint(12, 96) for _ in "nk")) for _ in range(10)]
MISALIGNED = [tuple(8 + 16 * _seeded.randint(64, 512) for _ in "mnk") for _ in range(7)] + [(8, 5128, 3592)]
AUTOTUNED = [*GELU[:4], (8192, 3072, 768)]  # the last is GPT-2's. torch.compile takes 20 s for each


@pytest.fixture
def race_layer(race):
    def run(case, ours, eager, tensors):
        torch.backends.cudnn.benchmark, torch.backends.cudnn.conv.fp32_precision = False, "tf32"
        args, peer = [torch.randn_like(eager(*tensors)), *tensors], with_backward(eager)
        exact = peer(*(t.double() for t in args))
        # A relu that rounding flips moves the gradients, so the limit follows torch's own error.
        error = relative_error(peer(*args), exact)
        race(
            "layers at torch's defaults, forward and backward",
            case,
            with_backward(ours),
            {"eager": peer},
            args,
            exact=exact,
            within=2 * error + 1e-6,
            rounds=5,
        )

    return run


def convolution(layer, dtype, cuda):
    """Ours, torch's, and the arguments."""
    inputs, outputs, side, taps, stride, groups = layer
    x, weight, bias = randn(cuda, dtype, (32, inputs, side, side), (outputs, inputs // groups, taps, taps), outputs)
    settings = stride, ((taps - 1) // 2 if stride < 16 else 0), 1, groups
    assert hw.kernel_for("conv2d", x, weight, bias, *settings) == "triton"
    return (
        lambda *tensors: hwsel.conv2d(*tensors, *settings, "relu"),
        lambda *tensors: F.relu(F.conv2d(*tensors, *settings)),
        [x, weight / weight[0].numel() ** 0.5, bias],
    )


@both_dtypes
@pytest.mark.parametrize("layer", CONVOLUTIONS, ids=label)
def test_convolution(layer, dtype, cuda, race_layer):
    race_layer(label("depthwise" if layer[-1] > 1 else "conv", dtype, layer[:4]), *convolution(layer, dtype, cuda))


@both_dtypes
@pytest.mark.parametrize("case", OTHERS)
def test_other_convolution(case, dtype, cuda, race_layer):
    race_layer(label(case, dtype, OTHERS[case][:4]), *convolution(OTHERS[case], dtype, cuda))


@both_dtypes
@pytest.mark.parametrize("shape", LINEARS, ids=label)
def test_linear(shape, dtype, cuda, race_layer):
    m, n, k = shape
    x, weight, bias = randn(cuda, dtype, (m, k), (n, k), n)
    assert hw.kernel_for("linear", x, weight, bias) == "triton"
    race_layer(
        label("linear", dtype, shape),
        lambda *tensors: hwsel.linear(*tensors, "gelu"),
        lambda *tensors: F.gelu(F.linear(*tensors)),
        [x, weight / k**0.5, bias],
    )


@pytest.mark.parametrize("shape", LARGE + MISALIGNED, ids=label)
def test_large_bfloat16_matmul(shape, cuda, race):
    m, n, k = shape
    a, b = randn(cuda, torch.bfloat16, (m, k), (k, n))
    assert hw.kernel_for("matmul", a, b) == "triton"
    group = "bfloat16 matmul, " + ("seeded shapes" if shape in LARGE else "sides that are odd multiples of 8")
    race(
        group,
        label(shape),
        hwsel.matmul,
        {"cuBLAS": torch.matmul},
        [a, b],
        exact=a.double() @ b.double(),
        within=4e-3,
        work={"flops": 2 * m * n * k},
    )


def linear_gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


@pytest.mark.parametrize("shape", AUTOTUNED + GELU[4:], ids=label)
def test_linear_gelu(shape, cuda, race):
    m, n, k = shape
    x, weight, bias = randn(cuda, torch.bfloat16, (m, k), (n, k), n)
    args = [x, weight / k**0.5, bias]
    assert hw.kernel_for("linear", *args, "gelu") == "triton"
    peers = {
        "eager": linear_gelu,
        "cuBLASLt": lambda x, weight, bias: torch._addmm_activation(bias, x, weight.T, use_gelu=True),
    }
    if shape in AUTOTUNED:
        peers["max-autotune"] = torch.compile(linear_gelu, dynamic=False, mode="max-autotune-no-cudagraphs")
    race(
        "bfloat16 linear + bias + gelu, seeded shapes",
        label(shape),
        lambda *args: hwsel.linear(*args, "gelu"),
        peers,
        args,
        exact=linear_gelu(*(t.double() for t in args)),
        within=4e-3,
        work={"flops": 2 * m * n * k},
    )


def test_resnet50_from_our_layers(cuda, race):
    job = built(models.resnet50, cuda)
    ours = copy.deepcopy(job.model)
    for layer in ours.modules():
        if type(layer) in (torch.nn.Conv2d, torch.nn.Linear):
            layer.__class__, layer.activation = getattr(hw.nn, type(layer).__name__), "none"
    assert job.loss(ours, *job.batch).item() == pytest.approx(job.loss(job.model, *job.batch).item(), rel=1e-2)
    steps = [models.stepper(model, job.loss) for model in (ours, job.model)]
    race(
        "training step from hw.nn",
        "ResNet-50, batch 64",
        lambda: steps[0](*job.batch),
        {"torch": lambda: steps[1](*job.batch)},
        replay=False,
        rounds=7,
    )
