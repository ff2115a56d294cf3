import copy
import warnings

import pytest
import torch
from torch.nn.utils import fusion

import torch_hwsel as hw

from .twins import assert_near


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:`torch.jit.script`")
@pytest.mark.parametrize(
    ("name", "args", "kwargs", "shape"),
    [
        ("Linear", (5, 3), {}, (2, 5)),
        ("Linear", (5, 3, False), {}, (2, 4, 5)),
        ("Conv2d", (4, 6, 3), {"stride": 2, "padding": (1, 2), "groups": 2}, (2, 4, 7, 7)),
        ("Conv2d", (2, 3, (2, 3)), {"padding": "same", "dilation": (1, 2)}, (2, 2, 7, 7)),
        ("Conv2d", (2, 3, 3), {"padding": "valid", "bias": False}, (2, 7, 7)),
        ("Conv2d", (2, 3, 3), {"padding": (1, 2), "padding_mode": "reflect"}, (2, 2, 7, 7)),
    ],
)
def test_layers_match_torchs_eagerly_and_scripted(name, args, kwargs, shape, place):
    theirs = getattr(torch.nn, name)(*args, **kwargs)
    ours = getattr(hw.nn, name)(*args, **kwargs, activation="relu")
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(shape)
    assert_near(ours.to(place.device)(x.to(place.device)), theirs.double()(x.double()).relu())
    if hasattr(torch.jit, "script"):  # gone from torch 2.16
        assert_near(torch.jit.script(ours)(x.to(place.device)), theirs(x.double()).relu())
    assert "activation=relu" in repr(ours)


def test_an_unknown_activation_fails_at_construction():
    with pytest.raises(ValueError, match=r"hw\.nn\.Linear: unknown activation 'elu'"):
        hw.nn.Linear(2, 2, activation="elu")


def fold_norm(layer):
    if isinstance(layer, torch.nn.Linear):
        return fusion.fuse_linear_bn_eval(layer.eval(), torch.nn.BatchNorm1d(2).eval())
    return fusion.fuse_conv_bn_eval(layer.eval(), torch.nn.BatchNorm2d(2).eval())


def add_lora(layer):
    peft = pytest.importorskip("peft")
    return peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=["0"]), torch.nn.Sequential(layer))


@pytest.mark.parametrize("make", [hw.nn.Linear, lambda *args, **kwargs: hw.nn.Conv2d(*args, 1, **kwargs)])
@pytest.mark.parametrize(
    ("tool", "words"), [(fold_norm, "batch norm"), pytest.param(add_lora, "adapter", marks=pytest.mark.slow)]
)
def test_a_tool_that_takes_an_activated_layer_for_a_linear_map_gets_a_warning(tool, words, make):
    with pytest.warns(hw.HwselWarning, match=f"ends in relu, so .*{words}"):
        tool(make(2, 2, activation="relu"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", hw.HwselWarning)
        tool(make(2, 2))
        layer = copy.deepcopy(torch.nn.Sequential(make(2, 2, activation="relu")))[0]
        layer.weight = torch.nn.Parameter(layer.weight * 2)
