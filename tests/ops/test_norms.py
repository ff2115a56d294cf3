"""The norms, on seeded random shapes and strides, and on data that is hard for a variance."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_hwsel as hw

from .references import REFERENCES, assert_near, check
from .test_layouts import DTYPE, laid_out

hwsel = torch.ops.hwsel
SMALL = st.sampled_from([2, 3, 1, 5])


def affine(draw, shape, dtype, device):
    return [laid_out(draw, shape, dtype, device) if draw(st.integers(0, 3)) < 3 else None for _ in "wb"]


@given(data=st.data())
def test_layer_norm(triton_place, data):
    draw, device = data.draw, triton_place.device
    lead, dtype = draw(st.lists(SMALL, max_size=2)), draw(DTYPE)
    shape = draw(st.lists(SMALL, max_size=1)) + [draw(st.sampled_from([16, 7, 96, 1030]))]
    x = laid_out(draw, lead + shape, dtype, device, repeats=False)
    check("layer_norm", triton_place, x, shape, *affine(draw, shape, dtype, device))


def image(draw, least, channels, dtype, device):
    shape = [
        draw(st.integers(least, least + 2)),
        channels,
        *draw(st.sampled_from([[5, 7], [], [300], [2, 3, 4], [1, 1]])),
    ]
    return laid_out(draw, shape, dtype, device, repeats=False)


@given(data=st.data())
@pytest.mark.slow
def test_group_norm(triton_place, data):
    draw, device = data.draw, triton_place.device
    groups, width, dtype = draw(st.sampled_from([2, 3, 1])), draw(st.sampled_from([4, 11])), draw(DTYPE)
    x = image(draw, 1, groups * width, dtype, device)
    weight, bias = affine(draw, [groups * width], dtype, device)
    check("group_norm", triton_place, x, groups, weight, None if weight is None else bias)  # torch fails on a lone bias


@given(data=st.data())
@pytest.mark.slow
def test_batch_norm(triton_place, data):
    draw, device = data.draw, triton_place.device
    channels, dtype, training = draw(st.sampled_from([3, 1, 16, 37])), draw(DTYPE), draw(st.booleans())
    x, vectors = image(draw, 4, channels, dtype, device), draw(st.sampled_from([torch.float32, dtype]))
    running = [torch.rand(channels, device=device).to(vectors) + 0.5 for _ in "mv"]
    ours, exact = [t.clone() for t in running], [t.double() for t in running]
    hwsel.batch_norm(x, *ours, None, None, training, 0.3)
    F.batch_norm(x.double(), *exact, None, None, training, 0.3)
    for actual, expected in zip(ours, exact, strict=True):
        assert_near(actual, expected)
    weight, bias = affine(draw, [channels], vectors, device)
    running = dict(zip(("running_mean", "running_var"), [None, None] if training else running, strict=True))
    check("batch_norm", triton_place, x, **running, weight=weight, bias=bias, training=training)


def normalise(name, x, functions):
    args = {"layer_norm": (x.shape[2:],), "group_norm": (2,), "batch_norm": (None, None, None, None, True)}[name]
    return functions(name)(x, *args)


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm"])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.slow
def test_many_tiles_around_a_large_mean(name, order, triton_device):
    x = (torch.randn(3, 4, 50, 47, device=triton_device) + 1000).to(memory_format=order).requires_grad_()
    exact, grad = x.detach().double().requires_grad_(), torch.randn_like(x)
    ours, theirs = normalise(name, x, hwsel.__getattr__), normalise(name, exact, REFERENCES.get)
    assert name == "layer_norm" or ours.stride() == x.stride()
    assert (ours - theirs).abs().max() < 2e-4  # the mean itself is rounded, to 3e-5
    assert_near(torch.autograd.grad(ours, x, grad)[0], torch.autograd.grad(theirs, exact, grad.double())[0], slack=10)


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm"])
def test_nan_and_infinity_spoil_what_they_do_in_torch(name, triton_device):
    x = torch.randn(3, 4, 5, 5, device=triton_device)
    x[0, 0, 1, 1], x[2, 3, 0, 0], x[:, 2] = math.nan, math.inf, 7
    assert_near(normalise(name, x, hwsel.__getattr__), normalise(name, x.double(), REFERENCES.get))


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm"])
@pytest.mark.parametrize("value", [3.3, -1e6 / 3, 1e-30])
def test_a_constant_normalises_to_zero(name, value, triton_device):
    x = torch.full((3, 4, 24, 31), value, device=triton_device)
    assert not normalise(name, x, lambda name: functools.partial(getattr(hwsel, name), eps=1e-12)).any()


def test_a_row_of_the_lowest_float_normalises_to_zero(triton_device):
    assert not hwsel.layer_norm(torch.full((2, 768), torch.finfo().min, device=triton_device), [768]).any()


@pytest.mark.parametrize("name", ["group_norm", "batch_norm"])
def test_a_blank_start_costs_no_accuracy(name, triton_device):
    x = torch.randn((200, 2, 8, 8) if name == "batch_norm" else (1, 2, 400, 512), device=triton_device) / 10 + 50
    x[:1, :, :8] = 0
    ours, exact = normalise(name, x, hwsel.__getattr__), normalise(name, x.double(), REFERENCES.get)
    assert (ours - exact).abs().max() < 3e-7 * exact.abs().max()


def test_a_batch_norm_can_run_twice_before_its_backward(triton_device):
    x, running = torch.randn(4, 3, device=triton_device, requires_grad=True), torch.ones(2, 3, device=triton_device)
    ours = sum(hwsel.batch_norm(x * i, *running, training=True).exp().sum() for i in (1, 2))
    theirs = sum(F.batch_norm(x * i, None, None, training=True).exp().sum() for i in (1, 2))
    assert_near(torch.autograd.grad(ours, x)[0], torch.autograd.grad(theirs, x)[0].double(), slack=20, floor=1)


@pytest.mark.parametrize(
    ("name", "shape", "args", "words"),
    [
        ("layer_norm", (2, 3), ([4],), "normalized_shape"),
        ("group_norm", (2, 3, 4), (2,), "divisible"),
        ("batch_norm", (1, 3), (None, None, None, None, True), "more than 1 value"),
        ("batch_norm", (2, 3), (None, None), "running_mean must be defined"),
    ],
)
def test_bad_arguments_get_torchs_errors(name, shape, args, words, place):
    with pytest.raises((RuntimeError, ValueError), match=words):
        getattr(hwsel, name)(torch.ones(shape, device=place.device), *args)


def test_a_row_too_wide_for_registers_runs_in_aten(triton_device):
    x = torch.ones(1, 16385, device=triton_device)
    assert [hw.kernel_for("layer_norm", x[:, cut:], [16385 - cut]) for cut in (0, 1)] == ["aten", "triton"]
