"""Seeded random shapes and strides, and the values at the edges of each dtype."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from .references import ACTIVATIONS, DTYPES, REFERENCES, assert_near, check, significant_strides

SIZES = st.sampled_from([2, 3, 1, 5, 16, 17, 33, 70, 0])
DTYPE = st.sampled_from(DTYPES)
SMALL = st.sampled_from([2, 3, 1, 0])


def laid_out(draw, shape, dtype, device, repeats=True):
    """A random tensor of `shape`: permuted, sliced, offset or, with `repeats`, expanded."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2] + [0] * repeats)) for _ in shape]
    strides, span = [0] * len(shape), 1
    for dim in order:
        strides[dim] = span * steps[dim]
        span *= max(shape[dim], 1) * steps[dim] or 1
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    values = torch.randn(span + offset, generator=torch.Generator().manual_seed(span))
    return values.to(dtype).to(device).as_strided(shape, strides, offset)


def broadcast_from(draw, shape):
    shape = shape[draw(st.integers(0, len(shape))) if draw(st.booleans()) else 0 :]
    return [1 if draw(st.integers(0, 3)) == 3 else size for size in shape]


@pytest.mark.parametrize("name", ["add", "mul", "relu", "sigmoid", "tanh"])
@given(data=st.data())
def test_pointwise(name, place, data):
    draw = data.draw
    shape = draw(st.lists(SMALL, max_size=3)) + draw(st.lists(SIZES, max_size=2))
    shapes = [broadcast_from(draw, shape) for _ in range(2)] if name in ("add", "mul") else [shape]
    args = [laid_out(draw, shape, draw(DTYPE), place.device) for shape in shapes]
    kwargs = {"alpha": draw(st.sampled_from([1, -2, 0.5]))} if name == "add" else {}
    ours, torchs = check(name, place, *args, **kwargs)
    if len({a.dtype for a in args}) == 1:  # on the CPU, torch takes a converted copy's strides instead
        assert significant_strides(ours) == significant_strides(torchs)


@given(data=st.data())
def test_matmul(place, data):
    draw = data.draw
    batch, (m, n, k), dtype = draw(st.lists(SMALL, max_size=2)), draw(st.tuples(*[SIZES] * 3)), draw(DTYPE)
    a = [k] if draw(st.integers(0, 5)) == 5 else [*broadcast_from(draw, batch), m, k]
    b = [k] if draw(st.integers(0, 5)) == 5 else [*broadcast_from(draw, batch), k, n]
    check("matmul", place, laid_out(draw, a, dtype, place.device), laid_out(draw, b, dtype, place.device))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@given(data=st.data())
def test_linear(activation, place, data):
    draw = data.draw
    lead, n, k, dtype = draw(st.lists(SMALL, max_size=2)), draw(SIZES), draw(SIZES), draw(DTYPE)
    shapes = [[*lead, k], [n, k]] + [[n]] * draw(st.booleans())
    check("linear", place, *(laid_out(draw, s, dtype, place.device) for s in shapes), activation=activation)


@pytest.mark.parametrize("activation", ["none", "relu", "silu"])
@given(data=st.data())
def test_conv2d(activation, place, data):
    draw = data.draw

    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    taps, stride, padding, dilation, extra = pair(1, 3), pair(1, 2), pair(0, 2), pair(1, 2), pair(0, 6)
    groups, inputs, outputs = draw(st.integers(1, 3)), *(draw(st.sampled_from([1, 3, 16, 20])) for _ in "io")
    image = [gap * (size - 1) + 1 + more for size, gap, more in zip(taps, dilation, extra, strict=True)]
    shapes = [[*draw(st.lists(SMALL, max_size=1)), groups * inputs, *image], [groups * outputs, inputs, *taps]]
    shapes += [[groups * outputs]] * draw(st.booleans())
    dtype = draw(DTYPE)
    args = [laid_out(draw, shape, dtype, place.device) for shape in shapes]
    check(
        "conv2d", place, *args, stride=stride, padding=padding, dilation=dilation, groups=groups, activation=activation
    )


@settings(max_examples=10)
@given(data=st.data())
@pytest.mark.slow
def test_depthwise_conv2d(triton_place, launches, data):
    draw, device = data.draw, triton_place.device
    taps, padding = (draw(st.tuples(*[st.sampled_from(values)] * 2)) for values in ([3, 1, 5], [1, 0, 2]))
    channels, dtype = draw(st.sampled_from([2, 5])), draw(DTYPE)
    image = [size + draw(st.sampled_from(more)) for size, more in zip(taps, ([0, 3, 9], [0, 2]), strict=True)]
    shapes = [[*draw(st.lists(st.integers(1, 2), max_size=1)), channels, *image], [channels, 1, *taps], [channels]]
    args = [laid_out(draw, shape, dtype, device) for shape in shapes]
    launches.clear()
    check(
        "conv2d",
        triton_place,
        *args,
        padding=padding,
        groups=channels,
        activation=draw(st.sampled_from(["none", "silu"])),
    )
    assert "hwsel_depthwise_weight_gradient" in launches and launches.count("hwsel_depthwise") == 3


