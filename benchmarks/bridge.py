"""Workloads that run unchanged on wgpu and on its peers."""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import transformers

import torch_hwsel as hw

from . import timing

MATMUL, RESNET = "matmul 4096x4096x4096", "ResNet-18 step, batch 64"
GPT2, GENERATION, SMALL = "GPT-2 small step, 4 x 512", "GPT-2 small, 16 sampled tokens", "add of 64 elements"
POINTWISE = {"add 8192x8192": 2, "mul 8192x8192": 2, "relu 8192x8192": 1, "sigmoid 8192x8192": 1}
ATTENTION = "causal attention 4x12x1024x64, forward and backward"
LLAMA, MOBILENET = "Llama step, width 1024, 4 layers, 2 x 1024", "MobileNetV2 step, batch 32"
STEPS = (RESNET, GPT2, LLAMA, MOBILENET)
CASES = (RESNET, GPT2, GENERATION, SMALL, LLAMA, MOBILENET, ATTENTION, MATMUL, *POINTWISE)
_batches: dict[str, timing.Batch] = {}  # by device


def stepper(model: torch.nn.Module, loss: Callable[[], torch.Tensor], optimizer: Any) -> Callable[[], torch.Tensor]:
    def step() -> torch.Tensor:
        model.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def _classifier(case: str) -> torch.nn.Module:
    if case == MOBILENET:
        config = transformers.MobileNetV2Config(num_labels=1000, classifier_dropout_prob=0)
        return transformers.MobileNetV2ForImageClassification(config)
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=1000))


def workload(case: str, device: torch.device) -> Callable[[], torch.Tensor]:
    """The same values on every device."""
    torch.manual_seed(0)
    if case in (RESNET, MOBILENET):
        model, count = _classifier(case).to(device), 64 if case == RESNET else 32
        images, labels = torch.randn(count, 3, 224, 224).to(device), torch.randint(1000, (count,)).to(device)
        rate = 0.01 if case == RESNET else 1e-6  # MobileNet's first gradient is so steep that a longer step is chaotic
        return stepper(model, lambda: model(images, labels=labels).loss, torch.optim.SGD(model.parameters(), rate, 0.9))
    if case == LLAMA:
        sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=4)).to(device)
        tokens = torch.randint(32000, (2, 1024)).to(device)
        return stepper(model, lambda: model(tokens, labels=tokens).loss, torch.optim.AdamW(model.parameters()))
    if case == ATTENTION:
        leaves = [torch.randn(4, 12, 1024, 64).to(device).requires_grad_() for _ in "qkv"]
        attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
        return lambda: torch.stack(torch.autograd.grad(out := attend(*leaves), leaves, out))
    if case in (GPT2, GENERATION):
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)  # so that results can be compared
        gpt2, tokens = transformers.GPT2LMHeadModel(config).to(device), torch.randint(50257, (4, 512)).to(device)
        if case == GPT2:
            return stepper(gpt2, lambda: gpt2(tokens, labels=tokens).loss, torch.optim.AdamW(gpt2.parameters()))
        options = {"do_sample": True, "min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        gpt2.eval()
        return lambda: gpt2.generate(tokens[:1, :8], **options).logits[0]  # later ones follow each device's own draws
    name, side = case.split()[0], {MATMUL: 4096, SMALL: 8}.get(case, 8192)
    args = [torch.randn(side, side).to(device) for _ in range(POINTWISE.get(case, 2))]
    assert device.type != "wgpu" or hw.kernel_for(name, *args) == "wgsl"
    return lambda: getattr(torch, name)(*args)


def prepare(case: str, name: str) -> dict[str, Any]:
    """Make `case` the one that `turn` times. Returns a sample of its result, and how much a step lowers the loss."""
    _batches.pop(name, None)
    hw.empty_cache(device := torch.device(name))
    function, start = workload(case, device), time.perf_counter()
    result = function().flatten()
    timing.synchronize(device)
    found: dict[str, Any] = {"first_call": time.perf_counter() - start}
    places = random.Random(0).sample(range(len(result)), min(len(result), 2**16))  # a stride would miss whole rows
    found["sample"] = result[torch.tensor(places, device=device)].tolist()
    if case in STEPS:
        found["progress"] = found["sample"][0] - function().item()
    _batches[name] = timing.batch(function, [()], device, 0.1, graph=False)
    return found


def turn(name: str) -> tuple[float, float]:
    """A call's seconds, and those of this thread, which leave out waiting for wgpu."""
    start = time.thread_time()
    return _batches[name].seconds(), (time.thread_time() - start) / _batches[name].calls


def memory_over_steps(name: str) -> list[list[int]]:
    """The device's and the process's bytes after step 100 and after step 1000."""
    device = torch.device(name)
    model = torch.nn.Sequential(
        hw.nn.Conv2d(3, 16, 3, activation="relu"), torch.nn.Flatten(), hw.nn.Linear(3136, 10)
    ).to(device)
    step = stepper(
        model,
        lambda: model(torch.randn(64, 3, 16, 16).to(device)).square().mean(),
        torch.optim.AdamW(model.parameters()),
    )
    readings = []
    for count in (100, 900):
        for _ in range(count):
            step()
        timing.synchronize(device)
        readings.append([torch.get_device_module(device).memory_reserved(), psutil.Process().memory_info().rss])
    return readings
