import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_hwsel as hw

from .references import DTYPES, assert_near, check
from .test_layouts import DTYPE, laid_out

cross_entropy = torch.ops.hwsel.cross_entropy


@settings(max_examples=40)
@given(data=st.data())
def test_shapes_strides_and_settings(triton_place, data):
    draw, device = data.draw, triton_place.device
    classes, dtype = draw(st.sampled_from([5, 1, 33, 300])), draw(DTYPE)
    rows = draw(st.sampled_from([[7], [], [2, 5], [3, 2, 2]]))
    logits = laid_out(draw, [*rows[:1], classes, *rows[1:]], dtype, device)
    target = torch.randint(classes, rows, device=device)
    check(
        "cross_entropy",
        triton_place,
        logits,
        target,
        weight=draw(st.sampled_from([None, (torch.rand(classes, device=device) + 0.5).to(dtype)])),
        ignore_index=draw(st.sampled_from([-100, 0])),
        reduction=draw(st.sampled_from(["mean", "sum", "none"])),
        label_smoothing=draw(st.sampled_from([0, 0.2])),
    )


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
@pytest.mark.parametrize(("classes", "pitch"), [(4099, 4099), (2056, 2056), (5001, 5004)])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.slow
def test_long_rows_at_every_alignment(classes, pitch, smoothing, dtype, triton_place):
    device = triton_place.device
    logits = (3 * torch.randn(9, pitch, device=device)).to(dtype)[:, :classes]
    target = torch.tensor([0, 1, classes - 1, -100, classes - 2, 7, 8, 2000, 3], device=device)
    weight = torch.rand(classes, device=device).to(dtype) if smoothing else None
    check("cross_entropy", triton_place, logits, target, weight=weight, reduction="none", label_smoothing=smoothing)


@pytest.mark.parametrize("classes", [6, 4500])
def test_extreme_logits_give_what_torch_gives(classes, triton_device):
    logits, target = torch.randn(7, classes, device=triton_device), torch.ones(7, device=triton_device).long()
    logits[0, 2:], logits[1, 1], logits[2], logits[3, 0], logits[4, 3] = (
        -math.inf,
        -math.inf,
        -math.inf,
        math.inf,
        math.nan,
    )
    logits[5] += 1e6
    results = []
    for function, x in ((cross_entropy, logits.requires_grad_()), (F.cross_entropy, logits.detach().double())):
        losses = function(x.requires_grad_(), target, reduction="none")
        results.append((losses, *torch.autograd.grad(losses, x, torch.ones_like(losses))))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


def test_every_target_ignored(triton_device):
    logits = torch.randn(3, 5, device=triton_device, requires_grad=True)
    loss = cross_entropy(logits, torch.full((3,), -100, device=triton_device))
    assert loss.isnan() and not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("label", [5, -1, 2**40])
def test_a_target_out_of_range_is_an_error(label, triton_device):
    if triton_device.type != "cpu":
        pytest.skip("on a GPU this ends the process's use of it, as torch's own check does")
    with pytest.raises(RuntimeError, match="neither a class nor ignore_index"):
        cross_entropy(torch.ones(2, 5), torch.tensor([0, label]))


def test_probabilities_run_in_aten(triton_device):
    logits = torch.randn(2, 5, device=triton_device)
    assert hw.kernel_for("cross_entropy", logits, logits.softmax(1)) == "aten"
    assert torch.equal(cross_entropy(logits, logits.softmax(1)), F.cross_entropy(logits, logits.softmax(1)))
