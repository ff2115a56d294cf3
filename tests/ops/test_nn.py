import pytest
import torch

import torch_hwsel as hw

from .twins import assert_near


@pytest.mark.filterwarnings("ignore:Using padding='same'")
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
def test_state_dicts_interchange(name, args, kwargs, shape, place):
    theirs = getattr(torch.nn, name)(*args, **kwargs)
    ours = getattr(hw.nn, name)(*args, **kwargs, activation="relu")
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(shape)
    assert_near(ours.to(place.device)(x.to(place.device)), theirs.double()(x.double()).relu())
    assert "activation=relu" in repr(ours)


def test_an_unknown_activation_fails_at_construction():
    with pytest.raises(ValueError, match=r"hw\.nn\.Linear: unknown activation 'elu'"):
        hw.nn.Linear(2, 2, activation="elu")
