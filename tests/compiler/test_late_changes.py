"""What a script may do to a call's tensors between its forward and its backward, or between two backwards."""

import pytest
import torch
from torch import nn

import torch_hwsel as hw
from torch_hwsel import _torch_private as private
from torch_hwsel.compiler.cudagraphs import buffers
from torch_hwsel.compiler.runtime import copies

from .scripts import STEPS, Custom, Script, compare, fastest_route, report, total

pytestmark = [pytest.mark.slow, pytest.mark.versions, pytest.mark.usefixtures("without_inductor")]


def shifted():
    """Eager mode saves neither `x` nor the bias. A compiler would save both, and add them again in its backward."""
    return Custom(lambda m, x: m.a((x + m.b.bias).sin() * m.c.bias).cos())


def gradients(s, out, **options):
    return torch.autograd.grad(total(out), [s.model.a.weight, s.model.b.bias, s.model.c.bias], **options)


@torch.no_grad()
def change_bias(s, x):
    s.model.b.bias.clamp_(-0.05, 0.05).add_(0.5)


@torch.no_grad()
def change_input(s, x):
    x.add_(1)


def change_bias_unseen(s, x):
    s.model.b.bias.data.add_(0.5)


def swap_weights(s, x):
    for weight in (s.model.a.weight, s.model.b.bias, s.model.c.bias):
        weight.data = weight.data * 1.05


@pytest.mark.parametrize("change", [change_bias, change_input, change_bias_unseen, swap_weights])
def test_before_every_backward(change, device):
    def script(s):
        for _ in range(STEPS + 2):
            out = s.model(x := s.batch())
            change(s, x)
            yield gradients(s, out)

    if change is change_bias_unseen:
        compare(shifted, script, device, warms_up=False, falls_back="through `.data`")
    else:
        model = compare(shifted, script, device, warms_up=False)
        assert change is swap_weights or report(model).kinds[0].route == fastest_route(device)


def test_an_unsaved_bias_changes_unseen_once(device):
    def script(s):
        out = s.model(x := s.batch())
        change_bias_unseen(s, x)
        yield gradients(s, out)

    compare(shifted, script, device)


@pytest.mark.parametrize("change", [change_bias, change_input, swap_weights])
@pytest.mark.parametrize("order", [1, 2], ids=["a second backward", "second derivatives"])
def test_before_a_backward_that_repeats_the_forward(order, change, device):
    def script(s):
        source = s.batch().requires_grad_()
        out = s.model(x := source * 2)
        change(s, x)
        yield (slopes := gradients(s, out, retain_graph=True, create_graph=order == 2))
        (total(out) + total(slopes)).backward()
        yield source.grad, s.gradients()

    def warm_script(s):
        s.batch = lambda size=6, batch=s.batch: batch(size).requires_grad_()
        yield s.steps(), [*script(s)]

    compare(shifted, warm_script, device, warms_up=False, falls_back="second derivatives" if order == 2 else None)


def test_a_large_weight_that_autocast_has_copied_changes_between_two_backwards(device):
    def build():
        wide = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh())
        return Custom(torch.autocast(device.type, torch.bfloat16)(lambda m, x: m.wide(x)), wide=wide)

    def script(s):
        total(out := s.model(s.batch())).backward(retain_graph=True)
        with torch.no_grad():
            s.model.wide[2].weight.neg_()
        out.sum().backward()
        yield s.gradients()

    compare(build, script, device, tolerance=0.3)


def test_a_second_backward_through_what_the_first_has_not_freed(device):
    def script(s):
        out = s.model(s.batch())
        yield [torch.autograd.grad(out.sum(), layer.weight) for layer in (s.model.a, s.model.b)]

    compare(lambda: Custom(lambda m, x: m.a(x).sin() + m.b(x).cos()), script, device)


def test_a_second_backward_where_nothing_was_saved(device):
    def script(s):
        out = s.model(s.batch())
        out.sum().backward(), out.sum().backward()
        yield s.gradients()

    compare(lambda: Custom(lambda m, x: -(x + m.a.bias - m.b.bias)), script, device)


def test_what_eager_mode_refuses_is_a_runtime_error(device):
    script = Script(hw.compile(shifted().to(device)), device)
    script.steps()
    (loss := total(script.model(script.batch()))).backward(retain_graph=False)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    out = script.model(script.batch())
    with torch.no_grad():
        script.model.a.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_write_through_data_is_no_change_to_autograd(device):
    def forward(m, x):
        m.scale.data.mul_(0.99).add_(0.01 * x.mean())
        return m.a(x).sin()

    def script(s):
        for _ in range(STEPS + 1):
            (total(s.model.b.bias * s.model.scale) + total(s.model(s.batch()))).backward()
            yield s.gradients()
            s.update()

    compare(lambda: Custom(forward, scale=torch.ones(8)), script, device, warms_up=False, falls_back="through `.data`")


def test_a_column_of_a_large_tensor_is_copied_without_its_gaps(device, monkeypatch):
    def script(s):
        table = s.batch(8 * 5000).view(8, -1)
        for step in range(STEPS + 1):
            total(out := s.model(table[:, step : step + 8])).backward()
            yield out, s.gradients()

    def noting(function):
        return lambda *args: extents.append(args[-1].untyped_storage().nbytes()) or function(*args)

    extents = []
    monkeypatch.setattr(buffers.Incoming, "__init__", noting(buffers.Incoming.__init__))
    model = compare(shifted, script, device, warms_up=False)
    assert report(model).kinds[0].route == fastest_route(device) and max(extents, default=0) <= 8 * 8 * 4


def test_a_copy_keeps_any_strides(device):
    base = torch.arange(60.0, device=device)
    for x in (base.view(6, 10)[1::2, 3:5], base[:3, None].expand(3, 4), base.unfold(0, 4, 2), base[:0]):
        copy = copies.copy_of(x)
        assert copy.stride() == x.stride() and copy.equal(x) and private.storage_id(copy) != private.storage_id(x)
