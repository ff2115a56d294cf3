"""Kernels at the sizes and values that OpInfo's samples miss. test_wgpu.py runs this file in a process of its own."""

import contextlib
import copy
import functools
import itertools
import math

import pytest
import torch
from torch.nn import functional

import torch_hwsel as hw

from ..ops.references import assert_near

EDGES = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2, 3, torch.inf, -torch.inf, torch.nan])


def same(actual, expected, **bounds):
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False, **bounds)


@contextlib.contextmanager
def launches():
    from torch_hwsel.wgpu.driver.runtime import Runtime

    seen, launch, together = [], Runtime.launch, Runtime.launch_together
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "launch", lambda *args: (seen.append(args[1]), launch(*args)))
        patch.setattr(Runtime, "launch_together", lambda *args: (seen.extend(args[1]), together(*args)))
        yield seen


def outcome(function, *args):
    try:
        return function(*args).cpu()
    except (RuntimeError, TypeError) as error:
        return type(error)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.bool, torch.float16])
def test_numbers_and_scalar_tensors_promote_and_fail_as_on_the_cpu(dtype, device):
    x = torch.tensor([200, 3, 0, 127]).to(dtype)
    ops = [torch.add, torch.sub, torch.mul, torch.div, torch.floor_divide, torch.remainder, torch.fmod, torch.pow]
    ops += [torch.maximum, torch.minimum, torch.clamp_min, torch.clamp_max, torch.lt, torch.eq, torch.logical_and]
    ops += [
        torch.bitwise_and,
        torch.Tensor.mul_,
        lambda a, b: torch.where(a > 3, a, b),
        lambda a, b: a.masked_fill(a > 3, b),
    ]
    wrong = []
    for (place, op), number, form in itertools.product(enumerate(ops), (300, -3, True, 2.5), ("number", "cpu", "ours")):
        other = number if form == "number" else torch.tensor(number)
        expected = outcome(op, x.clone(), other)
        actual = outcome(op, x.to(device), other.to(device) if form == "ours" else other)
        try:
            assert actual == expected if isinstance(expected, type) else same(actual, expected) is None
        except (AssertionError, TypeError):
            wrong.append((place, op.__name__, number, form, actual, expected))
    assert not wrong


@pytest.mark.parametrize(
    "name",
    ["asin", "acos", "atan", "asinh", "acosh", "erfc", "erfinv", "erfcx", "ndtri", "log_ndtr", "lgamma", "digamma"],
)
def test_functions_across_their_whole_range(name, device):
    x = torch.cat([torch.logspace(-30, 30, 301), torch.linspace(0.003, 9, 701), 1 - torch.logspace(-7, 0, 50), EDGES])
    x, function = torch.cat([x, -x]), getattr(torch, name, None) or getattr(torch.special, name)
    floor = 5e-6 if "gamma" in name else 1e-37  # near their roots they are differences
    same(function(x.to(device)), function(x.double()).float(), rtol=3e-5, atol=floor)


@pytest.mark.parametrize("name", ["atan2", "hypot", "fmod", "remainder", "floor_divide", "fmax", "fmin", "logaddexp"])
def test_functions_of_two_floats(name, device):
    x = torch.cat([EDGES, torch.randn(20) * 10, torch.tensor([0.1, 1e-15, -1e15, 12345.678])])
    exact = {"rtol": 0, "atol": 0} if name in ("fmod", "remainder") else {}
    same(getattr(torch, name)(x.to(device)[:, None], x.to(device)), getattr(torch, name)(x[:, None], x), **exact)


def test_division_and_roots_round_as_on_the_cpu(device):
    """A GPU's own are off in the last bits, so that 66 / 33 is not 2."""
    a, b = torch.randint(1 << 23, 255 << 23, (2, 200_000), dtype=torch.int32).view(torch.float32)
    whole = torch.arange(1, 4001.0)
    a, b = torch.cat([a * torch.randn_like(a).sign(), 7 * whole, whole**2]), torch.cat([b, whole, -whole])
    for function in (torch.div, lambda a, b: a.sqrt(), lambda a, b: b.reciprocal()):
        actual, expected = function(a.to(device), b.to(device)).cpu(), function(a.double(), b.double()).float()
        kept = ~(expected.abs() <= torch.finfo().tiny)  # adapters may flush the rest
        same(actual[kept], expected[kept], rtol=0, atol=0)
    same(EDGES.to(device)[:, None] / EDGES.to(device), EDGES[:, None] / EDGES, rtol=0, atol=0)
    same(EDGES.to(device).sqrt(), EDGES.double().sqrt().float(), rtol=0, atol=0)
    assert ((7 * whole).to(device).div(whole.to(device), rounding_mode="trunc") == 7).all()


