"""Half types, exact points, random numbers and fixed orders. test_wgpu.py runs this file in a process of its own."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn import functional

import torch_hwsel as hw

from .kernels import same

LIMITS = torch.finfo()
ENDS = [0, 0.5, 1, 2, 3, 10, 87, 88.7, 88.8, 89, 89.4, 89.5, 127, 127.99, 128, 1e-30, 1e19, 2e19, 1e38, LIMITS.max]
ENDS = torch.tensor([*ENDS, LIMITS.tiny, 1 - 2**-24, 1 + 2**-23, math.inf, math.nan])
ENDS = torch.cat([ENDS, -ENDS])


def large(*shape):
    """Their squares, and sums of a few hundred, overflow float16."""
    return 300 + 100 * torch.rand(shape)


def zeros_like(x, *shape):
    return torch.zeros(shape, dtype=torch.int64, device=x.device)


def gradient(function):
    return lambda x, *rest: torch.autograd.grad(function(x.requires_grad_(), *rest).float().sum() * 1000, x)[0]


HALF = {
    "group norm": (lambda x: functional.group_norm(x, 2), lambda: [400 * torch.randn(2, 4, 16, 16)]),
    "instance norm": (functional.instance_norm, lambda: [400 * torch.randn(2, 4, 16)]),
    "layer norm": (lambda x: functional.layer_norm(x, [300]), lambda: [400 * torch.randn(2, 300)]),
    "rms norm": (lambda x: functional.rms_norm(x, [300], eps=1e-6), lambda: [large(2, 300)]),
    "std": (lambda x: x.std(1), lambda: [400 * torch.randn(2, 300)]),
    "std and mean": (lambda x: torch.stack(torch.std_mean(x, 1)), lambda: [400 * torch.randn(2, 300)]),
    "renorm": (lambda x: x.renorm(2, 0, 0.1), lambda: [large(2, 300)]),
    "baddbmm": (lambda x: torch.baddbmm(x[..., :4], x, x.mT, beta=0, alpha=1e-3), lambda: [large(1, 4, 128)]),
    "addmm": (lambda x: torch.addmm(x[0, 0], x, x.T, beta=2, alpha=1e-4), lambda: [large(20, 128)]),
    "addmv": (lambda x: torch.addmv(x[:, 0], x, x[0], alpha=1e-3), lambda: [large(4, 128)]),
    "addr": (lambda x: torch.addr(x, x, x, alpha=1e-2), lambda: [large(4)]),
    "index_add": (
        lambda x: x.index_add(0, zeros_like(x, 2), x * x.new_tensor([1, -1]), alpha=200),
        lambda: [torch.full((2,), 400.0)],
    ),
    "scatter mean": (lambda x: x[:1].scatter_reduce(0, zeros_like(x, 300), x, "mean"), lambda: [large(300)]),
    "loss of images": (
        lambda x: functional.nll_loss(x, zeros_like(x, 1, 300, 300)),
        lambda: [-torch.rand(1, 2, 300, 300)],
    ),
    "its gradient": (
        gradient(lambda x: functional.nll_loss(x, zeros_like(x, 1, 300, 300))),
        lambda: [-torch.rand(1, 2, 300, 300)],
    ),
    "gradient of a long loss": (
        gradient(lambda x: functional.nll_loss(x, zeros_like(x, 70_000))),
        lambda: [-torch.rand(70_000, 2)],
    ),
}


@pytest.mark.parametrize("name", HALF)
def test_float16_is_rounded_only_at_the_end(name, device):
    function, make = HALF[name]
    inputs = [x.half() for x in make()]
    actual, expected = function(*(x.to(device) for x in inputs)), function(*(x.double() for x in inputs))
    same(actual, expected.half(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["sum", "nansum", "mean", "cumsum", "prod", "cumprod"])
def test_a_reduction_takes_the_dtype_of_out(name, device):
    x, reduce = large(3 if "prod" in name else 300, 2).half(), getattr(torch, name)
    same(reduce(x.to(device), 0, out=torch.empty(0, device=device)), reduce(x.float(), 0))


def test_a_wider_dtype_keeps_its_precision(device, monkeypatch):
    monkeypatch.setenv("HWSEL_WGPU_STRICT", "0")
    weight, index = torch.randn(3, 2, dtype=torch.float64), torch.tensor([[0, 2]])
    with pytest.warns(hw.HwselWarning):
        for embed in (functional.embedding, functional.embedding_bag):
            slope = gradient(lambda weight: embed(index.to(weight.device), weight).square())  # noqa: B023
            same(slope(weight.to(device)), slope(weight.clone()), rtol=1e-13, atol=0)


@pytest.mark.parametrize("value", [3.3, -1e-3, 12345.678])
def test_a_constant_row_normalises_to_zero(value, device):
    x = torch.full((2, 6, 777), value, device=device)
    assert not functional.layer_norm(x, [777], eps=1e-12).any() and not functional.group_norm(x, 2, eps=1e-12).any()
    assert not functional.batch_norm(x, None, None, training=True, eps=1e-12).any() and not x.var(-1).any()


def test_byte_targets(device):
    x, target = torch.randn(4, 3), torch.tensor([0, 2, 1, 1], dtype=torch.uint8)
    for function in (functional.cross_entropy, gradient(functional.cross_entropy)):
        same(function(x.to(device), target.to(device)), function(x.clone(), target))


def test_exact_points(device):
    twos, tens, whole = torch.arange(-126, 128.0), torch.arange(-18, 39.0), torch.arange(1, 200.0)
    for function, x in (
        (torch.exp2, twos),
        (torch.log2, 2**twos),
        (lambda x: 2**x, twos),
        (lambda x: 10**x, tens),
        (torch.log10, (10 ** tens.double()).float()),
        (torch.rsqrt, 4 ** twos[70:180]),
        (lambda x: x ** torch.full_like(x, 0.5), whole**2),
        (lambda x: x**1.5, whole**2),
        (lambda x: (-x) ** torch.full_like(x, 3), whole),
        (lambda x: torch.hypot(3 * x, 4 * x), whole),
        (lambda x: torch.hypot(3 * x, 4 * x), 2 ** twos[:-4]),
    ):
        same(function(x.to(device)), function(x.double()).float(), rtol=0, atol=0)
    integers = torch.cat(
        [torch.randint(-(2**63), 2**63 - 1, (999,)) >> torch.arange(999) % 40, torch.tensor([2**60 + 2**36 + 1])]
    )
    same(integers.to(device).float(), integers.float(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    "exp exp2 expm1 log log2 log10 log1p rsqrt sigmoid sinh cosh tanh asinh acosh atanh atan pow hypot atan2".split(),
)
def test_the_ends_of_a_functions_range(name, device):
    inputs = (ENDS[:, None], ENDS) if name in ("pow", "hypot", "atan2") else (ENDS,)
    function = getattr(torch, name)
    actual, expected = function(*(x.to(device) for x in inputs)), function(*(x.double() for x in inputs)).float()
    same(actual, expected, rtol=2e-6, atol=LIMITS.tiny)


def test_powers_are_within_one_unit_in_the_last_place(device):
    x = torch.cat([20 * torch.rand(20_000), 1 + 1e-3 * torch.randn(20_000)])
    y = torch.cat([8 * torch.randn(20_000), 2e4 * torch.randn(20_000)])
    actual, expected = (x.to(device) ** y.to(device)).cpu(), (x.double() ** y.double()).float()
    assert (actual.view(torch.int32) - expected.view(torch.int32)).abs().max() <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_random_numbers_keep_their_bounds(dtype, device):
    x = torch.empty(200_000, dtype=dtype, device=device)
    for low, high in ((0, 1), (1000, 1008), (-8, -7), (-3, 0), (5, 5)):
        least, most = x.uniform_(low, high).min().item(), x.max().item()
        assert low <= least <= most and (most < high or low == high == most)
        assert x.float().mean().item() == pytest.approx((low + high) / 2, abs=0.3 * (high - low))
    assert x.exponential_(1e4).min() > 0 and x.log_normal_(-10, 3).min() > 0 and x.geometric_(0.5).min() == 1
    for bad in (lambda: x.uniform_(1, 0), lambda: x.exponential_(-1), lambda: x.uniform_(-3e38, 3e38)):
        with pytest.raises(RuntimeError):
            bad()


DRAWS = {
    "exponential": lambda x, g: x.exponential_(2, generator=g),
    "cauchy": lambda x, g: x.cauchy_(1, 3, generator=g),
    "log normal": lambda x, g: x.log_normal_(generator=g),
    "normal": lambda x, g: torch.normal(x + 2, x + 3, generator=g),
    "normal about a number": lambda x, g: torch.normal(2.0, x + 3, generator=g),
    "randn": lambda x, g: torch.randn(x.shape, generator=g, device=g.device),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_generator_of_the_device_draws_from_the_cpus_distribution(name, device):
    def draw(place, seed):
        return DRAWS[name](torch.zeros(40_000, device=place), torch.Generator(place).manual_seed(seed)).cpu()

    state, ours = torch.get_rng_state(), draw(device, 1)
    assert ours.equal(draw(device, 1)) and not ours.equal(draw(device, 2)) and state.equal(torch.get_rng_state())
    ranks = torch.searchsorted(draw("cpu", 1).sort().values, ours.sort().values)
    assert (ranks - torch.arange(40_000)).abs().max() < 600  # Kolmogorov and Smirnov's test, at about p = 0.0003


def test_generators_are_ordinary_objects(device):
    ours, plain = torch.Generator(device="wgpu").manual_seed(5), torch.Generator()
    assert (ours.device, plain.device.type, hw.generator(device, 5).device) == (device, "cpu", device)
    assert all(isinstance(each, torch.Generator) for each in (ours, plain, torch.default_generator))
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours.clone_state(), ours]
    assert len({torch.rand(1, generator=each, device=each.device).item() for each in copies}) == 1
    assert b"hwsel" not in pickle.dumps(ours)
    assert type(type("Mine", (torch.Generator,), {})()).__name__ == "Mine"


SCATTERS = {
    "index_add": lambda x, at, values: x.index_add(0, at, values),
    "index_add across": lambda x, at, values: x.T.contiguous().index_add(1, at, values.T),
    "index_add strided": lambda x, at, values: x.clone().T.index_add_(1, at, values.T),
    "index_copy": lambda x, at, values: x.index_copy(0, at, values),
    "index_put": lambda x, at, values: x.index_put((at,), values),
    "index_put adding": lambda x, at, values: x.index_put((at - 5,), values, True),
    "scatter_add": lambda x, at, values: x.scatter_add(0, at[:, None].expand_as(values), values),
    "product": lambda x, at, values: x.index_reduce(0, at, 1 + values / 1000, "prod"),
    "embedding": lambda x, at, values: gradient(lambda x: functional.embedding(at, x) * values)(x.clone()),
}


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", SCATTERS)
def test_deterministic_mode_fixes_the_order_of_writes(name, device, request, monkeypatch):
    from torch_hwsel.wgpu.shaders import pointwise

    x, at, values = torch.randn(5, 3), torch.randint(4, (3000,)), torch.randn(3000, 3)
    ours, into = [t.to(device) for t in (x, at, values)], pointwise.into
    SCATTERS[name](*ours)  # This plan must not be replayed.
    request.getfixturevalue("deterministic")
    places = []

    def watching(out, formula, *inputs, **options):
        if formula.scatters not in ("", "once"):
            places.extend(place for place in inputs[0].flatten().tolist() if place >= 0)
        return into(out, formula, *inputs, **options)

    monkeypatch.setattr(pointwise, "into", watching)
    same(SCATTERS[name](*ours), SCATTERS[name](x.double(), at, values.double()).float(), rtol=1e-4, atol=1e-3)
    assert places and len(set(places)) == len(places)  # Each element has one writer.


def test_deterministic_mode_fills_empty_tensors_and_reports_a_bad_index(deterministic, device):
    assert torch.empty(3, device=device).isnan().all() and torch.empty(2, dtype=torch.int8, device=device).min() == 127
    with pytest.raises(IndexError):
        torch.zeros(3, device=device).index_add(
            0, torch.tensor([-1], device=device), torch.ones(1, device=device)
        ).cpu()
