"""Each op beside torch, and beside FlagGems where that is installed."""

import functools
import importlib.util

import pytest
import torch
import torch.nn.functional as F

import torch_hwsel as hw

hwsel = torch.ops.hwsel
WITHIN = {torch.float32: 2e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}
FIVE = [(2048, 2048, 2048), (4096, 4096, 4096), (8192, 8192, 8192), (8192, 3072, 768), (8192, 768, 3072)]
AWKWARD = [
    *[(1, m, 4096, 4096) for m in (1, 16, 128)],
    (32, 512, 512, 512),
    (96, 1024, 1024, 64),
    (96, 1024, 64, 1024),
    (1, 1000, 1000, 1000),
    (1, 1023, 1025, 1027),
    (1, 4097, 4095, 4099),
    (1, 2048, 50257, 768),
    (1, 3856, 1232, 6064),
    (1, 96, 160, 50000),
]
UNEVEN = [
    ("plain", 4096, 768, 768),
    ("plain", 5000, 640, 384),
    ("plain", 200000, 128, 128),
    ("plain", 90000, 160, 640),
    ("plain", 200704, 384, 96),
    ("weight gradient", 768, 768, 4096),
    ("weight gradient", 320, 1280, 30000),
    ("weight gradient", 192, 768, 50176),
    ("weight gradient", 128, 128, 200000),
]
LAYERS = [(64, 64, 56, 3), (128, 128, 28, 3), (256, 256, 14, 3), (64, 256, 56, 1), (1024, 256, 14, 1)]
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def label(*parts):
    return " ".join("x".join(map(str, p)) if isinstance(p, tuple) else str(p).removeprefix("torch.") for p in parts)


def flag_gems(name, device):
    if device.type != "cuda" or not importlib.util.find_spec("flag_gems"):
        return {}
    return {"FlagGems": getattr(importlib.import_module("flag_gems"), name)}