@pytest.mark.parametrize("side", [3, 7, 41])
def test_the_mean_of_equal_whole_numbers_is_that_number(side, device):
    numbers = torch.arange(100.0, device=device)
    x = numbers.view(-1, 1, 1).repeat(1, side, side)
    assert x.mean((1, 2)).equal(numbers) and functional.avg_pool2d(x, side).flatten().equal(numbers)
    assert not functional.layer_norm(x, (side, side)).any()


def test_the_little_float64_is_exact(device):
    bits = torch.randint(-(2**63), 2**63 - 1, (20_000,))
    singles = torch.cat([bits.view(torch.float32), EDGES, torch.logspace(-45, -37, 99)])
    ties = (singles.double() + singles.nextafter(torch.tensor(0.0)).double()) / 2
    doubles = torch.cat([bits.view(torch.float64), singles.double(), ties, 2 ** torch.arange(-1074, 1024.0).double()])
    same(singles.to(device).double(), singles.double(), rtol=0, atol=0)
    same(doubles.to(device).float(), doubles.float(), rtol=0, atol=0)
    same(doubles.to(device).reciprocal(), doubles.reciprocal(), rtol=0, atol=0)


@pytest.mark.parametrize("length", [1, 32, 33, 1000, 50_257])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_sorting_and_scanning(length, dtype, device):
    x = torch.randint(-20, 20, (length, 2)).to(dtype)
    ours = x.to(device)
    same((ours.cumsum(0), *ours.cummax(0)), (x.cumsum(0), *x.cummax(0)))
    x[torch.randint(length, (10,)), 0] = EDGES if dtype.is_floating_point else torch.arange(-5, 5) * 2**60
    for descending in (False, True):
        options = {"dim": 0, "descending": descending, "stable": True}
        same(tuple(x.to(device).sort(**options)), tuple(x.sort(**options)))


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (3, True)])
def test_multinomial_draws_by_the_weights(count, replacement, device):
    weights = torch.tensor([0, 1, 0, 3, 6, 0.0])
    draws = weights.to(device).expand(20_000, 6).multinomial(count, replacement).cpu()
    shares = draws[:, 0].bincount(minlength=6) / 20_000
    same(shares, weights / 10, rtol=0, atol=0.012)
    assert weights[draws].all() and (replacement or (draws.diff() != 0).all())


def test_randperm(device):
    first, second = (torch.randperm(100, device=device).tolist() for _ in range(2))
    assert sorted(first) == [*range(100)] and first != second


OPTIMIZERS = [
    functools.partial(torch.optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.1),
    functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    torch.optim.SGD,
    functools.partial(torch.optim.Adam, weight_decay=0.1, amsgrad=True, maximize=True),
    torch.optim.AdamW,
]


