import math

import pytest
import torch

import torch_hwsel as hw

from .references import DTYPES, assert_near, by_definition

attend = torch.ops.hwsel.decode_attention


def inputs(place, dtype=torch.float32, rows=2, heads=(6, 2), slots=150, widths=(24, 24)):
    shapes = (heads[0], 1, widths[0]), (heads[1], slots, widths[0]), (heads[1], slots, widths[1])
    return [torch.randn(rows, *shape).to(place.device, dtype) for shape in shapes]


def exactly(q, k, v, lengths, mask=None, **options):
    """Row by row, on the filled slots alone."""
    rows, masks = [], None if mask is None else mask.cpu().expand(*q.shape[:3], k.shape[2])
    for i, n in enumerate(lengths):
        own = None if masks is None else masks[i : i + 1, ..., :n]
        own = own.double() if own is not None and own.is_floating_point() else own
        tensors = (t.cpu().double() for t in (q[i : i + 1], k[i : i + 1, :, :n], v[i : i + 1, :, :n]))
        rows.append(by_definition(*tensors, own, enable_gqa=True, **options))
    return torch.cat(rows)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "lengths, heads, slots, widths",
    [([150, 3], (6, 2), 150, (24, 24)), ([333], (4, 1), 600, (64, 40)), ([1], (2, 2), 400, (7, 128))],
    ids=["one split", "several", "all but one empty"],
)
def test_it_reads_only_the_filled_slots(lengths, heads, slots, widths, dtype, place):
    q, k, v = inputs(place, dtype, len(lengths), heads, slots, widths)
    for row, n in enumerate(lengths):
        k[row, :, n:], v[row, :, n:] = math.nan, math.inf
    args = q, k, v, torch.tensor(lengths, device=place.device)
    assert hw.kernel_for("decode_attention", *args) == place.kernel
    assert_near(attend(*args, scale=0.3), exactly(q, k, v, lengths, scale=0.3), slack=3)


@pytest.mark.parametrize("shape", [(400,), (1, 1, 1, 400), (4, 1, 400)])
@pytest.mark.parametrize("kind", ["bool", "bias", "least"])
def test_masks(kind, shape, place):
    q, k, v = inputs(place, rows=1, heads=(4, 2), slots=400)
    is_seen = (torch.rand(shape) < 0.7) & (torch.arange(400) > 200)
    hidden = -math.inf if kind == "bias" else torch.finfo(q.dtype).min
    mask = (is_seen if kind == "bool" else torch.randn(shape).where(is_seen, hidden)).to(place.device)
    expected = exactly(q, k, v, [390], mask), exactly(q, k, v, [400], mask)
    if kind != "least":
        v[:, :, :200] = math.nan
    assert_near(attend(q, k, v, torch.tensor(390, dtype=torch.int32).to(q.device), mask), expected[0], slack=3)
    assert_near(attend(q, k, v, None, mask), expected[1], slack=3)


def test_lengths_are_clamped_and_an_empty_row_gets_zeros(place):
    q, k, v = inputs(place, rows=3, heads=(1, 1), slots=300)
    out = attend(q, k, v, torch.tensor([0, -5, 999], device=place.device))
    assert not out[:2].any()
    assert_near(out[2:], exactly(q[2:], k[2:], v[2:], [300]), slack=3)
    assert attend(q[:0], k[:0], v[:0], None).shape == (0, 1, 1, 24)


def test_a_nan_in_a_filled_slot_reaches_its_heads_alone(place):
    q, k, v = inputs(place, rows=1, heads=(4, 2), slots=400)
    k[0, 1, 300, 0] = math.nan
    assert attend(q, k, v, None).isnan().all(-1).flatten().tolist() == [False, False, True, True]


def test_caches_in_other_layouts(place):
    q, k, v = inputs(place)
    others = q.repeat(1, 1, 1, 2)[..., 24:], k.transpose(1, 2).contiguous().transpose(1, 2), v.mT.contiguous().mT
    lengths = torch.tensor([[9, 0], [140, 0]], device=place.device)[:, 0]
    assert_near(attend(*others, lengths), exactly(q, k, v, [9, 140]), slack=3)


def test_gradients_and_opcheck(place):
    tensors, lengths = [t.requires_grad_() for t in inputs(place, slots=9)], torch.tensor([9, 4], device=place.device)
    found, expected = (
        torch.autograd.grad(out.square().sum(), tensors)
        for out in (attend(*tensors, lengths), exactly(*tensors, [9, 4]))
    )
    for a, b in zip(found, expected, strict=True):
        assert_near(a, b.cpu().double(), slack=5)
    if place.kernel != "wgsl":
        torch.library.opcheck(attend, (*(t.detach() for t in tensors), lengths))


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda q, k, v: (q.expand(-1, -1, 2, -1), k, v, None), "batch, heads, 1, width"),
        (lambda q, k, v: (q[:, :5], k, v, None), "whose heads divide"),
        (lambda q, k, v: (q, k, v[:, :, :3], None), r"got \[2, 6, 1, 24\]"),
        (lambda q, k, v: (q, k.half(), v, None), "one dtype"),
        (lambda q, k, v: (q, k, v, q.new_ones(2)), "int32 or int64"),
        (lambda q, k, v: (q, k, v, q.new_ones(3).long()), "each of 2 rows"),
        (lambda q, k, v: (q, k, v, None, q.new_ones(2, 150)), "broadcasts to"),
    ],
)
def test_bad_arguments(change, words, place):
    with pytest.raises(RuntimeError, match=words):
        attend(*change(*inputs(place)))
