"""Attention, the norms, the loss and depthwise convolution: forward and backward, beside torch and Liger."""

import contextlib
import functools
import importlib.util
import random

import pytest
import torch
import torch.nn.functional as F

import torch_hwsel as hw
from torch_hwsel._dispatch import cache

from .test_ops import both_dtypes, label, randn
from .test_training import peak_memory, taking

WITHIN = {torch.float32: 2e-6, torch.bfloat16: 6e-3}
ORDERS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}
both_orders = pytest.mark.parametrize("order", ORDERS)


def with_backward(function):
    """From the result's gradient and the tensors, the result and their gradients."""

    def step(grad, *tensors):
        leaves = [t.detach().requires_grad_() for t in tensors]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    return step


def liger(name, first):
    """Liger's form of the op, where Liger is installed and has one."""
    if name not in ("layer_norm", "group_norm", "cross_entropy") or not importlib.util.find_spec("liger_kernel"):
        return None
    from liger_kernel.transformers import functional

    if name == "layer_norm":
        return lambda x, shape, *affine: functional.liger_layer_norm(x, *affine, 1e-5)
    if name == "group_norm":
        return lambda x, groups, *affine: functional.liger_group_norm(x, *affine, x.shape[1], groups, 1e-5)
    own = first.clone()  # it writes the gradient over the logits
    return lambda x, target: functional.liger_cross_entropy(_Swap.apply(x, own), target)


class _Swap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, other: other.detach())
    backward = staticmethod(lambda ctx, grad: (grad, None))


@pytest.fixture
def race_both_ways(race):
    def run(name, group, case, apply, tensors, passes=None):
        """`apply(function, *tensors)` calls the op or its reference. The limit is `passes` over the first tensor."""
        reference = getattr(F, "scaled_dot_product_attention" if name == "attention" else name)
        assert apply(lambda *args: hw.kernel_for(name, *args), *tensors) == "triton"

        def both_ways(function):
            return with_backward(functools.partial(apply, function))

        args = [torch.randn_like(apply(reference, *tensors)), *tensors]
        peers = {"torch": reference, "Liger": liger(name, tensors[0])}
        race(
            f"{group}, forward and backward",
            case,
            both_ways(getattr(torch.ops.hwsel, name)),
            {peer: both_ways(function) for peer, function in peers.items() if function},
            args,
            exact=both_ways(reference)(*(a.double() for a in args)),
            waiting=(["Liger"] if name == "cross_entropy" else []),
            within=WITHIN[tensors[0].dtype],
            work=passes and {"bytes": passes * tensors[0].nbytes},
            rounds=5,
        )

    return run


@pytest.mark.parametrize(
    ("shape", "causal"),
    [((8, 12, 1024, 64), True), ((8, 8, 1536, 64), False), ((2, 16, 2048, 128), True), ((6, 16, 777, 80), False)],
    ids=label,
)
def test_attention(shape, causal, cuda, race_both_ways):
    race_both_ways(
        "attention",
        "float32 attention",
        label(shape) + (" causal" if causal else ""),
        lambda function, *tensors: function(*tensors, None, 0.0, causal),
        randn(cuda, torch.float32, *[shape] * 3),
    )


def _seeded_attention(dice):
    """A shape and whether it is causal. The widths are those of common models, and a batch is about 8192 tokens."""
    length, width = dice.randint(256, 2048), dice.choice([32, 48, 64, 64, 64, 80, 96, 128, 128])
    return (round(8192 / length), dice.choice([8, 12, 16]), length, width), dice.random() < 0.5


_dice = random.Random(20)
SEEDED_ATTENTION = [_seeded_attention(_dice) for _ in range(12)]


@pytest.fixture
def plan(request, monkeypatch):
    """Leaves every call only its "fastest" or its "lean" plan, so that the state of memory cannot choose."""

    def only(*args):
        both = build(*args)
        assert both.lean, "the call has only one plan"
        kept.append(both.lean if request.param == "lean" else both._replace(lean=None))
        return kept[-1]

    kept, build = [], cache.build
    monkeypatch.setattr(cache, "build", only)
    cache.clear()
    yield request.param
    cache.clear()
    assert {plan.launches[-1].kernel.__name__ for plan in kept} == {"hwsel_attention", "hwsel_attention_key_gradients"}


@pytest.mark.parametrize("plan", ["fastest", "lean"], indirect=True)
@pytest.mark.parametrize(("shape", "causal"), SEEDED_ATTENTION, ids=label)
def test_seeded_attention(shape, causal, plan, cuda, race):
    """Through torch's own op."""
    step = with_backward(functools.partial(F.scaled_dot_product_attention, is_causal=causal))
    args = randn(cuda, torch.float32, *[shape] * 4)
    modes = {"hwsel": hw.accelerate, "torch": contextlib.nullcontext}
    peaks = peak_memory(step, args, modes) if plan == "lean" else None
    group = f"float32 attention with accelerate, seeded shapes, {plan} plans"
    with taking("attention_backward", peaks):
        race(
            group,
            label(shape) + (" causal" if causal else ""),
            step,
            {"torch": step},
            args,
            under=modes,
            exact=step(*(a.double() for a in args)),
            within=WITHIN[torch.float32],
            rounds=5,
            peaks=peaks,
        )


@both_dtypes
@pytest.mark.parametrize("shape", [(401408, 96), (65536, 768)], ids=label)
def test_layer_norm(shape, dtype, cuda, race_both_ways):
    race_both_ways(
        "layer_norm",
        "norms and the loss",
        label("layer norm", dtype, shape),
        lambda function, x, *affine: function(x, shape[1:], *affine),
        randn(cuda, dtype, shape, *[shape[1:]] * 2),
        5,
    )


@both_dtypes
def test_group_norm(dtype, cuda, race_both_ways):
    shape = (32, 320, 64, 64)
    race_both_ways(
        "group_norm",
        "norms and the loss",
        label("group norm", dtype, shape),
        lambda function, x, *affine: function(x, 32, *affine),
        randn(cuda, dtype, shape, 320, 320),
        5,
    )


@both_dtypes
@pytest.mark.parametrize(
    ("shape", "order"),
    [((64, 64, 112, 112), "NCHW"), ((64, 64, 112, 112), "channels-last"), ((64, 1024, 14, 14), "NCHW")],
    ids=label,
)
def test_batch_norm(shape, order, dtype, cuda, race_both_ways):
    x = randn(cuda, dtype, shape)[0].to(memory_format=ORDERS[order])
    race_both_ways(
        "batch_norm",
        "norms and the loss",
        label("batch norm", dtype, shape, order),
        lambda function, x, *affine: function(x, None, None, *affine, True),
        [x, *randn(cuda, torch.float32, shape[1], shape[1])],
        5,
    )


@both_dtypes
def test_cross_entropy(dtype, cuda, race_both_ways):
    shape, target = (8192, 50257), torch.randint(50257, (8192,), device=cuda)
    race_both_ways(
        "cross_entropy",
        "norms and the loss",
        label("cross entropy", dtype, shape),
        lambda function, x: function(x, target),
        randn(cuda, dtype, shape),
        3,
    )


@both_dtypes
@both_orders
def test_depthwise(order, dtype, cuda, race_both_ways):
    torch.backends.cudnn.benchmark = False
    x, weight, bias = randn(cuda, dtype, shape := (64, 96, 56, 56), (96, 1, 7, 7), 96)
    race_both_ways(
        "conv2d",
        "depthwise 7x7",
        label(dtype, shape, order),
        lambda function, *args: function(*args, 1, 3, 1, 96),
        [x.to(memory_format=ORDERS[order]), weight, bias],
        5,
    )