@pytest.mark.parametrize(("stride", "dilation"), [((2, 2), (1, 1)), ((1, 3), (2, 1)), ((3, 1), (1, 2))])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_depthwise_conv2d_with_a_stride_or_dilation(order, stride, dilation, triton_place, launches):
    x, *parameters = (torch.randn(s, device=triton_place.device) for s in ((2, 5, 29, 8), (5, 1, 3, 2), (5,)))
    settings = {"stride": stride, "dilation": dilation, "padding": (2, 1), "groups": 5, "activation": "relu"}
    check("conv2d", triton_place, x.to(memory_format=order), *parameters, **settings)
    assert "hwsel_depthwise" in launches and "hwsel_conv2d" not in launches


@pytest.mark.parametrize("expanded", [False, True])
def test_the_backward_of_an_activation_and_a_bias_is_one_pass(expanded, triton_device, launches):
    x, weight, bias = (torch.randn(s, device=triton_device) for s in ((3, 90, 20), (70, 20), (70,)))
    out = torch.ops.hwsel.linear(x, weight, bias.requires_grad_(), "gelu")
    grad = torch.randn(70, device=triton_device).expand_as(out) if expanded else torch.randn_like(out)
    launches.clear()
    exact = REFERENCES["linear"](x.double(), weight.double(), bias.double(), activation="gelu")
    torch.testing.assert_close(
        *(torch.autograd.grad(y, bias, grad.to(y.dtype)) for y in (out, exact)), atol=1e-4, rtol=1e-5
    )
    assert ("hwsel_pointwise" in launches) == expanded and "hwsel_sum" in launches


@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("w_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_conv2d_keeps_the_memory_format(x_format, w_format, place):
    x = torch.randn(2, 16, 9, 7).to(place.device, memory_format=x_format)
    weight = torch.randn(8, 16, 3, 3).to(place.device, memory_format=w_format)
    ours, torchs = check("conv2d", place, x, weight, padding=1)
    assert ours.stride() == torchs.stride()


@pytest.mark.slow
def test_long_sums_in_backward(place):
    x = torch.randn(3000, 70).to(place.device)
    check("add", place, x, torch.randn(70).to(place.device))
    check("mul", place, x, torch.randn(()).to(place.device))


EDGES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-4, -1e-4, 0.3, -0.35, 1.0, -20.0, 100.0, -100.0, 6e4]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["add", "mul", "relu", "sigmoid", "tanh"])
def test_pointwise_at_the_edges(name, dtype, place):
    edges = torch.tensor(EDGES, dtype=dtype)
    args = (edges[:, None], edges) if name in ("add", "mul") else (edges,)
    actual = getattr(torch.ops.hwsel, name)(*(a.to(place.device) for a in args))
    rtol = {torch.float32: 1.3e-6, torch.float16: 1e-3, torch.bfloat16: 1.6e-2}[dtype]
    atol = 1e-7 if dtype == torch.float16 else 1e-14
    torch.testing.assert_close(actual.cpu(), REFERENCES[name](*args), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["none", "relu", "sigmoid", "tanh"])
def test_matmuls_put_nan_and_infinity_where_torch_does(activation, dtype, place):
    x, weight = torch.randn(20, 20).to(dtype), torch.randn(20, 20).to(dtype)
    x[1, 2], x[3, 4], x[5, 6], weight[7, 4] = math.nan, math.inf, -math.inf, 0
    for name, args in (("linear", (x, weight)), ("conv2d", (x.view(20, 20, 1, 1), weight.view(20, 20, 1, 1)))):
        actual = getattr(torch.ops.hwsel, name)(*(a.to(place.device) for a in args), activation=activation)
        assert_near(actual, REFERENCES[name](*(a.double() for a in args), activation=activation), slack=4)


def test_gelu_for_half_types_is_within_a_rounding_step(triton_device):
    x = torch.linspace(-8, 8, 2001).half()[:, None]
    actual = torch.ops.hwsel.linear(x.to(triton_device), torch.ones(1, 1).to(triton_device, x.dtype), None, "gelu")
    torch.testing.assert_close(actual.cpu().double(), ACTIVATIONS["gelu"](x.double()), rtol=2**-10, atol=5e-7)


@pytest.mark.gpu
def test_tensors_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    hwsel, rows = torch.ops.hwsel, 2**25 + 1027
    x = torch.randn(rows, 64, device="cuda", dtype=torch.float16)
    tail, bias = x[-2048:], torch.randn(64, device="cuda", dtype=x.dtype, requires_grad=True)
    weight = torch.randn(64, 64, device="cuda", dtype=x.dtype)
    for name in ("relu", "sigmoid", "tanh"):
        torch.testing.assert_close(getattr(hwsel, name)(x)[-2048:], REFERENCES[name](tail))
    assert torch.equal(hwsel.mul(x.T, x[:, 0])[:, -2048:], tail.T * tail[:, 0])
    out = hwsel.add(x, bias)
    assert torch.equal(out[-2048:], tail + bias)
    assert_near(torch.autograd.grad(out, bias, x)[0], x.sum(0, dtype=torch.float32).double())
    del out
    exact = tail.double() @ weight.double().T
    assert_near(hwsel.linear(x, weight)[-2048:], exact)
    assert_near(hwsel.matmul(x[:, 1:], weight[1:])[-2048:], tail[:, 1:].double() @ weight[1:].double())
    for image in (x.T[None, :, :, None], x.view(1, rows, 1, 64).permute(0, 3, 1, 2)):
        assert_near(hwsel.conv2d(image, weight[:, :, None, None])[0, :, -2048:, 0].T, exact)
