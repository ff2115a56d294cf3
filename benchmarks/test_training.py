"""Whole training steps of unmodified models, with and without fast_fp32. Weights are random."""

import contextlib
import copy
import time

import pytest
import torch
import transformers

import torch_hwsel as hw

from .conftest import relative_error


@contextlib.contextmanager
def tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = "ieee"


MODES = {"hwsel": hw.fast_fp32, "float32": contextlib.nullcontext, "TF32": tf32}


def gpt2(device):
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    with device:
        return transformers.GPT2LMHeadModel(config)


def language_loss(model, tokens):
    logits = model(tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def class_loss(model, images, labels):
    return torch.nn.functional.cross_entropy(model(images.to(model.dtype)).logits, labels)


def stepper(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(*batch):
        optimizer.zero_grad()
        value = loss(model, *batch)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def under(mode, function, *args):
    with MODES[mode]():
        return function(*args)


def kernels_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return {event.key: event.device_time_total / 1e6 for event in profile.key_averages()}


def race_steps(race, case, model, loss, batch, compile=False):
    def gradients(model, loss):
        return torch.autograd.grad(loss(model, *batch), list(model.parameters()))

    exact = gradients(copy.deepcopy(model).double(), loss)
    loss = torch.compile(loss) if compile else loss
    # Switching TF32 on would compile the model a second time.
    modes = [mode for mode in MODES if not (compile and mode == "TF32")]
    under("float32", gradients, model, loss)[0].cpu()  # so that the compiler tunes for the peer, not for us
    start = time.perf_counter()
    under("hwsel", gradients, model, loss)[0].cpu()
    first_call = time.perf_counter() - start
    errors = {mode: relative_error(under(mode, gradients, model, loss), exact) for mode in modes}
    assert errors["hwsel"] <= 2 * errors["float32"]
    del exact

    step = stepper(model, loss)
    contenders = {mode: lambda mode=mode: under(mode, step, *batch) for mode in modes}
    peaks = {}
    for mode in [modes[0], *modes]:  # the first step also allocates the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        contenders[mode]()
        peaks[mode] = torch.cuda.max_memory_allocated()
    profile = kernels_of(contenders["hwsel"])
    if torch.cuda.get_device_capability() == (9, 0):
        assert "hwsel_split_matmul" in profile
    longest = dict(sorted(profile.items(), key=lambda item: -item[1])[:12])
    ours = contenders.pop("hwsel")
    race(
        "training step",
        case,
        ours,
        contenders,
        replay=False,
        rounds=5,
        errors=errors,
        peaks=peaks,
        profile=longest,
        first_call=first_call,
    )


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_gpt2_step(compile, cuda, race):
    tokens = torch.randint(50257, (8, 1025), device=cuda)
    race_steps(race, "GPT-2 small, 8x1024" + ", compiled" * compile, gpt2(cuda), language_loss, [tokens], compile)


def test_vit_step(cuda, race):
    with cuda:
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
        batch = [torch.randn(64, 3, 224, 224), torch.randint(1000, (64,))]
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # or the patch embedding's TF32 hides every other error
    race_steps(race, "ViT-B/16, batch 64", model, class_loss, batch)


def test_small_mlp_step(cuda, race):
    """Nothing here is large enough to take over, so this is the price of asking."""
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers[:-1]).to(cuda), torch.randn(64, 256, device=cuda)
    step = stepper(model, lambda model, x: model(x).square().mean())
    assert torch.equal(under("hwsel", model, x), model(x))

    def steps():
        for _ in range(100):
            step(x)

    ours = hw.fast_fp32()(steps)
    race("training step", "MLP, batch 64, width 256, 100 steps", ours, {"float32": steps}, replay=False)


def test_gpt2_loss_curve(cuda, benchmark):
    """200 steps from one seed, on sequences with a pattern to learn."""
    start = gpt2(cuda)
    batches = (torch.randint(500, (200, 8, 1), device=cuda) + 7 * torch.arange(1025, device=cuda)) % 500

    def curve():
        step = stepper(copy.deepcopy(start), language_loss)
        return torch.stack([step(batch) for batch in batches]).cpu()

    default = curve()
    fast = benchmark.pedantic(hw.fast_fp32()(curve), rounds=1)
    gap = (fast - default).abs().max().item()
    assert default[-1] < default[0] / 2
    assert gap < 0.01 * default[0]
    benchmark.extra_info.update(
        device=f"{torch.cuda.get_device_name(cuda)} (cuda)",
        note=f"Over 200 GPT-2 steps from one seed, the loss falls from {default[0]:.4f} to {default[-1]:.4f} by "
        f"default and to {fast[-1]:.4f} with `fast_fp32`. The largest gap at any step is {gap:.1e}.",
    )