def parameters():
    """More than one launch takes: one empty, one channels-last, and one of several workgroups."""
    shapes = [(0,), (), (3000,), *[(n, 3) for n in range(1, 17)]]
    return [*map(torch.randn, shapes), torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_optimizers(optimizer, form, device):
    def train(place, dtype, **options):
        torch.manual_seed(0)
        weights = [t.to(place, dtype) for t in parameters()]
        step = optimizer(weights, lr=0.1, **options)
        for _ in range(3):
            for weight, grad in zip(weights, parameters(), strict=True):
                weight.grad = grad.to(place, dtype)
            step.step()
        return torch.cat([t.flatten() for t in weights])

    assert_near(train(device, torch.float32, **{form: True}), train("cpu", torch.float64, foreach=False), slack=2)


def test_a_fused_step_is_a_few_launches(device):
    from torch_hwsel.wgpu.driver.runtime import of

    weights = [torch.ones(5, device=device) for _ in range(48)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    (optimizer := torch.optim.AdamW(weights, fused=True)).step()
    with launches() as seen:
        optimizer.step()
    assert 0 < len(seen) <= 6 + math.ceil(48 / (of(0).most_bindings // 5))


def test_foreach_ops_on_awkward_lists(device):
    def run(place):
        base, half = torch.arange(12.0, device=place).view(3, 4), torch.ones(7, dtype=torch.float16, device=place)
        torch._foreach_add_([base[0], base[0], base[1]], [1.0, 2.0, 3.0])  # one storage, twice the same
        torch._foreach_mul_([base[:, ::2]], 2)  # gaps
        torch._foreach_add_([half[1:4]], [half[4:]], alpha=2)
        mixed = torch._foreach_div([base, base.long()], [base[2], base.T.T + 1])
        return [base, half, *mixed, *torch._foreach_sqrt([base.T]), *torch._foreach_add([half], [base[0, 0]])]

    same(run(device), run("cpu"))


def test_foreach_ops_read_an_overlap_first_and_tell_autograd(device):
    x = torch.arange(5000.0, device=device)
    torch._foreach_add_([x[1:]], [x[:-1]])
    assert x.tolist() == [0, *range(1, 9999, 2)]
    product = (torch.ones_like(x, requires_grad=True) * x).sum()
    torch._foreach_mul_([x], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.backward()


def with_gradients(function, *inputs):
    inputs = [t.requires_grad_() for t in inputs]
    out = function(*inputs)
    slope = torch.arange(out.numel()).cos().view(out.shape).to(out)
    return [out, *torch.autograd.grad(out, inputs, slope)]


def check_with_gradients(function, shapes, device, slack=4):
    inputs = [torch.randn(shape) for shape in shapes]
    actual = with_gradients(function, *(t.to(device) for t in inputs))
    for pair in zip(actual, with_gradients(function, *(t.double() for t in inputs)), strict=True):
        assert_near(*pair, slack=slack)


@pytest.mark.parametrize("size", [{"size": (50, 3)}, {"scale_factor": 2.3}, {"size": (1, 13)}])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "area"},
        {"mode": "bilinear"},
        {"mode": "bicubic"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_resampling(size, options, device):
    check_with_gradients(lambda x: functional.interpolate(x, **size, **options), [(2, 3, 7, 13)], device, slack=10)


@pytest.mark.parametrize("width", [1, 5, 300, 50_257, 140_000])
def test_rows_of_any_width(width, device):
    check_with_gradients(lambda x: x.log_softmax(-1) + x.softmax(-1), [(3, width)], device)
    if width > 1:
        check_with_gradients(
            lambda x, *rest: functional.layer_norm(x, [width], *rest), [(3, width), width, width], device
        )


@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(1, 700, 300), (7, 9, 70), (70, 9000, 5), (3, 70_000, 2), (65, 33, 129)]
)
def test_linear(rows, inner, columns, device):
    check_with_gradients(functional.linear, [(rows, inner), (columns, inner), columns], device, slack=8)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_that_are_empty_or_padded(mode, device):
    indices, offsets = torch.tensor([1, 2, 2, 0, 0, 4, 1]), torch.tensor([0, 0, 3, 5, 7])

    def bags(weight):
        places = indices.to(weight.device), offsets.to(weight.device)
        return functional.embedding_bag(places[0], weight, places[1], mode=mode, padding_idx=0)

    check_with_gradients(bags, [(5, 3)], device)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 6, 11, 9), (6, 1, 7, 7), {"groups": 6, "padding": 3}),
        ((5, 3, 31, 30), (3, 1, 3, 3), {"groups": 3, "padding": 1}),  # enough pixels for the taps to become the rows
        ((2, 4, 9, 10), (8, 1, 3, 3), {"groups": 4, "stride": 2, "padding": 1}),
        ((2, 9, 10, 11), (10, 9, 3, 2), {"stride": (2, 3), "padding": (1, 4)}),
        ((2, 9, 9, 9), (10, 9, 1, 1), {"stride": 2}),
        ((1, 3, 13, 12), (9, 3, 4, 4), {"stride": 4}),
        ((2, 10, 12, 12), (18, 5, 3, 3), {"groups": 2, "stride": 2, "dilation": (2, 1)}),
    ],
    ids=str,
)
def test_convolutions_and_their_transposes(x, weight, options, device):
    def there_and_back(x, weight, bias, other_bias):
        y = functional.conv2d(x, weight, bias, **options)
        return functional.conv_transpose2d(y, weight, other_bias[::2], **options).square()

    check_with_gradients(there_and_back, [x, weight, weight[0], 2 * x[1]], device, slack=8)