def randn(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def doubles(args):
    return [(a if a.is_cuda else a.cpu()).double() for a in args]


@pytest.fixture
def race_op(race, kernel):
    def run(name, group, case, peers, args, kwargs=None, *, flops=None, **options):
        ours = functools.partial(getattr(hwsel, name), **kwargs) if kwargs else getattr(hwsel, name)
        assert hw.kernel_for(name, *args, **kwargs or {}) == kernel
        exact = next(iter(peers.values()))(*doubles(args))
        moved = sum(a.nbytes for a in args) + exact.numel() * args[0].itemsize
        # A matmul has a share of the limit only where its tensor-core work is known.
        work = {"bytes": moved, "flops": flops or 0} if flops or name not in ("matmul", "linear", "conv2d") else None
        options.setdefault("within", WITHIN[args[0].dtype])
        race(group, case, ours, peers, args, exact=exact, work=work, **options)

    return run


@both_dtypes
@pytest.mark.parametrize("name", ["add", "mul", "relu", "sigmoid", "tanh"])
def test_pointwise(name, dtype, device, race_op):
    side = 4096 if device.type == "cpu" else 8192
    args = randn(device, dtype, *[(side, side)] * (2 if name in ("add", "mul") else 1))
    peers = {"ATen": getattr(torch, name), **flag_gems(name, device)}
    race_op(name, "contiguous pointwise", label(name, dtype, (side, side)), peers, args)


@both_dtypes
@pytest.mark.parametrize("form", ["transposed", "row"])
def test_strided_add(form, dtype, cuda, race_op):
    a, b = randn(cuda, dtype, (8192, 8192), (8192, 8192))
    peers = {"ATen": torch.add, **flag_gems("add", cuda)}
    race_op("add", "strided add", label(form, dtype, (8192, 8192)), peers, [a, b.T if form == "transposed" else b[0]])


def test_host_time(device, race, kernel):
    a, b = randn(device, torch.float32, (64,), (64,))
    assert hw.kernel_for("add", a, b) == kernel
    exact = torch.add(*doubles([a, b]))
    race(
        "host time",
        "add of 64 elements",
        hwsel.add,
        {"ATen": torch.add},
        [a, b],
        exact=exact,
        within=1e-7,
        replay=False,
    )


@pytest.mark.parametrize("shape", FIVE, ids=label)
def test_bfloat16_matmul(shape, cuda, race_op):
    m, n, k = shape
    peers = {"cuBLAS": torch.matmul, **flag_gems("mm", cuda)}
    args = randn(cuda, torch.bfloat16, (m, k), (k, n))
    race_op("matmul", "bfloat16 matmul", label(shape), peers, args, flops=2 * m * n * k)


@pytest.mark.parametrize("shape", AWKWARD, ids=label)
def test_awkward_matmul(shape, cuda, race_op):
    count, m, n, k = shape
    args = [t.squeeze(0) for t in randn(cuda, torch.bfloat16, (count, m, k), (count, k, n))]
    group, case = "bfloat16 matmul: skinny, batched, odd", label(shape[count == 1 :])
    race_op("matmul", group, case, {"cuBLAS": torch.matmul}, args, flops=2 * count * m * n * k)


def tf32_matmul(a, b):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        return a @ b
    finally:
        torch.backends.cuda.matmul.fp32_precision = "ieee"


@pytest.mark.parametrize("side", [1024, 2048, 4096, 8192])
def test_float32_matmul(side, device, race_op):
    if device.type == "cpu" and side > 1024:
        pytest.skip("a GPU workload")
    peers = {"cuBLAS": torch.matmul, "TF32": tf32_matmul} if device.type == "cuda" else {"ATen": torch.matmul}
    args = randn(device, torch.float32, (side, side), (side, side))
    race_op("matmul", "float32 matmul", label((side,) * 3), peers, args, flops=6 * side**3)


@pytest.mark.parametrize("shape", UNEVEN, ids=label)
def test_uneven_float32_matmul(shape, cuda, race):
    """Through torch's own op, so a matmul that accelerate leaves to cuBLAS ties."""
    form, m, n, k = shape
    a, b = randn(cuda, torch.float32, (k, m) if form == "weight gradient" else (m, k), (k, n))
    matmul = (lambda a, b: a.T @ b) if form == "weight gradient" else torch.mm
    race(
        "float32 matmuls with accelerate: mid-sized, narrow, long",
        label(form, (m, n, k)),
        matmul,
        {"cuBLAS": matmul},
        [a, b],
        under={"hwsel": hw.accelerate},
        exact=matmul(*doubles([a, b])),
        within=2e-6,
        rounds=5,
    )


@pytest.mark.parametrize("data", ["all positive", "scaled rows", "opposed 2^12", "opposed 2^40"])
def test_float32_matmul_on_hard_data(data, cuda, race_op):
    a, b = randn(cuda, torch.float32, (4096, 4096), (4096, 4096))
    if data == "all positive":
        a, b = a.abs(), b.abs()
    elif data == "scaled rows":
        a = a * torch.logspace(-30, 30, 4096, device=cuda)[:, None]
    else:
        reach = int(data.partition("^")[2])
        scale = 2.0 ** torch.randint(-reach, reach + 1, (4096,), device=cuda)
        a, b = a * scale, b / scale[:, None]
    race_op("matmul", "float32 matmul on hard data, 4096x4096x4096", data, {"cuBLAS": torch.matmul}, [a, b], rounds=3)


@pytest.mark.parametrize("layer", LAYERS, ids=label)
def test_conv_relu(layer, cuda, race_op):
    inputs, outputs, side, taps = layer
    *images, bias = randn(cuda, torch.float16, (128, inputs, side, side), (outputs, inputs, taps, taps), (outputs,))
    pad = taps // 2
    peers = {
        "eager": lambda x, w, b: F.relu(F.conv2d(x, w, b, padding=pad)),
        "cuDNN fused": lambda x, w, b: torch.cudnn_convolution_relu(x, w, b, (1, 1), (pad, pad), (1, 1), 1),
    }
    race_op(
        "conv2d",
        "float16 channels-last conv + bias + relu",
        label(layer),
        peers,
        [*(t.to(memory_format=torch.channels_last) for t in images), bias],
        {"padding": pad, "activation": "relu"},
        flops=2 * 128 * side**2 * inputs * outputs * taps**2,
    )


@pytest.mark.parametrize("case", ["linear", "conv2d NCHW", "conv2d depthwise"])
def test_float32_layers(case, device, race_op):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    name, shapes, kwargs = {
        "linear": ("linear", [(1024, 1024), (1024, 1024), (1024,)], {}),
        "conv2d NCHW": ("conv2d", [(32, 128, 28, 28), (128, 128, 3, 3), (128,)], {"padding": 1}),
        "conv2d depthwise": ("conv2d", [(32, 128, 28, 28), (128, 1, 3, 3), (128,)], {"padding": 1, "groups": 128}),
    }[case]
    peers = {"eager": lambda *args: F.relu(getattr(F, name)(*args, **kwargs))}
    args = randn(device, torch.float32, *shapes)
    race_op(name, "float32 layer + bias + relu", case, peers, args, kwargs | {"activation": "relu"})
