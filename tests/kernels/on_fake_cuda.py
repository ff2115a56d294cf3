"""Real kernels, compiled for Hopper and launched on fake_cuda.c. test_launch.py runs these in a new process."""

import ctypes
import re
import struct
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from hwsel_kernels.runtime import _private, launch, rehearsal

from .compile_ahead import AbsentDriver

DRIVER, CARD = ctypes.CDLL("libcuda.so.1"), torch.device("cuda:1")


@triton.jit
def mixed(out, absent, source, scale, count, sizes, one, wide, ratio, steps, FLAG: tl.constexpr):
    total = source.load([0, 0]).to(tl.float32) * scale * ratio + count + sizes[0] + sizes[1][0] + one + wide + steps[1]
    tl.store(out + tl.arange(0, 16), tl.sum(total, 1))


def variable(kind, name):
    return kind.in_dll(DRIVER, name)


@pytest.fixture
def host(monkeypatch):
    """CUDA's current device, whose stream is 70 more than its index."""
    host = SimpleNamespace(current=1)

    class device:
        def __init__(self, which):
            self.index = getattr(which, "index", which)

        def __enter__(self):
            self.before, host.current = host.current, self.index

        def __exit__(self, *exception):
            host.current = self.before

    triton.runtime.driver.set_active(AbsentDriver("sm_90"))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: host.current)
    monkeypatch.setattr(_private, "cuda_shortcuts", lambda: (lambda: host.current, lambda index: 70 + index, None))
    return host


def prepared(device=CARD):
    return launch.Launch(mixed, device, 1, 2**40, 0.25, (1, 48), True, warps=2)


def arguments(out, base, scale=0.5):
    return out, None, launch.describer((20, 64), (72, 1), (16, 64), base.dtype)(base), scale, -7, (2**35, (9,))


OUT, BASE = torch.ones(32), torch.ones(20, 72, dtype=torch.float16)


def test_the_driver_gets_each_parameter_that_the_ptx_declares(host):
    run = prepared()
    run(1, *arguments(torch.ones(16), BASE.clone(), 3.0))
    compiled = run.compile(*arguments(OUT, BASE))
    declared = re.findall(r"\.param .*?\.[a-z](\d+) .*?mixed_param_\d+(?:\[(\d+)\])?[,\n]", compiled.asm["ptx"])
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    variable(ctypes.c_int * 256, "sizes")[: len(sizes)] = sizes
    run._through_triton = None
    worker = threading.Thread(target=run, args=(5, *arguments(OUT, BASE)))  # which has no context yet
    worker.start(), worker.join()

    seen = [
        bytes(row)[:size] for row, size in zip(variable(ctypes.c_char * 128 * 256, "parameters"), sizes, strict=False)
    ]
    FLOAT16, SWIZZLE_128B = 6, 3
    tensor_map = struct.pack("16Q", FLOAT16, 2, BASE.data_ptr(), 64, 20, 144, 64, 16, SWIZZLE_128B, *[0] * 7)
    numbers = zip("iiqqfqqqqfiQQ", (20, 64, 72, 1, 0.5, -7, 2**35, 9, 2**40, 0.25, 48, 0, 0), strict=True)
    assert seen == [struct.pack("Q", OUT.data_ptr()), tensor_map, *(struct.pack(*pair) for pair in numbers)]
    assert list(variable(ctypes.c_uint64 * 5, "launched")) == [2, 5, 64, compiled.metadata.shared, 71]
    assert variable(ctypes.c_int, "allowed_shared").value == compiled.metadata.shared


def test_a_misaligned_tensor_or_another_current_device_goes_the_long_way(host, monkeypatch):
    run, slow, through = prepared(), [], launch.Launch._through_triton
    monkeypatch.setattr(launch.Launch, "_through_triton", lambda *args: (slow.append(turn), through(*args)))
    before = variable(ctypes.c_int, "launches").value
    for turn, (out, host.current) in enumerate([(OUT[1:], 1), (OUT, 1), (OUT, 1), (OUT[1:], 1), (OUT, 0), (OUT, 1)]):  # noqa: B007
        run(1, *arguments(out, BASE))
    run(0, *arguments(OUT, BASE))
    assert slow == [0, 1, 3, 4] and variable(ctypes.c_int, "launches").value == before + 6


def test_faults_raise(host):
    run, args = prepared(), arguments(OUT, BASE)
    run(1, *args)
    for wrong in (args[:-1], (*args, 1), (OUT, OUT, *args[2:]), (*args[:4], 0.5, args[5]), (None, *args[1:])):
        with pytest.raises((TypeError, AttributeError)):
            run(1, *wrong)
    variable(ctypes.c_int, "failure").value = 1
    with pytest.raises(RuntimeError, match="out of luck"):
        run(1, *args)
    variable(ctypes.c_int, "failure").value = 0


def test_a_rehearsal_compiles_in_a_thread_and_launches_nothing(host, monkeypatch):
    threads, before = [], variable(ctypes.c_int, "launches").value
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **facts: threads.append(threading.current_thread())
    )
    base = BASE.bfloat16()  # a form that no other test compiles
    with rehearsal.on(CARD):
        prepared(rehearsal.META)(1, *arguments(rehearsal.like(OUT), rehearsal.like(base)))
    assert variable(ctypes.c_int, "launches").value == before
    prepared()(1, *arguments(OUT, base))
    assert len(threads) == 1 and threads[0] is not threading.current_thread()
    assert variable(ctypes.c_int, "launches").value == before + 1
