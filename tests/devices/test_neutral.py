"""The calls that take any device. Those on wgpu are in tests/wgpu/."""

import re
import time

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.devices.selection import neutral

from ..children import python
from .conftest import card


@pytest.fixture(autouse=True)
def _fresh():
    yield
    neutral._native_half.cache_clear()


def test_each_call_on_each_device(place):
    device = place.device
    draws = [torch.rand(3, device=device, generator=hw.generator(name, 5)) for name in (device, f" {device}".upper())]
    assert torch.equal(*draws)
    hw.peak_memory(device, reset=True)
    with hw.timer(device) as timing:
        time.sleep(0.01)
        torch.ones(1 << 20, device=device)
    hw.empty_cache(device)
    assert timing.seconds >= 0.01
    assert hw.peak_memory(device) is None if device.type in ("cpu", "mps") else hw.peak_memory(device) >= 4 << 20


def test_the_timer_waits_at_both_ends(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: (waits.append(device), time.sleep(0.01)))
    with hw.timer("rocm:1") as timing:
        assert waits == [torch.device("cuda:1")]
    assert len(waits) == 2 and timing.seconds >= 0.01


@pytest.mark.parametrize(
    ("flags", "dtype"), [("avx2", torch.float32), ("avx512_fp16", torch.float16), ("amx_bf16", torch.bfloat16)]
)
def test_mixed_precision_follows_the_hardware(flags, dtype, bare):
    neutral._native_half.cache_clear()
    bare("proc", cpuinfo=f"flags : {flags}")
    with hw.autocast("cpu"):
        assert (torch.eye(2) @ torch.eye(2)).dtype == dtype
    assert hw.grad_scaler("cpu").is_enabled() == (dtype == torch.float16)
    with hw.autocast("cpu", "bf16"), hw.autocast("cpu", torch.float32):
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


def test_each_card_gets_its_own_half_type(nvidia):
    neutral._native_half.cache_clear()
    nvidia(card(), card("T4", 75, 40))
    assert [neutral._half(torch.device("cuda", i), None) for i in (0, 1)] == [torch.bfloat16, torch.float16]


def test_bad_arguments():
    for call, words in (
        (lambda: hw.synchronize("cdua"), "unknown backend"),
        (lambda: hw.synchronize("cpu,cuda"), "one device"),
        (lambda: hw.autocast("cpu", torch.int8), "not int8"),
    ):
        with pytest.raises(ValueError, match=words):
            call()


def check_the_example(device, **variables):
    output = python("examples/any_device.py", HWSEL_DEVICE=device, **variables).stdout
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert f"device: {device}" in output and last < first / 4
    return output


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_example(device):
    check_the_example(device)
