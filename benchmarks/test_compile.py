"""Training steps under hw.compile, beside eager mode and torch.compile. Every side has fused AdamW."""

import copy
import functools
import json

import pytest
import torch

import torch_hwsel as hw
from tests.children import python
from torch_hwsel.compiler import routing

from . import compiled_steps, models
from .compiled_steps import CONTENDERS, built, peer_on
from .conftest import relative_error

# Enough calls for the router to compile, to time the result, and to go back to eager if that is faster.
SETTLED = routing.COMMON + routing.WARM_UP + 2 * routing.TIMED + 2


def gradient_errors(job):
    """Against float64, without dropout or kinks."""

    def gradients(model):
        trained = [p for p in model.parameters() if p.requires_grad]
        return torch.autograd.grad(job.loss(model, *job.batch), trained, materialize_grads=True)

    model = models.smoothed(models.without_dropout(copy.deepcopy(job.model)))
    exact, ours = gradients(copy.deepcopy(model).double()), hw.compile(copy.deepcopy(model))
    for _ in range(routing.COMMON + routing.WARM_UP):
        found = gradients(ours)
    return {"hwsel": relative_error(found, exact), "eager": relative_error(gradients(model), exact)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("case", compiled_steps.MODELS)
def test_steps(case, dtype, device, race):
    if case not in (models.ON_A_CPU if device.type == "cpu" else models.MODELS):
        pytest.skip("it is sized for another device")
    if dtype is torch.bfloat16 and device.type == "cpu":
        pytest.skip("few CPUs are faster in bfloat16")
    torch.compiler.reset()
    job = built(case, device, dtype)
    errors = gradient_errors(job)
    # Inductor's CPU code is less accurate than torch's on a net with batch norm: see docs/performance.md.
    assert errors["hwsel"] <= (2 if device.type == "cpu" else 1.25) * errors["eager"]
    steps = {}
    # torch.compile has no second derivatives.
    for name in ["hwsel", "eager"] + ([] if "second derivative" in case else [peer_on(device)]):
        model = CONTENDERS[name](copy.deepcopy(job.model))
        steps[name] = functools.partial(models.stepper(model, job.loss, fused=True), *job.batch)
        for _ in range(SETTLED):
            steps[name]()
        if name == "hwsel":
            kind = hw.acceleration().models[-1].kinds[0]
    assert kind.compile_seconds or "second derivative" in case, str(kind)
    group = f"{str(dtype).removeprefix('torch.')} training step with hw.compile"
    race(
        group,
        f"{case} ({kind.route})",
        steps.pop("hwsel"),
        steps,
        replay=False,
        rounds=3,
        errors=errors,
        first_call=None,
    )


def test_first_steps(device, benchmark, tmp_path):
    case = "BERT, width 256, 12 layers, 8x64" if device.type == "cpu" else "BERT base, 32x128"

    def run(name):
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), tmp_path / name)
        (tmp_path / name).mkdir()
        return json.loads(python("-m", "benchmarks.compiled_steps", name, case, device, timeout=1800, **caches).stdout)

    peer = peer_on(device)
    ours, theirs, eager = benchmark.pedantic(lambda: [run(name) for name in ("hwsel", peer, "eager")])
    benchmark.extra_info.update(
        device=f"{hw.device_info(device).name} ({device.type})",
        note=f"In a new process with empty caches, the first 30 steps of {case} take {ours:.0f} s with `hw.compile`, "
        f"{theirs:.0f} s with {peer} and {eager:.0f} s eagerly.",
    )
