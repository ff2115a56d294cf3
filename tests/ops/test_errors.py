"""Bad input names the op and the values."""

import re

import pytest
import torch

import torch_hwsel as hw

from ..conftest import forget


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("name", "shapes", "kwargs", "words"),
    [
        ("add", [(2, 3), (4,)], {}, "(2, 3) and (4,)"),
        ("mul", [(2, 3), (3, 3)], {}, "(2, 3) and (3, 3)"),
        ("matmul", [(2, 3), (4, 5)], {}, "(2, 3) and (4, 5)"),
        ("matmul", [(), (4, 5)], {}, "at least one dimension"),
        ("matmul", [(2, 2, 3), (3, 3, 5)], {}, "batch dimensions"),
        ("linear", [(2, 3), (4, 5)], {}, "x is (2, 3) and weight is (4, 5)"),
        ("linear", [(2, 3), (4, 3), (5,)], {}, "bias of shape (5,)"),
        ("linear", [(2, 3), (4, 3)], {"activation": "swish"}, "'swish'. Use one of none, relu"),
        ("conv2d", [(1, 3, 5, 5), (4, 2, 3, 3)], {}, "needs 2 channels"),
        ("conv2d", [(1, 4, 5, 5), (3, 2, 3, 3)], {"groups": 2}, "groups=2"),
        ("conv2d", [(1, 2, 5, 5), (3, 2, 3, 3)], {"groups": 0}, "groups=0"),
        ("conv2d", [(1, 2, 2, 5), (3, 2, 3, 3)], {}, "does not fit"),
        ("conv2d", [(1, 2, 5, 5), (3, 2, 3, 3), (2,)], {}, "not (2,)"),
        ("conv2d", [(1, 2, 5, 5), (3, 2, 3, 3)], {"stride": 0}, "stride"),
        ("conv2d", [(5, 5), (3, 2, 3, 3)], {}, "3 or 4 dimensions"),
    ],
)
def test_bad_arguments(name, shapes, kwargs, words, grad, place):
    args = [torch.ones(shape, device=place.device, requires_grad=grad) for shape in shapes]
    with pytest.raises((RuntimeError, ValueError), match=f"hwsel.{name}: .*{re.escape(words)}"):
        getattr(torch.ops.hwsel, name)(*args, **kwargs)


@pytest.mark.parametrize("name", ["add", "mul", "matmul", "linear"])
def test_mixed_devices(name, place):
    other = "meta" if place.device.type == "cpu" else "cpu"
    with pytest.raises(RuntimeError, match=f"hwsel.{name}: expected one device.*{place.device}.*{other}"):
        getattr(torch.ops.hwsel, name)(torch.ones(2, 2, device=place.device), torch.ones(2, 2, device=other))


def test_a_cpu_scalar_mixes_with_any_device(place):
    assert torch.ops.hwsel.mul(torch.ones(2, device=place.device), torch.tensor(3.0)).tolist() == [3, 3]


def test_mixed_dtypes_in_a_matmul(place):
    x = torch.ones(2, 2, device=place.device)
    with pytest.raises(RuntimeError, match=r"a is torch\.float32, b is torch\.float16"):
        torch.ops.hwsel.matmul(x, x.half())


def test_an_activation_as_typed(place):
    x = torch.randn(2, 2).to(place.device)
    assert torch.equal(
        torch.ops.hwsel.linear(x, x, None, " GELU-tanh "), torch.ops.hwsel.linear(x, x, None, "gelu_tanh")
    )


def test_unknown_op():
    with pytest.raises(ValueError, match=r"no op 'sub'.*add, attention"):
        hw.kernel_for("sub")


def test_kernels_variable(triton_device, monkeypatch):
    x = torch.ones(2, device=triton_device)
    monkeypatch.setenv("HWSEL_KERNELS", " ATen ")
    forget()
    assert hw.kernel_for("relu", x) == "aten"
    monkeypatch.setenv("HWSEL_KERNELS", "cuda")
    forget()
    with pytest.raises(ValueError, match="HWSEL_KERNELS is 'cuda'"):
        torch.ops.hwsel.relu(x)
