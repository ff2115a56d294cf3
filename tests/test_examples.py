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
    losses = re.findall(
        r"loss ([\d.]+) -> ([\d.]+)", python("examples/finetune_gpt2.py", tmp_path / "text", *flags).stdout
    )
    (start, end), fast = (tuple(map(float, pair)) for pair in losses)
    assert end < start and fast == pytest.approx((start, end), rel=1e-3)


def test_eml_regression_recovers_both_formulas(tmp_path):
    output = python("examples/eml_regression.py", "--plot", tmp_path / "plot.png", HWSEL_DEVICE="cpu").stdout
    assert "found exp(x0) - log(x1)\n" in output and "ln(x0): found log(x0)\n" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_eml_regression_reads_a_csv_as_people_save_it(tmp_path):
    rows = "".join(f"{torch.tensor(i / 9).exp().item():.6f} ; {i / 9:.6f};\r\n;;\r\n" for i in range(20))
    (tmp_path / "data.csv").write_text(f" Size ; time;\r\n{rows}", "utf-8-sig")
    command = [
        "examples/eml_regression.py",
        tmp_path / "data.csv",
        "--generations=1",
        "--plot",
        tmp_path / "plot.png",
    ]
    assert "found exp(time)\n" in python(*command, "--target=size", HWSEL_DEVICE="cpu").stdout
    (tmp_path / "data.csv").write_text("a;b\n1;2\n\n1,5;3\n")
    assert "line 4, column 'a': '1,5' is not a number" in python(*command, check=False).stderr