@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions_in_three_dimensions(transposed, device):
    kind, results = torch.nn.ConvTranspose3d if transposed else torch.nn.Conv3d, []
    layer, x = kind(20, 18, (3, 2, 3), (2, 1, 3), (1, 0, 2), groups=2, dilation=(1, 2, 1)), torch.randn(2, 20, 5, 6, 7)
    for each, inputs in ((copy.deepcopy(layer).to(device), x.to(device)), (layer.double(), x.double())):
        out = each(inputs.requires_grad_())
        results.append([out, *torch.autograd.grad(out.square().sum(), [inputs, *each.parameters()])])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, slack=4)


@pytest.mark.parametrize("length", [1, 2, 45, 127, 131, 400, 4096, 2 * 1009])
def test_fourier_transforms(length, device):
    x = torch.randn(3, length)
    for transform in (
        torch.fft.fft,
        lambda x: torch.fft.ifft2(x * (1 + 2j), norm="ortho"),
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x).conj(), length),
        lambda x: torch.fft.rfft2(x).abs(),
    ):
        actual, expected = transform(x.to(device)).cpu(), transform(x.double())
        assert (actual - expected).norm() <= 1e-6 * expected.norm()


def test_a_spectrogram_and_its_gradient(device):
    def run(x):
        window = torch.hann_window(400, dtype=x.dtype).to(x.device)
        spectrum = torch.stft(x.requires_grad_(), 400, 160, window=window, return_complex=True)
        power = spectrum.abs() ** 2
        return power, *torch.autograd.grad(power.sum(), x), torch.istft(spectrum.detach(), 400, 160, window=window)

    x = torch.randn(2, 1600)
    for actual, expected in zip(run(x.to(device)), run(x.double()), strict=True):
        assert (actual.cpu() - expected).norm() <= 1e-6 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_bit_shifts(dtype, device):
    x = torch.tensor([[0, 1, -1, 77, -(2**62) - 5, 2**40 + 3]]).T.to(dtype)
    by = torch.tensor([0, 1, 7, 8, 31, 32, 33, 63, 64, -1]).to(dtype)
    for shift in (lambda a, b: a << b, lambda a, b: a >> b, lambda a, b: a.clone().__irshift__(2), lambda a, b: 3 << b):
        assert shift(x.to(device), by.to(device)).cpu().equal(shift(x, by))


@pytest.mark.parametrize("shape", [(0, 3), (512, 512), (2, 70_000)])
def test_eye(shape, device):
    assert torch.eye(*shape, device=device).cpu().equal(torch.eye(*shape))


@pytest.mark.parametrize("depth, channels, outputs", [(530, 40, 64), (784, 16, 130)], ids=["odd K", "whole steps of K"])
def test_the_larger_tiles_that_only_hardware_gets(depth, channels, outputs, device, monkeypatch):
    """With 784, K's three parts differ in length. A NaN in the last row must stay there."""
    from torch_hwsel.wgpu.driver.runtime import of

    monkeypatch.setattr(of(0), "is_software", False)
    check_with_gradients(functional.linear, [(515, depth), (501, depth), 501], device, slack=8)
    x, weight = torch.randn(4, channels, 45, 45), torch.randn(outputs, channels, 3, 3)
    x[-1, -1, -1, -1] = torch.nan
    found = functional.conv2d(x.to(device), weight.to(device), padding=1)
    assert_near(found, functional.conv2d(x.double(), weight.double(), padding=1), slack=8)


