"""Attention: its forms, its accuracy on hard data, and dropout."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_hwsel as hw
from torch_hwsel.ops.attention import Attention

from .references import REFERENCES, assert_near, check
from .test_layouts import laid_out

attention, reference = torch.ops.hwsel.attention, REFERENCES["attention"]


@settings(max_examples=10)
@given(data=st.data())
@pytest.mark.slow
def test_shapes_strides_and_masks(triton_place, data):
    draw, device = data.draw, triton_place.device
    batch, heads, key_heads = draw(st.sampled_from([([1], 2, 1), ([], 1, 1), ([2], 1, 1), ([], 4, 2), ([2, 1], 1, 1)]))
    queries, keys = (draw(st.sampled_from([5, 1, 33, 70])) for _ in "qk")
    width, value_width = draw(st.sampled_from([(16, 16), (7, 7), (40, 24), (8, 80)]))
    shapes = [[heads, queries, width], [key_heads, keys, width], [key_heads, keys, value_width]]
    args = [laid_out(draw, batch + shape, torch.float32, device) for shape in shapes]
    kind = draw(st.sampled_from(["causal", "none", "bool", "float"]))
    if kind in ("bool", "float"):
        shape = draw(st.sampled_from([[queries, keys], [*batch, 1, 1, keys], [heads, queries, keys]]))
        mask = laid_out(draw, shape, torch.float32, device)
        args.append(mask > -0.5 if kind == "bool" else mask)
    options = {"is_causal": kind == "causal", "scale": draw(st.sampled_from([None, 0.3]))}
    check("attention", triton_place, *args, enable_gqa=heads != key_heads, **options)


def with_gradients(function, tensors, grad, **settings):
    leaves = [t.detach().requires_grad_() for t in tensors]
    out = function(*leaves, **settings)
    return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))


def draws(device, queries=150, keys=140, width=32, heads=1):
    """The query, key, value and the result's gradient."""
    return [torch.randn(1, heads, length, width, device=device) for length in (queries, keys, keys, queries)]


def powers(like, dim, reach):
    shape = [size if i == dim else 1 for i, size in enumerate(like.shape)]
    return 2.0 ** torch.randint(-reach, reach + 1, shape, device=like.device)


def opposed(q, k, v, g, reach):
    """Small entries carry the scores: the query's columns grow as the key's shrink."""
    scale = powers(q, 3, reach)
    return q * scale, k / scale, v, g


def one_entry(q, k, v, g):
    q[..., 0], k[..., 0] = 0, 0
    q[..., 3, 0] = 1e12
    return q / 1e6, k * 1e6, v, g


HARD = {
    "normal": lambda q, k, v, g: (q, k, v, g),
    "positive": lambda q, k, v, g: (q.abs(), k.abs(), v.abs(), g),
    "peaked": lambda q, k, v, g: (q * 4, k * 2, v, g),
    "huge times tiny": lambda q, k, v, g: (q * 1e6, k * 1e-6, v * 1e-9, g * 1e6),
    "beyond the range": lambda q, k, v, g: (q * 1e30, k * 1e-30, v * 1e10, g * 1e-30),
    "scaled value rows": lambda q, k, v, g: (q, k, v * powers(v, 2, 20), g),
    "scaled value columns": lambda q, k, v, g: (q, k, v * powers(v, 3, 20), g),
    "scaled gradient rows": lambda q, k, v, g: (q, k, v, g * powers(g, 2, 30) * 1e-12),
    "zero gradient rows": lambda q, k, v, g: (q, k, v, g * (powers(g, 2, 1) > 1)),
    "one entry": one_entry,
    **{f"opposed 2^{n}": lambda *tensors, n=n: opposed(*tensors, n) for n in (4, 8, 12, 20)},
}
STAYS_SPLIT = {"normal", "positive", "peaked", "huge times tiny", "opposed 2^4", *(n for n in HARD if "rows" in n)}


