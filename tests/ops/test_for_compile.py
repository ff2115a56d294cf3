"""The ops that only `hw.compile` calls: attention over packed rows, experts, and those of a decode step."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from hwsel_kernels.blocks import hashing
from torch_hwsel.ops import sampling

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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "rows, width, counts, options",
    [
        (1, 2100, (37, 5, 9), "bias gain"),
        (1, 24, (37, 37), "silu gain residual"),
        (1, 7, (70,), "bias residual"),
        (5, 300, (37, 5, 9), "bias"),
        (17, 24, (70, 70), "gelu_tanh bias"),
        (33, 24, (9, 9), "gelu gain residual"),
    ],
)
def test_layers_that_share_a_few_rows(rows, width, counts, options, dtype, place):
    options, names = options.split(), ("first", "second", "third")
    gate = next((each for each in options if "lu" in each), None)
    shapes = {"x": (rows, 1, width), "gain": (width,), "residual": (rows, 1, counts[0])}
    shapes = {name: shape for name, shape in shapes.items() if name in ("x", *options)}
    for name, count in zip(names, counts, strict=False):
        shapes |= {name: (count, width)} | ({f"{name}_bias": (count,)} if "bias" in options else {})
    given = {name: torch.randn(shape).to(place.device, dtype) for name, shape in shapes.items()}
    exact = {name: t.cpu().double() for name, t in given.items()}
    x = exact["x"]
    if "gain" in options:
        x = x / (x.square().mean(-1, keepdim=True) + 0.3).sqrt() * (1 + exact["gain"])
    parts = [x @ exact[name].T + exact.get(f"{name}_bias", 0) for name in names[: len(counts)]]
    gates = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda t: F.gelu(t, approximate="tanh")}
    expected = (gates[gate](parts[0]) * parts[1] if gate else torch.cat(parts, -1)) + exact.get("residual", 0)
    assert_near(torch.ops.hwsel._few_rows(**given, gate=gate, offset=1.0, eps=0.3), expected, slack=3)


@pytest.mark.parametrize("words", [1, 300, 16500])
def test_top_k_and_top_p_keep_what_a_stable_sort_would(words, place):
    if place.kernel != "triton":
        pytest.skip("transformers' own code serves there")
    scores = 2 * torch.randn(4 if words < 1000 else 1, words)
    scores[0] = scores[0].round()  # ties, among them 0 and -0
    scores[1:2] -= 30
    scores[2:3, 3:] = -torch.inf
    scores[3:] = 0
    values, order = scores.double().sort(stable=True)
    for count, share in [(50, 0.9013), (1, 0), (170, 0.9999)][: 3 if words < 1000 else 1]:
        kept = scores >= values[:, -min(count, words), None]
        assert sampling.top_k(scores.to(place.device), count).cpu().equal(scores.where(kept, -torch.inf))
        stays = values.softmax(1).cumsum(1) > 1 - share + 1e-9
        stays[:, -1] = True
        kept = torch.empty_like(kept).scatter_(1, order, stays)
        assert sampling.top_p(scores.to(place.device), share).cpu().equal(scores.where(kept, -torch.inf))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf])
def test_a_score_that_sampling_must_refuse_is_kept(bad, place):
    if place.kernel != "triton":
        pytest.skip("transformers' own code serves there")
    scores = torch.tensor([[1.0, bad, 2, 3]], device=place.device)
    assert (kept := sampling.top_p(sampling.top_k(scores, 2), 0.5)).softmax(1).isnan().all()
    assert torch.ops.hwsel._race(kept, torch.ones_like(kept)).tolist() == [-1]


@pytest.mark.parametrize("words", [1, 300, 140000])
def test_a_draw_is_that_of_multinomial(words, place):
    if place.kernel != "triton":
        pytest.skip("torch's own op serves there")
    scores, outcomes = torch.randn(9 if words < 1000 else 1, words, device=place.device), []
    scores[1:2, : words - 1] = -torch.inf
    for draw in (sampling.draw, lambda scores: scores.softmax(1).multinomial(1)[:, 0]):
        torch.manual_seed(0)
        outcomes.append((draw(scores).tolist(), torch.rand(2, device=place.device).tolist()))
    assert outcomes[0] == outcomes[1]
    assert torch.ops.hwsel._race(scores - torch.inf, torch.ones_like(scores)).eq(-1).all()
