"""Inductor's gradients are as close to float64's as eager mode's are."""

import copy

import pytest
import torch
from torch import nn

import torch_hwsel as hw

from .scripts import STEPS, report

pytestmark = [pytest.mark.slow, pytest.mark.versions]


def test_convolutions_on_the_cpu():
    """In channels-last, the CPU's convolutions add up their products less accurately."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(256, 256, 3, bias=False), nn.Conv2d(256, 256, 3, bias=False))
    x = torch.randn(8, 256, 8, 8)

    def gradients(model, x):
        found = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
        return torch.cat([gradient.flatten() for gradient in found])

    exact, eager = gradients(copy.deepcopy(model).double(), x.double()), gradients(model, x)
    hw.compile(model)
    for _ in range(STEPS):
        ours = gradients(model, x)
    assert report(model).kinds[0].route == "compiled"
    assert (ours - exact).norm() <= 1.25 * (eager - exact).norm()