@pytest.fixture
def flags(in_python, monkeypatch):
    """Lists how many blocks of rows have a flag, in each set of notes that the kernels have written."""
    from hwsel_kernels.attention import _Shared
    from hwsel_kernels.runtime.executor import Executor

    made, places, empty_notes, allocate = [], {}, _Shared.empty_notes, Executor._allocate

    def planning(self, heads, length, vectors):
        notes, start = empty_notes(self, heads, length, vectors), vectors * -(-length // 64) * 64
        places[notes.shape] = slice(start, start + -(-length // 32))
        return notes

    def listing(self, args):
        values = allocate(self, args)
        made.extend(t[:, places[t.shape]] for t in values[len(args) :] if t.shape in places)
        return values

    monkeypatch.setattr(_Shared, "empty_notes", planning)
    monkeypatch.setattr(Executor, "_allocate", listing)
    monkeypatch.setattr("hwsel_kernels.runtime.executor.has_room", lambda *sizes: True)
    return lambda: [flags.view(torch.int32).sum().item() for flags in made]


@pytest.mark.parametrize("case", HARD)
@pytest.mark.slow
def test_each_row_and_column_is_as_accurate_as_torchs(case, hopper, flags):
    sizes = (40, 70, 32) if hopper.type == "cpu" else (1000, 1100, 64, 4)
    *tensors, grad = HARD[case](*draws(hopper, *sizes))
    exact = with_gradients(reference, [t.double() for t in tensors], grad)
    ours, torchs = with_gradients(attention, tensors, grad), with_gradients(reference, tensors, grad)
    assert len(flags()) == 3 and (not any(flags()) if case in STAYS_SPLIT else any(flags()) or "opposed" in case)
    assert all(map(torch.equal, ours, with_gradients(attention, tensors, grad)))
    for actual, peer, expected in zip(ours, torchs, exact, strict=True):
        for dim in (2, 3):
            error, peers = (
                ((t - expected).norm(dim=dim) / expected.norm(dim=dim)).nan_to_num(0) for t in (actual, peer)
            )
            assert error.mean() <= 2 * peers.mean() and error.max() <= max(4 * peers.max(), 2e-6)


@pytest.mark.parametrize(("queries", "keys"), [(150, 140), (70, 200), (200, 70)])
@pytest.mark.slow
def test_causal_across_several_tiles(queries, keys, hopper):
    *tensors, grad = draws(hopper, queries, keys)
    exact = with_gradients(reference, [t.double() for t in tensors], grad, is_causal=True)
    for actual, expected in zip(with_gradients(attention, tensors, grad, is_causal=True), exact, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("width", [20, 48, 72, 96, 104])
@pytest.mark.slow
def test_widths_of_one_piece_or_two(width, hopper):
    *tensors, grad = draws(hopper, 40, 70, width)
    exact = with_gradients(reference, [t.double() for t in tensors], grad)
    for actual, expected in zip(with_gradients(attention, tensors, grad), exact, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo().min])
def test_fully_masked_rows(fill, triton_device):
    *tensors, grad = draws(triton_device, 20, 70)
    tensors.append(mask := torch.zeros(20, 70, device=triton_device))
    mask[3], mask[4, :66], mask[:, 68:] = fill, fill, fill
    ours = with_gradients(attention, tensors, grad)
    assert (ours[0][0, 0, 3] == 0).all() == (fill == -math.inf)
    for actual, expected in zip(ours, with_gradients(reference, [t.double() for t in tensors], grad), strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(5), ids=["query", "key", "value", "mask", "gradient"])
@pytest.mark.slow
def test_nan_and_infinity_reach_what_they_do_in_torch(which, value, triton_device):
    q, k, v, grad = draws(triton_device, 19, 21, 8, heads=2)
    tensors = [q, k, v, torch.randn(1, 2, 19, 21, device=triton_device)]
    [*tensors, grad][which][0, 1, 5, 2] = value
    exact = with_gradients(reference, [t.double() for t in tensors], grad)
    for actual, expected in zip(with_gradients(attention, tensors, grad), exact, strict=True):
        assert torch.equal(actual.isfinite(), expected.isfinite())
        assert_near(actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0))
    assert torch.equal(attention(*tensors).isnan(), exact[0].isnan())


@pytest.mark.parametrize("case", ["normal", "beyond the range"])
@pytest.mark.slow
def test_dropout_drops_the_same_scores_in_every_kernel(case, hopper):
    *tensors, grad = HARD[case](*draws(hopper, 40, 70, heads=2))
    tensors[1:] = [t[:, :1] for t in tensors[1:]]

    def seeded(function):
        torch.manual_seed(1)
        return with_gradients(function, tensors, grad, dropout_p=0.3, is_causal=True, enable_gqa=True)

    def reference(*args, **kwargs):
        return Attention(*(t.double() for t in args), **kwargs).stage().first_result()

    ours = seeded(attention)
    for actual, expected in zip(ours, seeded(reference), strict=True):
        assert_near(actual, expected.double())
    assert all(map(torch.equal, ours, seeded(attention)))
    assert not torch.equal(ours[0], attention(*tensors, dropout_p=0.3, is_causal=True, enable_gqa=True))


@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_dropouts_draws_are_even_and_unrelated(chance, triton_device):
    from hwsel_kernels.attention import dropout

    kept = dropout.reference((1024, 1024), torch.tensor(-5, device=triton_device), 2**34, chance).float()
    assert kept.mean().item() == pytest.approx(1 - chance, abs=2e-3)
    for lines in (kept, kept.T):
        pairs = torch.corrcoef(lines).fill_diagonal_(0) * 32  # standard normal, if the lines are independent
        assert pairs.std().item() == pytest.approx(1, abs=0.02) and pairs.abs().max() < 7
        assert lines.mean(1).std().item() == pytest.approx(math.sqrt(chance * (1 - chance)) / 32, rel=0.1)


@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (6, 3)])
@pytest.mark.slow
def test_without_room_for_the_split_copies_it_gives_the_same_bits(
    heads, key_heads, hopper, launches, in_python, monkeypatch
):
    q, k, v, grad = draws(hopper, 40, 70, 16, heads)
    tensors, results = [q, k[:, :key_heads], v[:, :key_heads], torch.randn(1, heads, 40, 70, device=hopper)], []
    for has_room in (True, False):
        monkeypatch.setattr("hwsel_kernels.runtime.executor.has_room", lambda *sizes, answer=has_room: answer)
        torch.manual_seed(0)
        results.append(with_gradients(attention, tensors, grad, dropout_p=0.2, enable_gqa=True))
    assert launches.count("hwsel_attention_key_gradients") == 1 + 2 and all(map(torch.equal, *results))


