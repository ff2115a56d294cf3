import os
import re
import runpy
import types

import pytest
import torch

import torch_hwsel as hw

from .children import ROOT, python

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
    assert re.search("backward kernels: hwsel_matmul.*hwsel_sum", output)


@downloads
def test_pretrained_resnet18_keeps_its_logits():
    output = python("examples/resnet18.py").stdout
    kernel = "triton" if torch.cuda.device_count() else "aten"
    assert "21 layers swapped" in output and f": 20 conv2d in {kernel}, 1 linear in {kernel}\n" in output


@downloads
@pytest.mark.parametrize("more", [[], ["--left-pad", "--checkpoint"]], ids=["plain", "left-padded and checkpointed"])
def test_finetuning_lowers_the_loss_both_ways(more, tmp_path):
    (tmp_path / "text").write_text("The quick brown fox naps under a purple tree. " * 2)
    flags = ["--model=distilbert/distilgpt2", "--steps=4", "--batch-size=2", *more]
    output = python("examples/finetune_gpt2.py", tmp_path / "text", *flags).stdout
    assert ("No call has reached it" in output) == ("device: cuda" not in output)
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", output)
    (start, end), fast = (tuple(map(float, pair)) for pair in losses)
    assert end < start and fast == pytest.approx((start, end), rel=1e-3)


@downloads
def test_lora_with_trainer_lowers_the_loss_and_generates(tmp_path):
    """It ends before its first compile, which would take a minute here. tests/compiler has Trainer compiled."""
    (tmp_path / "text").write_text("The quick brown fox naps under a purple tree. ")
    flags = ["--model=distilbert/distilgpt2", "--steps=5", "--length=10", "--output", tmp_path / "out"]
    output = python("examples/lora_trainer.py", tmp_path / "text", *flags).stdout
    start, end = map(float, re.search(r"loss ([\d.]+) -> ([\d.]+)", output).groups())
    assert end < start and "PeftModelForCausalLM: 5 calls;" in output and "\nThe quick brown fox" in output


def test_eml_regression_recovers_both_formulas(tmp_path):
    output = python("examples/eml_regression.py", "--plot", tmp_path / "plot.png", HWSEL_DEVICE="cpu").stdout
    assert "found exp(x0) - log(x1)\n" in output and "ln(x0): found log(x0)\n" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def regression():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "eml_regression.py")))


def test_eml_regression_on_a_csv(tmp_path):
    rows = "".join(f"{torch.tensor(i / 9).exp().item():.6f} ; {i / 9:.6f};\r\n;;\r\n" for i in range(20))
    (tmp_path / "data.csv").write_text(f"Growth\r\n Size ; time;\r\n{rows.replace('.', ',')}", "utf-8-sig")
    command = ["examples/eml_regression.py", tmp_path / "data.csv", "--generations=1", "--plot", tmp_path / "plot.png"]
    assert "found exp(time)\n" in python(*command, "--target=size", HWSEL_DEVICE="cpu").stdout


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,-2\n1234.25,0.5\n",
        "a;b\n1,5;-2\n1234,25;0,5\n",
        "a,b\nkg,-\n1.5,-2\n1234.25,0.5\n",
        "a;b\n1,5;-2\n1.234,25;5E-1\n",
        "a\tb\n1,5\t\N{MINUS SIGN}2\n1\N{NO-BREAK SPACE}234,25\t0,5\n",
        'a,b\n1.5,-2\n"1,234.25",.5\n',
        'a,b\n"1,5",-2\n"1234,25","0,5"\n',
        "Results, 2026; final\n\na,b\n1.5,-2\n1234.25,0.5\n",
        "Results;;\nYear;2026;\n;;\n a ;note;b\n1,5;x, y;-2\n;;\n1234,25;;0,5\n",
    ],
)
def test_a_csv_as_people_save_it(text, regression, tmp_path):
    (tmp_path / "data.csv").write_text(text, "utf-8")
    names, x, y = regression.read_csv(tmp_path / "data.csv", None)
    assert (names, x.tolist(), y.tolist()) == (["a"], [[1.5], [1234.25]], [-2, 0.5])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a;b\n1,234;2\n", "line 2, column 'a': the comma in '1,234' could mark decimals or thousands"),
        ("a;b\n1.5;2.5\n\n1,5;3\n", "line 4, column 'a': '1,5' is not a number"),
        ("a,b\n1,2\n3,\n", "line 3, column 'b': '' is not a number"),
        ("a,b\n1,2\n1e39,2\n", "'1e39' is not a number"),
        ("a,b\n1,2\n3,4,5\n", "line 3 has more cells"),
        ("1,2\n3,4\n", "column names"),
        ("Title\n1,2\n3,4\n", "column names"),
    ],
)
def test_a_csv_that_cannot_be_read_for_certain(text, words, regression, tmp_path):
    (tmp_path / "data.csv").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=words):
        regression.read_csv(tmp_path / "data.csv", None)


def test_the_search_keeps_clear_of_the_guards(regression):
    x = torch.linspace(-1, 1, 64)[:, None]
    leaning = hw.eml.Forest.parse("eml(x0, -0.25)")
    found = hw.eml.Forest.parse(regression.search(x, leaning(x)[0].detach(), 1, ""))
    (formula,) = found.to_sympy(guards=False)
    assert [complex(formula.subs("x0", v)) for v in (-1, 0, 1)] == pytest.approx(
        found(x.new_tensor([[-1], [0], [1]]))[0].tolist(), 1e-3
    )
    assert regression.meets_a_guard(str(leaning), x) and not regression.meets_a_guard("eml(x0, 0.25)", x)


@downloads
def test_the_chat_streams_each_answer():
    """Its answers end before the first compile."""
    output = python(
        "examples/chat.py", "--tokens=4", "--greedy", input="What is the capital of France?\n \nThanks\n"
    ).stdout
    assert "> The capital of France\n[" in output and output.count("tokens a second") == 2
    assert "generate, evaluation" in output
