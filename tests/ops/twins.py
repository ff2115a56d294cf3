"""Each op as plain torch spells it, and the comparison that the op tests share."""

import torch
import torch.nn.functional as F

import torch_hwsel as hw

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
TWINS = {
    "add": torch.add,
    "mul": torch.mul,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "matmul": torch.matmul,
    "linear": lambda *args, activation="none", **kwargs: ACTIVATIONS[activation](F.linear(*args, **kwargs)),
    "conv2d": lambda *args, activation="none", **kwargs: ACTIVATIONS[activation](F.conv2d(*args, **kwargs)),
}
# Relative to each value and to the largest one: a sum's error follows its terms, not its result.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def move(tensor, device):
    """To `device`, strides and all."""
    if tensor is None:
        return None
    flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    moved = flat.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return moved.conj() if tensor.is_conj() else moved


def assert_near(actual, exact, dtype=None, slack=1, floor=0.0):
    """`actual` is `exact`, a float64 result, to within `dtype`'s tolerance."""
    tolerance = TOLERANCE[dtype or actual.dtype] * slack
    exact = exact.detach().cpu()
    exact = torch.where(exact.to(actual.dtype).isinf(), exact.to(actual.dtype).double(), exact)
    finite = exact[exact.isfinite()]
    scale = max(finite.abs().max().item() if finite.numel() else 0, floor, torch.finfo(actual.dtype).tiny)
    torch.testing.assert_close(
        actual.detach().cpu().double(), exact, rtol=tolerance, atol=tolerance * scale, equal_nan=True
    )


def significant_strides(tensor):
    return [s for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n > 1 and tensor.numel()]


def _leaves(args, convert):
    return [convert(a).detach().requires_grad_() if isinstance(a, torch.Tensor) else a for a in args]


def check(name, place, *args, kernel=None, **kwargs):
    """Assert which kernel runs, and that dtype, values and gradients are the twin's."""
    assert hw.kernel_for(name, *args, **kwargs) == (kernel or place.kernel)
    ours, exact = _leaves(args, lambda t: t), _leaves(args, lambda t: t.cpu().double())
    actual, expected = getattr(torch.ops.hwsel, name)(*ours, **kwargs), TWINS[name](*exact, **kwargs)
    torchs = TWINS[name](*args, **kwargs)
    assert (actual.dtype, actual.device) == (torchs.dtype, torchs.device)
    tensors = [(a, b) for a, b in zip(ours, exact, strict=True) if isinstance(a, torch.Tensor)]
    coarsest = max((a.dtype for a, _ in tensors), key=TOLERANCE.get)
    assert_near(actual, expected, coarsest, floor=1)
    with torch.no_grad():
        assert_near(getattr(torch.ops.hwsel, name)(*args, **kwargs), expected, coarsest, floor=1)

    grad = torch.randn(actual.shape).to(actual.dtype)
    actual.backward(grad.to(actual.device))
    expected.backward(grad.double())
    for a, b in tensors:
        assert a.grad.dtype == a.dtype
        assert_near(a.grad, b.grad, coarsest, slack=4, floor=1)
    return actual, torchs
