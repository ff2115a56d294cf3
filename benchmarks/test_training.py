"""Whole training steps of unmodified models, with and without the overrides. Weights are random."""

import contextlib
import copy
import time
from typing import NamedTuple

import pytest
import torch

import torch_hwsel as hw

from . import models
from .agreement import assert_eagers_gradients
from .compiled_steps import tf32
from .conftest import relative_error


class Taken(NamedTuple):
    """Words from the names of the ops that accelerate() must take in a model."""

    float32: str
    bfloat16: str = ""


TAKEN = {
    models.gpt2: Taken("mm attention cross_entropy", "mm cross_entropy"),
    models.llama: Taken("mm attention cross_entropy", "cross_entropy"),
    models.bert: Taken("mm"),
    models.whisper: Taken("mm attention cross_entropy", "mm cross_entropy"),
    models.resnet50: Taken("batch_norm", "batch_norm"),
    models.convnext: Taken("mm layer_norm convolution", "layer_norm"),
    models.second_derivative: Taken("mm"),
    models.small_mlp: Taken(""),
    models.vit: Taken("mm attention layer_norm"),
    models.swin: Taken("mm layer_norm"),
    models.mobilenet: Taken("batch_norm convolution"),
}


def built(build, device):
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # torch's defaults
    with device:
        return build()


def on_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


def gradient_errors(job, modes):
    """Each mode's, and how long our first call takes. Dropout, kinks and cuDNN's TF32 would hide them, so those go."""

    def gradients(model):
        trained = [p for p in model.parameters() if p.requires_grad]
        return torch.autograd.grad(job.loss(model, *job.batch), trained, materialize_grads=True)

    model, errors, seconds = models.smoothed(models.without_dropout(copy.deepcopy(job.model))), {}, {}
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    with torch.compiler.set_stance("force_eager"):
        exact = gradients(copy.deepcopy(model).double())
    gradients(model)[0].cpu()  # so that a compiler tunes for the peer, not for us
    for name, mode in modes.items():
        start = time.perf_counter()
        with mode():
            errors[name] = relative_error(gradients(model), exact)
        seconds[name] = time.perf_counter() - start
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    assert errors["hwsel"] <= 2 * errors["torch"]
    assert "TF32" not in modes or errors["TF32"] > 2 * errors["torch"], "this check would not notice a worse kernel"
    return errors, seconds["hwsel"]


def peak_memory(step, batch, modes):
    peaks = {}
    for name in ["hwsel", *modes]:  # the first step also allocates the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        with modes[name]():
            step(*batch)
        peaks[name] = torch.cuda.max_memory_allocated()
    return peaks


@contextlib.contextmanager
def taking(expected, peaks=None):
    """On Hopper, the block must take an op with each `expected` word in its name. With no word, it must take none."""
    before = hw.acceleration().ops
    yield
    taken = [op for op, calls in hw.acceleration().ops.items() if calls.taken > getattr(before.get(op), "taken", 0)]
    assert peaks is None or peaks["hwsel"] <= 1.1 * peaks["torch"]
    if on_hopper():
        assert [word for word in expected.split() if not any(word in op for op in taken)] == [], taken
        assert expected or not taken


def race_steps(race, group, case, job, switch, expected, with_tf32=True):
    """No profiler runs, since it slows every later launch."""
    modes = {"hwsel": switch, "torch": contextlib.nullcontext, **({"TF32": tf32} if with_tf32 else {})}
    errors, first_call = gradient_errors(job, modes)
    step = models.stepper(job.model, job.loss)
    peaks = peak_memory(step, job.batch, modes)
    contenders = dict.fromkeys(modes, lambda: step(*job.batch))
    with taking(expected, peaks):
        race(
            group,
            case,
            contenders.pop("hwsel"),
            contenders,
            under=modes,
            replay=False,
            rounds=7,
            errors=errors,
            peaks=peaks,
            first_call=first_call,
        )


@pytest.mark.parametrize("form", ["eager", "compiled"])
def test_gpt2_with_fast_fp32(form, cuda, race):
    job = built(models.gpt2, cuda)
    job = job._replace(model=models.without_dropout(job.model))
    job = job._replace(loss=torch.compile(job.loss)) if form == "compiled" else job
    # Switching TF32 on would compile the model a second time.
    case = f"GPT-2 small, 8x1024, {form}"
    race_steps(race, "training step with fast_fp32, no dropout", case, job, hw.fast_fp32, "mm", form == "eager")


@pytest.mark.parametrize("case", models.MODELS)
def test_float32(case, cuda, race):
    build, group = models.MODELS[case], "float32 training step with accelerate"
    race_steps(race, group, case, built(build, cuda), hw.accelerate, TAKEN[build].float32)


@pytest.mark.parametrize("case", models.MODELS | models.UNTUNED)
def test_checkpointed(case, cuda, race):
    build = (models.MODELS | models.UNTUNED)[case]
    job, modes = built(build, cuda), {"hwsel": hw.accelerate, "torch": contextlib.nullcontext}
    models.checkpointed(job.model)
    assert_eagers_gradients(job, job.model, torch.float32, hw.accelerate)
    step = models.stepper(job.model, job.loss)
    peaks, run = peak_memory(step, job.batch, modes), lambda: step(*job.batch)
    with taking(TAKEN[build].float32.partition(" ")[0], peaks):
        group = "checkpointed float32 training step with accelerate"
        race(group, case, run, {"torch": run}, under=modes, replay=False, rounds=3, peaks=peaks)


def test_compiled(cuda, race):
    job = built(models.gpt2, cuda)
    job, group = job._replace(loss=torch.compile(job.loss)), "compiled float32 training step with accelerate"
    race_steps(race, group, "GPT-2 small, 8x1024", job, hw.accelerate, "mm attention_backward", with_tf32=False)


@pytest.mark.parametrize("case", models.MODELS)
def test_bfloat16_autocast(case, cuda, race):
    build, group = models.MODELS[case], "bfloat16 autocast training step with accelerate"
    job = built(build, cuda)
    job = job._replace(loss=torch.autocast("cuda", torch.bfloat16)(job.loss))
    race_steps(race, group, case, job, hw.accelerate, TAKEN[build].bfloat16, with_tf32=False)


@pytest.mark.parametrize("case", models.UNTUNED)
def test_models_that_were_not_tuned_on(case, cuda, race):
    build, group = models.UNTUNED[case], "other float32 models with accelerate"
    race_steps(race, group, case, built(build, cuda), hw.accelerate, TAKEN[build].float32)


def test_gpt2_loss_curve(cuda, benchmark):
    """200 steps from one seed, on sequences with a pattern to learn."""
    start = models.without_dropout(built(models.gpt2, cuda).model)
    batches = (torch.randint(500, (200, 8, 1), device=cuda) + 7 * torch.arange(1025, device=cuda)) % 500

    def curve():
        step = models.stepper(copy.deepcopy(start), models.language_loss)
        return torch.stack([step(batch) for batch in batches]).cpu()

    default = curve()
    with taking(TAKEN[models.gpt2].float32):
        fast = benchmark.pedantic(hw.accelerate()(curve), rounds=1)
    gap = (fast - default).abs().max().item()
    assert default[-1] < default[0] / 2
    assert gap < 0.01 * default[0]
    benchmark.extra_info.update(
        device=f"{torch.cuda.get_device_name(cuda)} (cuda)",
        note=f"Over 200 GPT-2 steps from one seed, without dropout, "
        f"the loss falls from {default[0]:.4f} to {default[-1]:.4f} by "
        f"default and to {fast[-1]:.4f} with `accelerate`. The largest gap at any step is {gap:.1e}.",
    )
