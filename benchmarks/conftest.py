"""Every benchmark runs on each device present, and times its peers in turns with it."""

import collections
import contextlib
import functools
import os
import statistics
import time

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel._dispatch import cpp

from . import timing

_STARTS_COLD = "TRITON_CACHE_DIR" not in os.environ


def _devices():
    native = ("cuda", "xpu", "mps")  # counting, unlike is_available(), leaves the driver cold for test_cold_start
    return [torch.device("cpu")] + [torch.device(k, i) for k in native for i in range(getattr(torch, k).device_count())]


@pytest.fixture(scope="session", autouse=True)
def _empty_kernel_cache(tmp_path_factory):
    """So that a first call includes compiling. With a cache that the user names, first calls are not recorded."""
    if _STARTS_COLD:
        os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(params=_devices(), ids=str)
def device(request):
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    if request.param.type == "cuda":
        torch.cuda.set_device(request.param)
        torch.cuda.empty_cache()
    return request.param


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("a CUDA workload")
    cpp.load(waits=True)  # as a longer run, or any but the first, would have it
    return device


@pytest.fixture
def kernel(device):
    """The kernel that must run on this device."""
    return {"cuda": "triton", "xpu": "triton"}.get(device.type, "aten")


@functools.cache
def _limits(device):
    """What this device reaches on a large copy and a large bfloat16 matmul, in this run."""
    if device.type != "cuda":
        return {}
    x = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
    big = torch.empty(2, 2**30, device=device, dtype=torch.uint8)
    copy = timing.batch(big[0].copy_, [(big[1],)], device, 0.01, graph=False).seconds()
    matmul = timing.batch(torch.mm, [(x, x)], device, 0.01, graph=False).seconds()
    card = torch.cuda.get_device_properties(device)
    special = 16 * card.multi_processor_count * card.clock_rate * 1e3  # exp and log: 16 a clock on each multiprocessor
    return {"bytes": big.nbytes / copy, "flops": 2 * 8192**3 / matmul, "special": special}


def relative_error(actual, exact):
    if isinstance(actual, tuple | list):
        actual, exact = (torch.cat([t.flatten().double() for t in side]) for side in (actual, exact))
    return ((actual.to(exact.device).double() - exact).norm() / exact.norm()).item()


@pytest.fixture
def race(benchmark, device):
    """Check `ours` and its peers against `exact`, then time them in alternating batches.

    On CUDA, `replay` times them from a CUDA graph as well as call by call. `work` is the bytes or
    tensor-core operations that the job needs, for its share of the device's limit. `under` gives
    a contender a context to run in, which is entered outside its time. The peers in `waiting` wait for
    the device, so no graph can hold them. A batch takes about `seconds`.
    """

    def run(
        group,
        case,
        ours,
        peers,
        args=(),
        *,
        exact=None,
        within=None,
        work=None,
        replay=True,
        rounds=9,
        seconds=None,
        under=(),
        waiting=(),
        **info,
    ):
        contenders = {"hwsel": ours, **peers}
        under = collections.defaultdict(lambda: contextlib.nullcontext, under)
        start = time.perf_counter()
        with under["hwsel"]():
            first = ours(*args)
        timing.synchronize(device)
        first_call = time.perf_counter() - start
        if exact is not None:
            info["errors"] = {}
            for name, function in contenders.items():
                with under[name]():
                    info["errors"][name] = relative_error(function(*args), exact)
            assert relative_error(first, exact) <= within
        del first

        sets = timing.rotation(args)
        modes = ["eager", "replayed"] if replay and device.type == "cuda" else ["eager"]
        seconds = seconds or (0.05 if device.type == "cpu" else 0.008)
        rounds *= 5 if device.type == "cpu" else 1  # page faults make a CPU's times far noisier
        for mode in modes:
            batches = {}
            for name, function in contenders.items():
                with under[name]():
                    batches[name] = timing.batch(
                        function, sets, device, seconds, mode == "replayed" and name not in waiting
                    )
            samples = {name: [] for name in contenders}

            def turn(names, batches=batches, samples=samples):
                for name in names:
                    with under[name]():
                        samples[name].append(batches[name].seconds())

            if mode == modes[-1]:
                benchmark.pedantic(lambda: turn(["hwsel"]), setup=lambda: turn(peers), rounds=rounds)
                info["calls_per_round"] = batches["hwsel"].calls
            else:
                for _ in range(rounds):
                    turn(contenders)
            info[mode] = {name: statistics.median(times) for name, times in samples.items()}

        best = info[modes[-1]]["hwsel"]
        limits = _limits(device)
        if work and limits:
            info["share"] = max(amount / best / limits[unit] for unit, amount in work.items())
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else hw.device_info(device).name
        benchmark.group = f"{group} on {device}"
        compiling = {"first_call": info.pop("first_call", first_call), "stall": info.pop("stall", None)}
        info |= {key: seconds for key, seconds in compiling.items() if seconds and _STARTS_COLD}
        benchmark.extra_info.update(
            info, group=group, case=case, device=f"{name} ({device.type})", torch=torch.__version__
        )

    return run