@pytest.mark.parametrize("has_subgroups", [False, True])
def test_folds_with_and_without_subgroups(has_subgroups, device, monkeypatch):
    from torch_hwsel.wgpu.driver.runtime import of

    assert of(0).has_subgroups
    monkeypatch.setattr(of(0), "has_subgroups", has_subgroups)
    x = torch.randn(4, 5000 + has_subgroups)  # another shape, so that no plan is shared
    x[1, 77], x[2, 4000], x[3] = torch.nan, torch.inf, -torch.inf
    for function in (torch.sum, torch.amax, torch.amin, torch.softmax, lambda x, dim: (x / 100 + 1).prod(dim)):
        assert_near(function(x.to(device), 1), function(x.double(), 1), slack=20)
    assert_near(x.to(device) @ x[0].to(device), x.double() @ x[0].double(), slack=4)


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh", "gelu", "gelu_tanh", "silu"])
def test_our_layers_fuse_their_activation_where_no_gradient_is_needed(activation, device):
    for layer, shape in (
        (hw.nn.Linear(9, 11, activation=activation), (2, 1, 9)),
        (hw.nn.Conv2d(2, 9, 3, 2, activation=activation), (1, 2, 9, 9)),
    ):
        x = torch.randn(shape) * 3
        ours, given = copy.deepcopy(layer).to(device), x.to(device)
        with torch.no_grad(), launches() as seen:
            actual = [ours(given), ours(given)]
        assert len(seen) == 2
        for result in (*actual, ours(given)):
            assert_near(result, layer.double()(x.double()), slack=4)


def test_an_activation_follows_the_join_of_a_long_k(device):
    x, weight, bias = torch.randn(9, 20_000), torch.randn(10, 20_000) / 100, torch.randn(10)
    actual = torch.ops.hwsel.linear(x.to(device), weight.to(device), bias.to(device), "tanh")
    assert_near(actual, functional.linear(x.double(), weight.double(), bias.double()).tanh(), slack=8)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, torch.float16, torch.bfloat16])
def test_narrow_types_in_fours_leave_their_neighbours_alone(dtype, device):
    def run(x):
        x[1:, 4:12] = x[0, :8] * x[0, 1:9]
        x[:, 12:] = x[:, :4].float() - 2
        return x, x[:, :8] < x[:, 8:], x[:, :4].int()

    values = torch.randint(-9, 9, (3, 16)).to(dtype)
    same(run(values.to(device)), run(values))


@pytest.mark.parametrize("count", [1, 32, 33])
def test_isin(count, device):
    x, among = torch.cat([EDGES, torch.arange(50.0)]), torch.cat([torch.arange(count - 1) * 2.0, EDGES[-1:]])
    for pair in ((x, among), (x[10:].long().view(5, 10), among[:-1].int()), (x[12], among + 0.5)):
        same(torch.isin(*(t.to(device) for t in pair)), torch.isin(*pair))


@pytest.mark.parametrize(
    "shape", [(2, 3, 8), (5, 70, 3, 3), (4, 2, 32, 32), (3, 2, 4099), (2, 2, 5, 90, 47), (9, 4), (6, 3, 2)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_batch_norm_across_chunks(shape, dtype, device):
    """The mean is far from zero, and moves from one sample to the next."""
    x = (torch.randn(shape) + torch.arange(shape[0]).view(-1, *[1] * (len(shape) - 1)) + 30).to(dtype)
    grad, norm = torch.randn(shape).to(dtype), torch.nn.BatchNorm1d(shape[1])
    torch.nn.init.normal_(norm.weight)

    def run(x, grad, norm):
        out = functional.batch_norm(x.requires_grad_(), *list(norm.buffers())[:2], *norm.parameters(), training=True)
        return out, *torch.autograd.grad(out, (x, *norm.parameters()), grad), norm.running_mean, norm.running_var

    exact = run(x.double(), grad.double(), copy.deepcopy(norm).double())
    for ours, expected in zip(run(x.to(device), grad.to(device), norm.to(device)), exact, strict=True):
        bound = 1e-2 if ours.dtype is torch.bfloat16 else 2e-5
        assert (ours.cpu().double() - expected).norm() <= bound * expected.norm()


def test_batch_norm_keeps_an_infinity_in_its_own_channel(device):
    x = torch.randn(2, 3, 3000)
    x[0, 0, 0] = x[1, 1, -1] = torch.inf
    same(*(functional.batch_norm(t, None, None, training=True) for t in (x.to(device), x)))
