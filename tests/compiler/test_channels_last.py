"""A convolutional net runs in channels-last, and the script cannot tell."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_hwsel.compiler.passes import channels_last

from .scripts import compare
from .test_models import SECOND, penalty

pytestmark = [pytest.mark.slow, pytest.mark.versions, pytest.mark.usefixtures("without_inductor")]


class Residual(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.wide, self.norm = nn.Conv2d(4, 4, 3, padding=1, groups=groups, bias=False), nn.BatchNorm2d(4)
        self.narrow = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        out = self.narrow(F.silu(self.norm(self.wide(x)), inplace=True))
        out += x
        return torch.sigmoid(out) * 2


class ConvNet(nn.Module):
    """`function(self, features)` runs the blocks."""

    def __init__(self, function, groups=1):
        super().__init__()
        self.stem, self.function = nn.Conv2d(1, 4, 3, padding=1), function
        self.blocks = nn.Sequential(*(Residual(groups) for _ in range(4)))

    def forward(self, x):
        return self.function(self, self.stem(x.view(-1, 1, 2, 4)))


def writes_through_an_old_name(m, x):
    new = old = m.blocks(x) * 2
    new += 1
    new.mul_(0.25)
    return old + 1


def adds_to_an_outsider(m, x):
    total = torch.ones(x.shape, device=x.device)
    view = total.view(-1)
    total += m.blocks(x)
    total.mul_(2)
    return view.sin()


def writes_by_position(m, x):
    old = m.blocks(x) + 3
    F.hardtanh(old, 0.0, 4.0, True).mul_(0.25)
    return old + 1


def returns_a_feature_map(m, x):
    return (middle := m.blocks[:2](x)), m.blocks[2:](middle)


# Each has whether it is turned.
NETS = {
    "an image": (lambda: ConvNet(lambda m, x: m.blocks(x)), True),
    "a view": (lambda: ConvNet(lambda m, x: m.blocks(x).view(-1).sin()), True),
    "pooled": (lambda: ConvNet(lambda m, x: F.adaptive_avg_pool2d(m.blocks(x), 1)), True),
    "depthwise": (lambda: ConvNet(lambda m, x: m.blocks(x), groups=4), True),
    "padded": (lambda: ConvNet(lambda m, x: m.blocks[2:](nn.ZeroPad2d(1)(F.pad(m.blocks[:2](x), (0, 1))))), True),
    "an old name": (lambda: ConvNet(writes_through_an_old_name), True),
    "in place, by position": (lambda: ConvNet(writes_by_position), True),
    "an outsider": (lambda: ConvNet(adds_to_an_outsider), True),
    "indices": (lambda: ConvNet(lambda m, x: F.max_pool2d(m.blocks(x), 2, return_indices=True)[0]), False),
    "grouped": (lambda: ConvNet(lambda m, x: m.blocks(x), groups=2), False),
    "a feature map": (lambda: ConvNet(returns_a_feature_map), False),
    "already turned": (lambda: ConvNet(lambda m, x: m.blocks(x)).to(memory_format=torch.channels_last), False),
}


@pytest.fixture(autouse=True)
def _turns_on_this_device(device, monkeypatch, request):
    monkeypatch.setattr(channels_last, "DEVICE_TYPES", [device.type])
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # On images this small, threads mostly wait for each other.


@pytest.mark.parametrize("name", NETS)
def test_values_and_strides_are_eagers(name, device, partitions):
    def habit(s):
        outputs, gradients = s.step()
        yield outputs, [t.stride() for t in (outputs if isinstance(outputs, tuple) else [outputs])]
        yield gradients, [each.is_contiguous() for each in gradients]
        yield from penalty(s)

    build, is_turned = NETS[name]
    compare(build, habit, device, falls_back=SECOND)
    formats = {node.kwargs.get("memory_format") for graph in partitions for node in graph.graph.nodes}
    assert (torch.channels_last in formats) == is_turned


def test_its_blocks_compile_once(device, partitions):
    compare(NETS["a view"][0], lambda s: s.steps(1), device)
    convolutions = [graph.graph.find_nodes(op="call_function", target=torch.conv2d) for graph in partitions]
    assert sum(map(len, convolutions)) <= 5  # The stem's, a block's, and those of the last one, which turns back.


class Attending(Residual):
    """As in a UNet, repeated blocks without convolutions lie between the convolutions."""

    def __init__(self):
        super().__init__(groups=2)
        self.inner = nn.ModuleList(
            [nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(4, 4), nn.Tanh())])]
        )

    def forward(self, x):
        return self.inner[0](super().forward(x))


def test_a_block_that_stays_whole_keeps_those_inside_it(device, partitions):
    def build():
        (net := ConvNet(lambda m, x: m.blocks(x))).blocks = nn.Sequential(*(Attending() for _ in range(3)))
        return net

    compare(build, lambda s: s.steps(1), device)
    assert len(partitions) == 1
