import os
import re

import pytest
import torch

from .children import python

pytestmark = pytest.mark.slow
downloads = pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="downloads a pretrained model")


def accuracy(output):
    return float(re.findall(r"accuracy ([\d.]+)%", output)[-1])


def test_digits_on_the_cpu():
    output = python("examples/digits.py", HWSEL_DEVICE="cpu").stdout
    assert "device: cpu" in output and "kernels: aten" in output and accuracy(output) >= 97


@pytest.mark.gpu
def test_digits_runs_our_kernels_forward_and_backward():
    output = python("examples/digits.py", "--profile").stdout
    print(output)
    assert "kernels: triton" in output and accuracy(output) >= 97
    assert re.search("forward kernels: hwsel_conv2d.*hwsel_matmul", output)
    assert re.search("backward kernels: hwsel_matmul.*hwsel_pointwise.*hwsel_sum", output)


@downloads
def test_pretrained_resnet18_keeps_its_logits():
    output = python("examples/resnet18.py").stdout
    assert f"21 layers swapped, running {'triton' if torch.cuda.device_count() else 'aten'}" in output


@downloads
def test_finetuning_lowers_the_loss_both_ways(tmp_path):
    (tmp_path / "text").write_text("The quick brown fox naps under a purple tree. " * 2)
    flags = ["--model=distilbert/distilgpt2", "--steps=4", "--batch-size=1"]
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", python("examples/finetune_gpt2.py", tmp_path / "text", *flags).stdout)
    (start, end), fast = (tuple(map(float, pair)) for pair in losses)
    assert end < start and fast == pytest.approx((start, end), rel=1e-3)
