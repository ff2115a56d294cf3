import copy
import pickle

import pytest
import torch
from torch.nn.utils import fusion

import torch_hwsel as hw

from .references import assert_near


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
def test_a_tool_that_takes_an_activated_layer_for_a_linear_map_is_refused(tool, words, make):
    with pytest.raises(hw.HwselError, match=f'ends in relu, and .*{words}.*activation="none"'):
        tool(pickle.loads(pickle.dumps(make(2, 2, activation="relu"))))
    tool(make(2, 2))
    layer = copy.deepcopy(make(2, 2, activation="relu").eval())
    layer.weight = torch.nn.Parameter(layer.weight * 2)


def test_a_norm_folded_into_torchs_layer_may_move_into_an_activated_one():
    conv, norm, x = torch.nn.Conv2d(2, 2, 1).eval(), torch.nn.BatchNorm2d(2).eval(), torch.randn(1, 2, 3, 3)
    norm.running_mean.fill_(0.5)
    ours, folded = hw.nn.Conv2d(2, 2, 1, activation="relu"), fusion.fuse_conv_bn_eval(conv, norm)
    ours.weight, ours.bias = folded.weight, folded.bias
    torch.testing.assert_close(ours(x), norm(conv(x)).relu())


@pytest.mark.parametrize("name", ["linear1", "linear2"])
@pytest.mark.parametrize("activated_later", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_activation_survives_the_encoders_inference_path(name, activated_later):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), 2)
    ours = hw.nn.Linear(16, 16, activation="none" if activated_later else "tanh")
    setattr(encoder.layers[1], name, ours)
    ours.activation = "Tanh"
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = copy.deepcopy(encoder).eval()(x, src_key_padding_mask=padding)
    torch.testing.assert_close(actual[~padding], expected[~padding])


def test_multihead_attention_refuses_an_activated_projection():
    attention = torch.nn.MultiheadAttention(8, 2)
    with pytest.raises(hw.HwselError, match="without calling it"):
        attention.out_proj = hw.nn.Linear(8, 8, activation="relu")
    attention.out_proj = ours = hw.nn.Linear(8, 8)
    with pytest.raises(hw.HwselError, match="without calling it"):
        ours.activation = "relu"
    assert ours.activation == "none"
    attention.out_proj = torch.nn.Linear(8, 8)
    ours.activation = "relu"
