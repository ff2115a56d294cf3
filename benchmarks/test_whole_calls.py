"""Decorated training steps with default Adam, and a diffusers pipeline, beside eager mode and torch.compile."""

import contextlib
import copy
import functools

import pytest
import torch

import torch_hwsel as hw

from . import models, policies
from .compiled_steps import CONTENDERS, assert_no_alarm, peer_on
from .conftest import relative_error
from .test_compile import SETTLED, warmed

GROUP = "hw.compile, decorated steps and a pipeline"
TIMING = {"replay": False, "rounds": 5, "seconds": 0.1, "first_call": None}
HOST_BOUND_ROUNDS = 41  # One round's ratio varies by a third on a shared host.


def wrappers(device):
    torch.compiler.reset()
    return {"hwsel": hw.compile} | {name: CONTENDERS[name] for name in ("eager", peer_on(device))}


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().double()


def assert_same_learning(start, ours, eager):
    assert relative_error(weights(ours) - weights(start), weights(eager) - weights(start)) < 0.1
    assert_no_alarm()


def test_mlp(device, race):
    def step_of(model):
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    job, steps, trained = models.small_mlp(), {}, {}
    start, x = job.model.to(device), job.batch[0].to(device)
    for name, wrap in wrappers(device).items():
        trained[name] = copy.deepcopy(start)
        steps[name] = warmed(
            functools.partial(wrap(step_of(trained[name])), x), SETTLED, contextlib.nullcontext, device
        )
    assert_same_learning(start, trained["hwsel"], trained["eager"])
    race(GROUP, "MLP step, width 256, batch 64", steps.pop("hwsel"), steps, **TIMING)


@pytest.mark.parametrize("part", ["update", "whole loop"])
def test_ppo(part, device, race):
    """torch.compile has no side here: it would switch off the distributions' checks for all."""
    torch.distributions.Distribution.set_default_validate_args(True)
    ours, eager = (policies.Training(device, wrap) for wrap in (hw.compile, CONTENDERS["eager"]))
    start, batch = copy.deepcopy(eager.agent), eager.rollout()
    for side in (ours, eager):
        side.rollout()
        torch.manual_seed(0)
        for _ in range(3):
            side.update(batch)
    assert_same_learning(start, ours.agent, eager.agent)
    calls = [functools.partial(side.update, batch) if part == "update" else side.iterate for side in (ours, eager)]
    race(GROUP, f"PPO, {part}", calls[0], {"eager": calls[1]}, **TIMING | {"rounds": HOST_BOUND_ROUNDS})


def pipeline(device):
    """Stable Diffusion 1.5's shapes on a GPU, and a small one elsewhere. The prompt is encoded already."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    width, size, dtype = (320, 64, torch.bfloat16) if device.type == "cuda" else (32, 8, torch.float32)
    widths = [width * each for each in (1, 2, 4, 4)]
    with device:
        unet = diffusers.UNet2DConditionModel(size, block_out_channels=widths, cross_attention_dim=768)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        vae = diffusers.AutoencoderKL(**blocks, block_out_channels=[max(2 * size, 32) * each for each in (1, 2, 4, 4)])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    built = diffusers.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
    built.set_progress_bar_config(disable=True)
    return built.to(dtype=dtype), torch.randn(2, 1, 77, 768, device=device, dtype=dtype)


def test_pipeline(device, race):
    def draw(pipe):
        given = {"prompt_embeds": prompts[0], "negative_prompt_embeds": prompts[1], "num_inference_steps": 20}
        return pipe(**given, generator=torch.Generator().manual_seed(0), output_type="pt").images

    (eager, prompts), compile_part = pipeline(device), wrappers(device)[peer_on(device)]
    ours, theirs = hw.compile(copy.deepcopy(eager)), copy.deepcopy(eager)
    theirs.unet, theirs.vae.decode = compile_part(theirs.unet), compile_part(theirs.vae.decode)
    sides = {"hwsel": (ours, SETTLED), "eager": (eager, 1), peer_on(device): (theirs, 4)}
    calls = {
        name: warmed(functools.partial(draw, pipe), count, contextlib.nullcontext, device)
        for name, (pipe, count) in sides.items()
    }
    assert relative_error(calls["hwsel"](), calls["eager"]().double()) < (0.1 if device.type == "cuda" else 1e-3)
    assert_no_alarm()
    race(GROUP, "diffusers, 20 steps and the decoder", calls.pop("hwsel"), calls, **TIMING)
