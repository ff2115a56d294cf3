"""What `benchmarks.compare` times. It calls only the public API, so it runs on any commit that has the feature."""

import collections
import functools
import itertools
import random
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

import torch_hwsel as hw

from . import bridge, models, timing

Cases = dict[str, Callable[[], Any]]
_COMPILING_CALLS = 6  # The last of these compiles, which needs no GPU. The next one tunes kernels, which does.
_SETTLING_CALLS = 30  # After these, hw.compile has chosen its route.


def _both_ways(op: Callable[..., torch.Tensor], *args: Any) -> Callable[[], Any]:
    wanted = [arg.requires_grad_() for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
    gradient = torch.randn_like(op(*args))
    return lambda: torch.autograd.grad(op(*args), wanted, gradient)


def _ops(device: torch.device) -> Cases:
    """At a size that the host bounds, and at one that the device does."""
    ops, cases = torch.ops.hwsel, {}
    new = functools.partial(torch.randn, device=device)
    for n in (64, 256 if device.type == "cpu" else 4096):
        image = 2 + n // 64, 64, 28, 28
        calls = {name: (new(n, n),) for name in ("relu", "sigmoid", "tanh")}
        calls |= {name: (new(n, n), new(n, n)) for name in ("add", "mul", "eml", "matmul")}
        calls |= {
            "linear": (new(n, n), new(n, n), new(n), "gelu"),
            "conv2d": (new(image), new(64, 64, 3, 3), new(64)),
            "attention": (new(2, 4, n, 64), new(2, 4, n, 64), new(2, 4, n, 64)),
            "layer_norm": (new(n, n), [n], new(n), new(n)),
            "group_norm": (new(image), 8, new(64), new(64)),
            "batch_norm": (new(image), None, None, new(64), new(64), True),
            "cross_entropy": (new(n, n), torch.randint(n, (n,), device=device)),
        }
        cases |= {f"{name}, both ways, size {n}": _both_ways(getattr(ops, name), *args) for name, args in calls.items()}
    return cases | {"best_device again": hw.best_device}


def _forests(device: torch.device) -> Cases:
    cases = {}
    for trees, rows in [(64, 500)] + ([] if device.type == "cpu" else [(1500, 20_000)]):
        forest = hw.eml.Forest.random(trees, 4, 4, full=True).to(device)
        x, y = torch.rand(rows, 4, device=device) + 0.5, torch.randn(rows, device=device)
        cases[f"forest forward, {trees}x{rows}"] = functools.partial(torch.no_grad()(forest), x)
        cases[f"forest gradient, {trees}x{rows}"] = _both_ways(
            lambda _, f=forest, x=x, y=y: f.mse(x, y), forest.constants
        )
    return cases


def _job(build: Callable[[], models.Job], device: torch.device) -> models.Job:
    with device:
        return build()


def _training(line: str, build: Callable[[], models.Job], varies: bool, device: torch.device) -> Cases:
    """`hw.compile` has bfloat16 on a GPU, and `accelerate` has float32."""
    job = _job(build, device)
    if line == "accelerate":
        hw.accelerate()
    else:
        hw.compile(job.model)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=line == "compile" and device.type == "cuda")
    step = models.stepper(job.model, autocast(job.loss), fused=True)
    if not varies:
        return {"": lambda: step(*job.batch)}
    with device:
        batches = itertools.cycle([models.bert_batch(n) for n in random.Random(0).sample(range(60, 200), 40)])
    return {"": lambda: step(*next(batches))}


def _generation(cache: str, device: torch.device) -> Cases:
    job = _job(models.small_gpt2 if device.type == "cpu" else models.gpt2, device)
    model, prompt = hw.compile(job.model.eval()), job.batch[0][:1, :32]
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "use_cache": True, "pad_token_id": 0, "disable_compile": True}
    mask = torch.ones_like(prompt)
    return {"": lambda: model.generate(prompt, attention_mask=mask, cache_implementation=cache, **options)}


def _on_wgpu(case: str, is_compiled: bool, device: torch.device) -> Cases:
    return {"": bridge.workload(case, device, is_compiled)}


