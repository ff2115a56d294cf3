"""The ops that only `hw.compile` calls: attention over packed rows, and experts."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from hwsel_kernels.blocks import hashing

from .references import DTYPES, assert_near, by_definition

LENGTHS = 70, 1, 0, 33, 190
SEES = {
    "causal": lambda i, j: j <= i,
    "bidirectional": lambda i, j: j >= 0 * i,
    "sliding": lambda i, j: (j <= i) & (j > i - 9),
}


@pytest.fixture(autouse=True)
def _not_on_the_bridge(place):
    if place.kernel == "wgsl":
        pytest.skip("no work is skipped there")


def mask_of(kind, lengths=LENGTHS, fillers=6):
    blocks = [SEES[kind](torch.arange(n)[:, None], torch.arange(n)) for n in lengths]
    return torch.block_diag(*blocks, torch.zeros(fillers, fillers, dtype=torch.bool))


def spans_of(mask):
    first, readers = mask.int().argmax(1), mask.int().argmax(0)
    return torch.stack([first, first + mask.sum(1), readers, readers + mask.sum(0)]).int()


def attend(tensors, mask, seed=None, dropout=0.0):
    return torch.ops.hwsel._packed_attention(*tensors, spans_of(mask).to(tensors[0].device), seed, dropout, 0.3)[0]


def inputs(place, mask, dtype=torch.float32, heads=(2, 1, 1), width=24):
    return [torch.randn(n, len(mask), width).to(place.device, dtype).transpose(0, 1).requires_grad_() for n in heads]


def agree(function, exactly, tensors):
    doubles = [t.detach().cpu().double().requires_grad_() for t in tensors]
    actual, expected = function(*tensors), exactly(*doubles)
    grad = torch.randn(actual.shape).to(actual.dtype)
    found = torch.autograd.grad(actual, tensors, grad.to(actual.device))
    for a, b in zip([actual, *found], [expected, *torch.autograd.grad(expected, doubles, grad.double())], strict=True):
        assert_near(a, b, slack=3)


@pytest.mark.parametrize(
    "kind, dtype, width", [*zip(SEES, DTYPES, (24, 64, 20), strict=True), ("causal", torch.bfloat16, 128)]
)
def test_attention_is_that_of_the_mask(kind, dtype, width, place):
    def exactly(*tensors):
        return by_definition(*(t.transpose(0, 1) for t in tensors), mask, scale=0.3, enable_gqa=True).transpose(0, 1)

    mask = mask_of(kind)
    agree(lambda *tensors: attend(tensors, mask), exactly, inputs(place, mask, dtype, width=width))


def test_dropout_has_the_same_numbers_in_both_directions_and_for_any_count_of_tokens(place):
    def exactly(q, k, v):
        numbers = torch.arange(len(mask), dtype=torch.int32)
        bits = hashing.bits(numbers, hashing.bits(numbers[:, None] * 2 + numbers[:2, None, None], *seed), seed[1])
        scores = torch.einsum("ihd,jhd->hij", q, k.expand_as(q)).mul(0.3).masked_fill(~mask, -torch.inf)
        weights = scores.softmax(-1) * (bits >= hashing.threshold(0.25)) / 0.75
        return torch.einsum("hij,jhd->ihd", weights, v.expand_as(q))

    mask, seed = mask_of("causal", (70, 33), 0), torch.tensor([-5, 2**30 + 7], dtype=torch.int32)
    agree(lambda *tensors: attend(tensors, mask, seed.to(place.device), 0.25), exactly, inputs(place, mask))


def test_the_random_bits_are_even_and_independent(place):
    counters = torch.arange(1 << 18, dtype=torch.int32, device=place.device)
    keys = torch.randint(-(2**31), 2**31, (4, 2)).tolist()
    kept = [(hashing.bits(counters, *key) >= hashing.threshold(0.1)).double() for key in keys]
    assert all(abs(each.mean() - 0.9) < 0.003 for each in kept)
    for a, b in [*itertools.combinations(kept, 2), *((kept[3], kept[3].roll(step)) for step in (1, 2, 64, 768, 4096))]:
        assert torch.corrcoef(torch.stack([a, b]))[0, 1].abs() < 0.01


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_overflows_spoils_no_other(which, value, place):
    mask = mask_of("bidirectional", (20, 5, 30), 0)
    tensors = [t.detach() for t in inputs(place, mask)]
    before = attend(tensors, mask)
    tensors[which][22] = value
    after = attend(tensors, mask)
    assert not after[22].isfinite().any()
    torch.testing.assert_close((after[:20], after[25:]), (before[:20], before[25:]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_row_gets_its_own_expert(dtype, is_transposed, place):
    """Expert 1 gets no row, and 4 is none."""

    def exactly(x, weight):
        return (F.pad(weight, (0, 0, 0, 0, 0, 1))[experts] @ x[..., None])[..., 0]

    experts = torch.tensor([0, 0, 0, 2, 3, 4])[torch.randint(6, (150, 2))]
    x, weight = (torch.randn(shape).to(place.device, dtype) for shape in ((150, 2, 72), (4, 136, 72)))
    tensors = x.requires_grad_(), (weight.mT.contiguous().mT if is_transposed else weight).requires_grad_()
    agree(lambda *both: torch.ops.hwsel._expert_linear(*both, experts.to(place.device)), exactly, tensors)
