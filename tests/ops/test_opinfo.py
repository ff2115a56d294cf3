"""Every op on the inputs that torch tests its reference with."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_hwsel as hw

from .references import DTYPES, REFERENCES, TOLERANCE, check, move

OPINFO_NAMES = {
    name: name if name in ("add", "mul", "sigmoid", "tanh", "matmul") else f"nn.functional.{name}"
    for name in REFERENCES
}
OPINFO_NAMES["attention"] = "nn.functional.scaled_dot_product_attention"


@functools.cache
def opinfo(name):
    # The import freezes `torch.backends`, which later tests set. This block thaws it again.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == OPINFO_NAMES[name] and not info.variant_test_name)


def samples(name, dtype, device):
    for sample in opinfo(name).reference_inputs("cpu", dtype):
        args = [sample.input, *sample.args]
        if isinstance(sample.kwargs.get("padding"), str):
            continue  # the schema takes integers; test_nn.py covers "same" and "valid"
        yield (
            [move(torch.tensor(a) if isinstance(a, int | float | complex) else a, device) for a in args],
            sample.kwargs,
        )


def with_gradients(name, args, kwargs):
    function = name if callable(name) else REFERENCES[name]
    leaves = [a.detach().requires_grad_(a.is_floating_point()) for a in args]
    out = function(*leaves, **kwargs)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return out, *torch.autograd.grad(out, wanted, torch.ones_like(out))


def enlarge_blocks_of_large_tensors(monkeypatch):
    """The interpreter's time goes by programs, not elements."""
    from hwsel_kernels import pointwise

    plan, block = pointwise.plan, pointwise._block

    def enlarged(*args):
        width, elements, warps = block(*args)
        return 8 * width, 64 * elements, warps

    def planned(builder, formula, *inputs):
        large = torch.broadcast_shapes(*(t.shape for t in inputs if torch.is_tensor(t))).numel() > 2**17
        monkeypatch.setattr(pointwise, "_block", enlarged if large else block)
        return plan(builder, formula, *inputs)

    monkeypatch.setattr(pointwise, "plan", planned)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["add", "mul", "relu", "sigmoid", "tanh"])
def test_pointwise(name, dtype, place, monkeypatch):
    """These inputs hold extreme values, so the reference is torch in the same dtype, value by value."""
    if (place.device.type, place.kernel) == ("cpu", "triton"):
        enlarge_blocks_of_large_tensors(monkeypatch)
    on_kernel = 0
    for args, kwargs in samples(name, dtype, place.device):
        if any(a.is_complex() for a in args):
            continue
        on_kernel += hw.kernel_for(name, *args, **kwargs) == place.kernel
        actual = with_gradients(getattr(torch.ops.hwsel, name), args, kwargs)
        expected = with_gradients(name, [a.cpu() for a in args] if place.kernel == "wgsl" else args, kwargs)
        tolerance = max(TOLERANCE[a.dtype] for a in args if a.is_floating_point())
        for ours, torchs, source in zip(actual, expected, [actual[0], *args], strict=False):
            terms = max(1, actual[0].numel() // max(source.numel(), 1))
            torch.testing.assert_close(
                ours.cpu(), torchs.cpu(), rtol=tolerance, atol=9 * tolerance * terms**0.5, equal_nan=True
            )
    assert on_kernel >= 10


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["matmul", "linear", "conv2d"])
def test_matmuls(name, dtype, place):
    count = 0
    for args, kwargs in samples(name, dtype, place.device):
        vector_weight = name == "linear" and args[1].dim() == 1
        check(name, place, *args, kernel="aten" if vector_weight and place.kernel == "triton" else None, **kwargs)
        count += 1
    assert count >= 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "layer_norm", "group_norm", "batch_norm", "cross_entropy"])
def test_attention_the_norms_and_the_loss(name, triton_device):
    """Some of these inputs normalise two values, whose gradient is all cancellation: torch's error is the measure."""
    on_kernel = 0
    for sample in opinfo(name).sample_inputs("cpu", torch.float32):
        if sample.kwargs.get("dropout_p"):
            continue  # test_attention.py covers it
        results = []
        for function, dtype in (
            (getattr(torch.ops.hwsel, name), None),
            (REFERENCES[name], None),
            (REFERENCES[name], torch.float64),
        ):

            def placed(t, dtype=dtype):
                return t.to(triton_device, dtype if t.is_floating_point() else None, copy=True)

            (x, *args), kwargs = tree_map_only(torch.Tensor, placed, ([sample.input, *sample.args], sample.kwargs))
            on_kernel += not results and hw.kernel_for(name, x, *args, **kwargs) == "triton"
            out = function(x.requires_grad_(), *args, **kwargs)
            grad = torch.arange(out.numel(), device=triton_device).cos().view(out.shape).to(out.dtype)
            results.append([out, *torch.autograd.grad(out, x, grad), *filter(torch.is_tensor, args)])
        for ours, torchs, exact in zip(*results, strict=True):
            slack = 4 * (torchs - exact).nan_to_num(0).abs().max().item() if exact.numel() else 0
            torch.testing.assert_close(ours, exact.to(ours.dtype), rtol=1e-5, atol=1e-5 + slack, equal_nan=True)
    assert on_kernel >= 3
