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

from . import generation, timing

MATMUL, RESNET = "matmul 4096x4096x4096", "ResNet-18 step, batch 64"
GPT2, GENERATION, SMALL = "GPT-2 small step, 4 x 512", "GPT-2 small, 16 sampled tokens", "add of 64 elements"
POINTWISE = {"add 8192x8192": 2, "mul 8192x8192": 2, "relu 8192x8192": 1, "sigmoid 8192x8192": 1}
ATTENTION = "causal attention 4x12x1024x64, forward and backward"
LLAMA, MOBILENET = "Llama step, width 1024, 4 layers, 2 x 1024", "MobileNetV2 step, batch 32"
STEPS = (RESNET, GPT2, LLAMA, MOBILENET)
STATIC = "GPT-2 small, 32 tokens with a static cache"
TOP_P = f"GPT-2 small, {generation.TOKENS} tokens with top-p after a prompt of 100"
COMPILED = (MOBILENET, GPT2, RESNET, GENERATION, TOP_P, STATIC, LLAMA)
CASES = (RESNET, GPT2, GENERATION, SMALL, LLAMA, MOBILENET, ATTENTION, MATMUL, *POINTWISE)
_batches: dict[tuple[str, bool], timing.Batch] = {}  # by device, and by whether the model is compiled
SETTLED = 30  # calls, after which hw.compile has chosen its route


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


def workload(case: str, device: torch.device, is_compiled: bool = False) -> Callable[[], torch.Tensor]:
    """The same values on every device."""
    torch.manual_seed(0)

    def placed(model: Any) -> Any:
        return hw.compile(model.to(device), is_compiled)

    if case in (RESNET, MOBILENET):
        model, count = placed(_classifier(case)), 64 if case == RESNET else 32
        images, labels = torch.randn(count, 3, 224, 224).to(device), torch.randint(1000, (count,)).to(device)
        rate = 0.01 if case == RESNET else 1e-6  # MobileNet's first gradient is so steep that a longer step is chaotic
        return stepper(model, lambda: model(images, labels=labels).loss, torch.optim.SGD(model.parameters(), rate, 0.9))
    if case == LLAMA:
        sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
        model = placed(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=4)))
        tokens = torch.randint(32000, (2, 1024)).to(device)
        return stepper(model, lambda: model(tokens, labels=tokens).loss, torch.optim.AdamW(model.parameters()))
    if case == ATTENTION:
        leaves = [torch.randn(4, 12, 1024, 64).to(device).requires_grad_() for _ in "qkv"]
        attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
        return lambda: torch.stack(torch.autograd.grad(out := attend(*leaves), leaves, out))
    if case in (GPT2, GENERATION, TOP_P, STATIC):
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)  # so that results can be compared
        gpt2, tokens = placed(transformers.GPT2LMHeadModel(config)), torch.randint(50257, (4, 512)).to(device)
        if case == GPT2:
            return stepper(gpt2, lambda: gpt2(tokens, labels=tokens).loss, torch.optim.AdamW(gpt2.parameters()))
        options = {"do_sample": True, "min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        gpt2.eval()
        if case == TOP_P:
            prompt = {"input_ids": tokens[:1, :100], "attention_mask": torch.ones_like(tokens[:1, :100])}
            return lambda: generation.generate(gpt2, prompt, output_logits=True, return_dict_in_generate=True).logits[0]
        if case == STATIC:  # transformers would call torch.compile itself.
            options |= {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
            options |= {"min_new_tokens": 32, "max_new_tokens": 32}
            return lambda: gpt2.generate(tokens[:1, :8], **options).logits[-1]
        return lambda: gpt2.generate(tokens[:1, :8], **options).logits[0]  # later ones follow each device's own draws
    name, side = case.split()[0], {MATMUL: 4096, SMALL: 8}.get(case, 8192)
    args = [torch.randn(side, side).to(device) for _ in range(POINTWISE.get(case, 2))]
    assert device.type != "wgpu" or hw.kernel_for(name, *args) == "wgsl"
    return lambda: getattr(torch, name)(*args)


def prepare(case: str, name: str, is_compiled: bool = False) -> dict[str, Any]:
    """Make `case` the one that `turn` times. Returns a sample of its result, and how much a step lowers the loss."""
    _batches.pop((name, is_compiled), None)
    hw.empty_cache(device := torch.device(name))
    function, start = workload(case, device, is_compiled), time.perf_counter()
    result = function().flatten()
    timing.synchronize(device)
    found: dict[str, Any] = {"first_call": time.perf_counter() - start}
    places = random.Random(0).sample(range(len(result)), min(len(result), 2**16))  # a stride would miss whole rows
    found["sample"] = result[torch.tensor(places, device=device)].tolist()
    if case in STEPS:
        found["progress"] = found["sample"][0] - function().item()
    if is_compiled:
        for _ in range(SETTLED):
            function()
        found["route"] = max(hw.acceleration().models[-1].kinds, key=lambda kind: kind.calls).route
    _batches[name, is_compiled] = timing.batch(function, [()], device, 0.1, graph=False)
    return found


def compiled_error(case: str, name: str) -> float:
    """How far a compiled model's result is from an eager one's, after as many calls as it takes to replay."""
    results = []
    for is_compiled in (True, False):
        function = workload(case, torch.device(name), is_compiled)
        results.append([function() for _ in range(10 if case in STEPS else 1)][-1].cpu())
    return float((results[0] - results[1]).norm() / results[1].norm())


def turn(name: str, is_compiled: bool = False) -> tuple[float, float]:
    """A call's seconds, and those of this thread, which leave out waiting for wgpu."""
    batch, start = _batches[name, is_compiled], time.thread_time()
    return batch.seconds(), (time.thread_time() - start) / batch.calls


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
