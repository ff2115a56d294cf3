"""Real kernels, compiled for Hopper and launched on fake_cuda.c. test_launch.py runs these in a new process."""

import ctypes
import re
import struct
import threading
import uuid
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import torch_hwsel as hw
from hwsel_kernels.runtime import _private, launch, rehearsal, tape
from torch_hwsel import _torch_private as torch_private
from torch_hwsel.ops import front
from torch_hwsel.overrides.override import Override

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


def watch(run):
    """Returns a function that gives the last launch's parameters, at the sizes that the kernel's PTX declares."""
    ptx = run.compile(*arguments(OUT, BASE)).asm["ptx"]
    declared = re.findall(r"\.param .*?\.[a-z](\d+) .*?mixed_param_\d+(?:\[(\d+)\])?[,\n]", ptx)
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    variable(ctypes.c_int * 256, "sizes")[: len(sizes)] = sizes
    return lambda: [bytes(variable(ctypes.c_char * 128 * 256, "parameters")[i])[:n] for i, n in enumerate(sizes)]


def parameters(out, base, scale=0.5):
    FLOAT16, SWIZZLE_128B = 6, 3
    tensor_map = struct.pack("16Q", FLOAT16, 2, base.data_ptr(), 64, 20, 144, 64, 16, SWIZZLE_128B, *[0] * 7)
    numbers = zip("iiqqfqqqqfiQQ", (20, 64, 72, 1, scale, -7, 2**35, 9, 2**40, 0.25, 48, 0, 0), strict=True)
    return [struct.pack("Q", out.data_ptr()), tensor_map, *(struct.pack(*pair) for pair in numbers)]


def test_the_driver_gets_each_parameter(host):
    run = prepared()
    run(1, *arguments(torch.ones(16), BASE.clone(), 3.0))
    seen, shared, run._through_triton = watch(run), run.compile(*arguments(OUT, BASE)).metadata.shared, None
    worker = threading.Thread(target=run, args=(5, *arguments(OUT, BASE)))  # which has no context yet
    worker.start(), worker.join()
    assert seen() == parameters(OUT, BASE)
    assert list(variable(ctypes.c_uint64 * 5, "launched")) == [2, 5, 64, shared, 71]
    assert variable(ctypes.c_int, "allowed_shared").value == shared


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


@pytest.fixture
def fronted(host, monkeypatch):
    """Overrides the CPU's addmm with `take`, behind the front. Returns the calls that reach Python."""
    monkeypatch.setattr(torch_private, "current_stream_in_c", lambda: DRIVER.current_stream)
    front.load(waits=True)
    assert not front.failure
    aten = torch.library.Library("aten", "IMPL")

    def install(take, overload="addmm"):
        reached = []
        listed = lambda keyset, *args, **kwargs: (reached.append(args), take(*args, **kwargs))[1]  # noqa: E731
        with torch_private.overriding_kernels():
            Override(overload, listed, repeats_as=str(uuid.uuid4())).install(aten, "CPU")
        return reached

    yield install
    front.uninstall()
    torch_private.unregister(aten)


def test_the_front_repeats_a_refusal_until_something_differs(fronted):
    reached, x = fronted(lambda *args, **kwargs: "no"), torch.ones(5, 4)
    a, variants = x[:4], [x[:4].T, x[:4].double(), x.flatten()[1:17].view(4, 4), torch.ones(2, 2)]
    for _ in range(3):
        assert torch.addmm(a, a, a).unique() == 5 and torch.addmm(a, a, a, beta=0.5).unique() == 4.5
        for other in variants:
            torch.addmm(other, other, other)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.addmm(a, a, a)
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.addmm(a, a, x)
    assert len(reached) == 8 and hw.acceleration().ops["addmm"].reasons == {"no": 24}


@pytest.mark.parametrize("overload", ["addmm", "addmm.out"])
def test_the_front_plays_a_tape_on_new_tensors(overload, fronted):
    run, new = prepared(), launch.allocator(torch.device("cpu"), (4, 8), torch.float32, (1, 4))

    def take(bias, a, b, *, alpha=1, out=None):
        run(2, *arguments(new(), a))
        run(3, *arguments(out := new() if out is None else out, b, alpha))
        return out

    reached, seen = fronted(take, overload), watch(run)
    for alpha in (2.5, 0.1, 1 / 3):  # a float may change at each call, as a batch norm's momentum can
        a, b, before = BASE.clone(), BASE.clone(), variable(ctypes.c_int, "launches").value
        given = {"out": new()} if "." in overload else {}
        out = torch.addmm(OUT, a, b, alpha=alpha, **given)
        assert seen() == parameters(out, b, alpha) and variable(ctypes.c_int, "launches").value == before + 2
        assert out is given.get("out", out) and (out.shape, out.stride(), out.dtype) == ((4, 8), (1, 4), torch.float32)
    assert len(reached) == 1 and list(variable(ctypes.c_uint64 * 5, "launched"))[1::3] == [3, 99]
    if given:
        torch.addmm(torch.empty(0).set_(out.untyped_storage(), 0, (32,)), a, b, alpha=2.5, out=out)
        assert len(reached) == 2


@pytest.mark.parametrize("fault", ["copies", "spoils", "shares"])
def test_a_call_that_no_tape_can_hold_stays_in_python(fault, fronted):
    run, new = prepared(), launch.allocator(torch.device("cpu"), (32,), torch.float32)

    def take(bias, a, b):
        run(1, *arguments(out := new(), b.clone() if fault == "copies" else b))
        if fault == "spoils":
            tape.spoil()
        return out

    reached = fronted(take)
    for _ in range(3):
        torch.addmm(OUT, BASE, BASE if fault == "shares" else BASE.clone())
    assert len(reached) == 3