def test_dropout_draws_philox():
    """The known answer for a zero key and counter, from Random123's test vectors."""
    from hwsel_kernels.attention import dropout

    for word, known in enumerate([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]):
        below, above = (dropout.reference((4,), torch.tensor(0), 0, known / 2**32 + gap)[word] for gap in (-2e-7, 2e-7))
        assert below and not above


@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e30])
def test_a_row_under_a_huge_finite_mask_has_the_right_gradient(fill, triton_device):
    *tensors, grad = draws(triton_device, 20, 70)
    mask = torch.zeros(20, 70, device=triton_device).index_fill(0, torch.tensor(3, device=triton_device), fill)
    out, _, _, grad_v = with_gradients(attention, tensors, grad, attn_mask=mask)
    assert (out * grad).sum().item() == pytest.approx((tensors[2] * grad_v).sum().item(), abs=1e-4)  # it is linear in v


def test_what_torch_lets_a_program_change_before_the_backward(triton_device):
    q, k, v, grad = draws(triton_device, 20, 24, 8, heads=2)
    tensors, mask = [q, k[:, :1], v[:, :1]], torch.rand(20, 24, device=triton_device) > 0.3

    def edits(function):
        def run(*tensors):
            copies = [t.clone() for t in (*tensors, mask)]
            out = function(*copies, enable_gqa=True)
            for t in copies:
                t.detach().zero_()
            return out.add_(1)

        return run

    exact = with_gradients(lambda *t: reference(*t, mask, enable_gqa=True) + 1, [t.double() for t in tensors], grad)
    for actual, expected in zip(with_gradients(edits(attention), tensors, grad), exact, strict=True):
        assert_near(actual, expected)


def test_create_graph_stores_no_scores(triton_device):
    q, k, v, grad = draws(triton_device, 40, 50, 8)
    out, saved = attention(q.requires_grad_(), k, v), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.numel()), t)[1], lambda t: t):
        (first,) = torch.autograd.grad(out, q, grad, create_graph=True)
    assert first.requires_grad and 0 < max(saved) < 40 * 50


def test_what_runs_in_aten(triton_device):
    q, k, v, _ = draws(triton_device, 4, 4, 129)
    assert hw.kernel_for("attention", q, k, v) == hw.kernel_for("attention", *[q[..., :8].half()] * 3) == "aten"
    assert torch.equal(attention(q, k, v), torch.nn.functional.scaled_dot_product_attention(q, k, v))
    with pytest.raises(RuntimeError):
        attention(q[..., :8], k[..., :4], v[..., :8])
