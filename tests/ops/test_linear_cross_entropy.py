"""linear_cross_entropy against its two halves in float64."""

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.ops import linear_cross_entropy

from .references import DTYPES, REFERENCES, assert_near, check

NAME = "linear_cross_entropy"
op, reference = torch.ops.hwsel.linear_cross_entropy, REFERENCES[NAME]


@pytest.fixture(autouse=True)
def _in_several_parts(monkeypatch, place):
    if place.kernel == "wgsl":
        pytest.skip("there it is torch's own ops")
    monkeypatch.setattr(linear_cross_entropy, "_AT_ONCE", 1)
    monkeypatch.setattr(linear_cross_entropy, "_FEWEST_CLASSES", 256)


def layer(place, dtype=torch.float32, rows=(37,), classes=651, width=40):
    target = torch.randint(classes, rows).masked_fill(torch.rand(rows) < 0.3, -100).to(place.device)
    x, weight = (torch.randn(shape).to(place.device, dtype) for shape in ((*rows, width), (classes, width)))
    return x, weight / 4, target


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_each_type_and_reduction(dtype, reduction, place):
    check(NAME, place, *layer(place, dtype), reduction=reduction)


@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("options", ["linear_bias", "weight", "softcap", "linear_bias weight softcap"])
def test_each_option(options, smoothing, place):
    given = {"linear_bias": torch.randn(651), "weight": torch.rand(651)}
    given = {name: t.to(place.device) for name, t in given.items()} | {"softcap": 2.0}
    check(NAME, place, *layer(place), label_smoothing=smoothing, **{name: given[name] for name in options.split()})


@pytest.mark.parametrize("rows, classes, width", [((), 5, 3), ((3, 90), 17, 130), ((1,), 1, 1), ((2,), 1100, 16)])
def test_shapes(rows, classes, width, place):
    x, weight, target = layer(place, rows=rows, classes=classes, width=width)
    check(NAME, place, x, weight, target.clamp(min=0), reduction="none")


def test_strided_arguments_and_a_class_that_is_ignored(place):
    x, weight, target = layer(place, classes=7)
    check(NAME, place, x.T.contiguous().T, weight.T.contiguous().T, target.clamp(min=0), ignore_index=3)


def test_a_batch_with_no_label(place):
    x, weight, target = layer(place)
    for reduction in ("sum", "mean"):
        loss = op(x.requires_grad_(), weight.requires_grad_(), target * 0 - 100, reduction=reduction)
        assert loss.isnan() if reduction == "mean" else loss == 0
        assert not any(each.any() for each in torch.autograd.grad(loss, (x, weight)))


def test_a_bias_of_minus_infinity_rules_a_class_out(place):
    x, weight, target = layer(place)
    bias = torch.zeros(651).index_fill(0, torch.arange(600), -torch.inf).to(place.device)
    check(NAME, place, x, weight, target.clamp(min=600), linear_bias=bias)


def test_tied_and_frozen_weights(place):
    _, weight, target = layer(place)
    for learns in (True, False):
        ours, exact = weight.clone().requires_grad_(), weight.double().requires_grad_()
        for function, table in ((op, ours), (reference, exact)):
            function(table[:37], table if learns else table.detach(), target).backward()
        assert_near(ours.grad, exact.grad, slack=4)


def test_a_loss_in_float32_from_half_inputs(place):
    x, weight, target = layer(place, torch.bfloat16)
    loss = op(x, weight, target, dtype=torch.float32)
    assert loss.dtype is torch.float32
    assert_near(loss, reference(x.double(), weight.double(), target), torch.float16)


def test_a_scaled_float16_loss_keeps_its_small_gradients(place):
    x, weight, target = layer(place)
    with torch.autocast(place.device.type, torch.float16):
        loss = op(x, weight.requires_grad_(), target)
    exact = torch.autograd.grad(reference(x.double(), weight.double(), target), weight)[0]
    assert_near(torch.autograd.grad(loss * 4096, weight)[0] / 4096, exact.double(), torch.float16)


def test_it_keeps_no_logits(place):
    x, weight, target = layer(place, rows=(100,), width=8)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        op(x.requires_grad_(), weight.requires_grad_(), target)
    assert max(saved) == weight.numel()


def test_probabilities_go_to_torch(place):
    x, weight, _ = layer(place)
    target = torch.rand(37, 651, device=place.device).softmax(1)
    assert hw.kernel_for(NAME, x, weight, target) == "aten"
    assert op(x, weight, target).equal(reference(x, weight, target))


def test_bad_input(place):
    x, weight, target = layer(place)
    for changes, words in (
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"linear_weight": weight[0]}, "classes, features"),
        ({"target": target[1:]}, "batch_size|size mismatch"),
        ({"reduction": "max"}, "reduction"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=words):
            op(**{"input": x, "linear_weight": weight, "target": target} | changes)
    if x.is_cpu:
        with pytest.raises(RuntimeError, match="neither a class nor ignore_index"):
            op(x, weight, target.clamp(min=651))
