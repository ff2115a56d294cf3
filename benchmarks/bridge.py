"""Workloads that run unchanged on wgpu and on its peers. `python -m benchmarks.bridge` times them on wgpu:0."""

import json
import statistics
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
CASES = (MATMUL, *POINTWISE, SMALL, RESNET, GPT2, GENERATION)


def stepper(model: torch.nn.Module, loss: Callable[[], torch.Tensor], optimizer: Any) -> Callable[[], torch.Tensor]:
    def step() -> torch.Tensor:
        model.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def workload(case: str, device: torch.device) -> Callable[[], torch.Tensor]:
    """The same values on every device."""
    torch.manual_seed(0)
    if case == RESNET:
        sizes = {
            "depths": [2] * 4,
            "hidden_sizes": [64, 128, 256, 512],
            "layer_type": "basic",
            "num_labels": 1000,
        }
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).to(device)
        images, labels = torch.randn(64, 3, 224, 224).to(device), torch.randint(1000, (64,)).to(device)
        return stepper(model, lambda: model(images, labels=labels).loss, torch.optim.SGD(model.parameters(), 0.01, 0.9))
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


def measure(case: str, device: torch.device) -> dict[str, Any]:
    """The seconds a call, and a sample of the first result."""
    function, start = workload(case, device), time.perf_counter()
    result = function().flatten()
    sample = result[:: 65521 if len(result) > 2**20 else 1].tolist()
    first_call = time.perf_counter() - start
    batch = timing.batch(function, [()], device, 0.1, graph=False)
    return {
        "seconds": statistics.median(batch.seconds() for _ in range(3)),
        "sample": sample,
        "first_call": first_call,
    }


def memory_over_steps(device: torch.device) -> list[list[int]]:
    """The device's and the process's bytes after step 100 and after step 1000."""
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


if __name__ == "__main__":
    adapter = hw.resolve("wgpu:0")
    memory = memory_over_steps(adapter)
    print(json.dumps({"memory": memory} | {case: measure(case, adapter) for case in CASES}))
