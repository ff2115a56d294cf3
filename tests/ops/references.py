"""Each op as plain torch spells it, and the comparison that the op tests share."""

import contextlib

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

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
REFERENCES = {
    "add": torch.add,
    "mul": torch.mul,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "matmul": torch.matmul,
    "linear": lambda *args, activation="none", **kwargs: ACTIVATIONS[activation](F.linear(*args, **kwargs)),
    "conv2d": lambda *args, activation="none", **kwargs: ACTIVATIONS[activation](F.conv2d(*args, **kwargs)),
    "linear_cross_entropy": lambda *args, **kwargs: in_two_steps(*args, **kwargs),
    "attention": lambda *args, **kwargs: by_definition(*args, **kwargs),
    **{name: getattr(F, name) for name in ("layer_norm", "group_norm", "batch_norm", "cross_entropy")},
}
# Relative to each value and to the largest one: a sum's error follows its terms, not its result.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def by_definition(query, *args, **kwargs):
    """In float64, torch's attention takes its math path, whose NaNs and derivatives are those of the formula."""
    with sdpa_kernel(SDPBackend.MATH) if query.dtype == torch.float64 else contextlib.nullcontext():
        return F.scaled_dot_product_attention(query, *args, **kwargs)


def in_two_steps(input, linear_weight, target, linear_bias=None, softcap=None, **settings):
    logits = F.linear(input, linear_weight, linear_bias)
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    return F.cross_entropy(logits.movedim(-1, 1) if logits.dim() > 2 else logits, target, **settings)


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


def _is_real(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _exact(value):
    return value.cpu().double() if _is_real(value) else value.cpu() if isinstance(value, torch.Tensor) else value


def check(name, place, *args, kernel=None, **kwargs):
    """Assert which kernel runs, and that dtype, values and gradients are the reference's.

    Floating-point arguments get a gradient, but for those that torch has none for.
    """
    assert hw.kernel_for(name, *args, **kwargs) == (kernel or place.kernel)
    given = dict(enumerate(args)) | kwargs
    constant = {"running_mean", "running_var", *["weight"] * name.endswith("cross_entropy")}
    ours, exact = (
        {k: v.detach().requires_grad_(k not in constant) if _is_real(v) else v for k, v in values.items()}
        for values in (given, {k: _exact(v) for k, v in given.items()})
    )
    actual, expected = (
        function(*(values[i] for i in range(len(args))), **{k: values[k] for k in kwargs})
        for function, values in ((getattr(torch.ops.hwsel, name), ours), (REFERENCES[name], exact))
    )
    torchs = REFERENCES[name](*args, **kwargs)
    assert (actual.dtype, actual.device) == (torchs.dtype, torchs.device)
    tensors = [(ours[k], exact[k]) for k in given if _is_real(ours[k]) and k not in constant]
    coarsest = max((a.dtype for a, _ in tensors), key=TOLERANCE.get)
    assert_near(actual, expected, coarsest, floor=1)
    with torch.no_grad():
        assert_near(getattr(torch.ops.hwsel, name)(*args, **kwargs), expected, coarsest, floor=1)

    grad = torch.randn(actual.shape, generator=torch.Generator().manual_seed(0)).to(actual.dtype)
    actual.backward(grad.to(actual.device))
    expected.backward(grad.double())
    for a, b in tensors:
        assert a.grad.dtype == a.dtype
        assert_near(a.grad, b.grad, coarsest, slack=4, floor=1)
    return actual, torchs
