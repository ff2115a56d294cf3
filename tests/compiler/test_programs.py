"""Small random programs of views, in-place ops, buffers, pooling and resizing, through the device's real compiler."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .scripts import STEPS, compare, report, total

pytestmark = [pytest.mark.slow, pytest.mark.versions]


def _write_rows(m, x):
    x = x.clone()
    x[:, :, 1:] = x[:, :, :-1].clone()
    return x


def _write_through_a_view(m, x):
    x = x * m.gain
    x.transpose(2, 3)[:, 0].mul_(0.5)
    return x


def _in_place_after_an_idle_op(m, x):
    x = x + m.gain
    return F.dropout(x, 0.0).relu_() + x


def _remember(m, x):
    state = m.history.slice_scatter(x.detach().mean((0, 2, 3))[None], 0, 1, 2)
    m.history.copy_(state)
    m.kept.append(state)
    return x


def _shift_history(m, x):
    m.history[1:] = m.history[:-1].clone()
    m.history[0] = x.detach().amax((0, 2, 3))
    return x + m.history.mean(0)[:, None, None]


def _keep_an_equal_copy(m, x):
    m.kept.append(x.detach() / 1.0)
    return x


STEPS_OF_A_PROGRAM = [
    lambda m, x: x.transpose(2, 3),
    lambda m, x: x[:, :, 1:] if x.shape[2] > 3 else x,
    lambda m, x: x.flip(3).reshape(x.shape),
    lambda m, x: x[:, :1].expand_as(x) * x,
    lambda m, x: m.norm(x),
    lambda m, x: F.dropout(x, 0.25),
    lambda m, x: F.avg_pool2d(x, 2, 2, ceil_mode=True),
    lambda m, x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) if min(x.shape[2:]) > 2 else x,
    lambda m, x: F.max_pool2d(x, 2, 2, ceil_mode=True),
    lambda m, x: F.adaptive_avg_pool2d(x, (5, 3)),
    lambda m, x: F.interpolate(x, scale_factor=1.5),
    lambda m, x: F.interpolate(x, (7, 5), mode="bilinear"),
    lambda m, x: F.pad(x, (1, 0, 0, 2), value=0.5),
    _write_rows,
    _write_through_a_view,
    _in_place_after_an_idle_op,
    _remember,
    _shift_history,
    _keep_an_equal_copy,
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.steps = random.Random(seed).sample(STEPS_OF_A_PROGRAM, 5)
        self.gain, self.norm = nn.Parameter(torch.rand(2, 1, 1) + 0.5), nn.BatchNorm2d(2)
        self.history, self.kept = nn.Buffer(torch.zeros(3, 2)), []

    def forward(self, x):
        self.kept = []
        x = x * self.gain
        for step in self.steps:
            x = step(self, x)
        return x.sin(), self.kept


def script(s):
    for _ in range(STEPS + 1):
        out, kept = s.model(x := s.batch(49).view(4, 2, 7, 7))
        total(out).backward()
        yield out, [each.clone() for each in kept], s.gradients()
        s.update()
        for each in kept:  # Where eager mode gives new memory, nothing else may see this.
            each.add_(1)
        yield x, kept, s.model.history.clone()


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program(seed, device, request, lenient):
    """A part may take the slower route where the compiler is wrong. `--programs` tries more."""
    for each in range(seed, request.config.getoption("--programs"), 4):
        model = compare(lambda each=each: Program(each), script, device, False, falls_back="1 compile in")
        assert report(model).kinds[0].route != "eager" or "disagrees" in str(report(model)), str(report(model))