def _first_steps(line: str, lengths: list[int], device: torch.device) -> float:
    with device:
        job = models.small_bert() if device.type == "cpu" else models.bert()
        batches = [[t[: len(job.batch[0])] for t in models.bert_batch(length)] for length in lengths]
    step = models.stepper(job.model, job.loss)
    with hw.timer(device) as timer:
        hw.accelerate() if line == "accelerate" else hw.compile(job.model)
        for batch in batches:
            step(*batch)
    return timer.seconds


def _process(*arguments: str) -> Callable[[], Any]:
    return functools.partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def _commands(device: torch.device) -> Cases:
    return {
        "best_device in a new process": _process("-c", "import torch_hwsel as hw; hw.best_device()"),
        "hwsel list": _process("-m", "torch_hwsel", "list"),
    }


def groups(device_type: str) -> dict[str, Callable[[torch.device], Cases]]:
    """Each has a process of its own."""
    if device_type == "wgpu":
        found = {f"eager, {case}": (case, False) for case in (bridge.SMALL, bridge.MOBILENET, bridge.GPT2)}
        found |= {f"compile, {case}": (case, True) for case in (bridge.MOBILENET, bridge.GPT2)}
        return {name: functools.partial(_on_wgpu, *arguments) for name, arguments in found.items()}
    builds = models.ON_A_CPU if device_type == "cpu" else models.MODELS
    steps = {f"compile, {name}": ("compile", build, False) for name, build in builds.items()}
    if device_type != "cpu":
        steps |= {f"{line}, BERT on random lengths": (line, models.bert, True) for line in ("compile", "accelerate")}
        chosen = [name for name in builds if name.startswith(("GPT-2", "ResNet", "MLP"))]
        steps |= {f"accelerate, {name}": ("accelerate", builds[name], False) for name in chosen}
    return {
        "ops": _ops,
        "forests": _forests,
        **{name: functools.partial(_training, *arguments) for name, arguments in steps.items()},
        **{f"generate, {cache} cache": functools.partial(_generation, cache) for cache in ("dynamic", "static")},
        "commands": _commands,
    }


def stalls(device_type: str) -> dict[str, Callable[[torch.device], float]]:
    """BERT's first float32 steps. Each is timed in a new process, from empty caches."""
    found = {"stall, compile's first 10 steps": functools.partial(_first_steps, "compile", [128] * 10)}
    if device_type == "cuda":
        found["stall, accelerate's first step"] = functools.partial(_first_steps, "accelerate", [128])
        found["stall, accelerate on 5 growing lengths"] = functools.partial(
            _first_steps, "accelerate", [128, 150, 190, 240, 300]
        )
    return found


class Worker:
    """One group's cases, in one commit's process. The methods come in the order of their calls."""

    def __init__(self, device: str) -> None:
        self._name = device
        self._cases: Cases = {}
        self._is_model = False

    @functools.cached_property
    def _device(self) -> torch.device:
        return hw.resolve(self._name)

    def names(self) -> tuple[list[str], list[str]]:
        device_type = self._name.partition(":")[0]
        return [*groups(device_type)], [*stalls(device_type)]

    def stall(self, name: str) -> float:
        return stalls(self._device.type)[name](self._device)

    def build(self, group: str) -> list[str]:
        """Other groups may share the machine during this."""
        torch.manual_seed(0)
        self._cases, self._is_model = groups(self._device.type)[group](self._device), "," in group
        for function in [*self._cases.values()] * (_COMPILING_CALLS if self._is_model else 1):
            function()
        return [*self._cases]

    def settle(self) -> None:
        """It first waits for the C++ dispatch cache, which a child process builds on a commit's first run."""
        while any("c++" in child.name() for child in psutil.Process().children(recursive=True)):
            time.sleep(0.5)
        for function in [*self._cases.values()] * (_SETTLING_CALLS if self._is_model else 2):
            function()

    def seconds(self, case: str, calls: int) -> float:
        """Of one call, in wall time."""
        start = time.perf_counter()
        for _ in range(calls):
            self._cases[case]()
        timing.synchronize(self._device)
        return (time.perf_counter() - start) / calls

    def kernels(self, case: str) -> collections.Counter[str]:
        """Those of one call on an NVIDIA card. The profiler slows later launches, so this comes last."""
        if self._device.type != "cuda":
            return collections.Counter()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            self._cases[case]()
            timing.synchronize(self._device)
        return collections.Counter(e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
