"""Scripts for other libraries, with no change for wgpu. test_wgpu.py runs this file in a process of its own."""

import copy
import importlib
import math
import warnings

import diffusers
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from safetensors import safe_open  # It is imported before the device is chosen, as in most scripts.

import torch_hwsel as hw
from torch_hwsel.wgpu.integrations import libraries

from .scripts import gpt2


@pytest.mark.parametrize(
    "module, name",
    [
        ("safetensors", "safe_open"),
        ("transformers.utils.import_utils", "is_kernels_available"),
        ("transformers.pipelines.base", "Pipeline"),
        ("transformers.training_args", "is_torch_bf16_gpu_available"),
    ],
)
def test_each_patch_applies_and_one_that_does_not_says_so(module, name, device, monkeypatch):
    """The other tests show that each has its effect."""
    for each in (module, *libraries.PATCHES):
        importlib.import_module(each)  # This applies the real patches, which the other tests need.
    monkeypatch.setattr(libraries.patching, "replace", lambda target, make: libraries.patching.find(target))
    with warnings.catch_warnings():
        warnings.simplefilter("error", hw.HwselWarning)
        libraries.apply()
    monkeypatch.delattr(importlib.import_module(module), name)
    with pytest.warns(hw.HwselWarning, match=f"may refuse the wgpu device.*{name}"):
        libraries.apply()


def test_safetensors(device, tmp_path):
    x, file = torch.arange(6.0).view(2, 3), tmp_path / "x.safetensors"
    safetensors.torch.save_file({"x": x.to(device)}, file)
    for place in (device, str(device), "wgpu", 0):
        loaded = safetensors.torch.load_file(file, place)["x"]
        assert loaded.device == device and loaded.cpu().equal(x)
    with safe_open(file, "pt", "wgpu") as opened:
        assert opened.keys() == ["x"] and opened.get_slice("x").get_shape() == [2, 3]
        assert opened.get_slice("x")[1:].device == opened.get_tensor("x").device == device
    assert isinstance(plain := safe_open(file, framework="pt"), safe_open) and plain.get_tensor("x").equal(x)


@pytest.mark.parametrize("device_map", ["auto", "wgpu:0", 0, {"": 0}], ids=str)
def test_from_pretrained(device_map, device, tmp_path):
    (model := gpt2()[0]).save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, device_map=device_map)
    assert loaded.device == device and torch.equal(loaded.lm_head.weight.cpu(), model.lm_head.weight)


@pytest.mark.parametrize("options", [{}, {"device": 0}, {"device": "wgpu:0"}, {"device_map": "auto"}], ids=str)
def test_a_pipeline(options, device, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(97)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    gpt2()[0].save_pretrained(tmp_path)
    ours, on_cpu = (transformers.pipeline("text-generation", str(tmp_path), **o) for o in (options, {"device": "cpu"}))
    assert ours.device == ours.model.device == device and on_cpu.model.device.type == "cpu"
    assert ours("5", max_new_tokens=3, do_sample=False) == on_cpu("5", max_new_tokens=3, do_sample=False)


def test_lora_with_trainer_is_interrupted_resumes_and_generates(device, tmp_path):
    base, rows = gpt2()[0], [{name: [*range(n, n + 8)] for name in ("input_ids", "labels")} for n in range(16)]

    class Interrupting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyboardInterrupt

    def trainer(folder, *callbacks):
        torch.manual_seed(0)
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
        settings = {"max_steps": 5, "save_steps": 2, "learning_rate": 0.02, "bf16": True, "report_to": "none"}
        arguments = transformers.TrainingArguments(tmp_path / folder, **settings)
        return transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[*callbacks])

    (whole := trainer("whole")).train()
    with pytest.raises(KeyboardInterrupt):
        trainer("broken", Interrupting()).train()
    (resumed := trainer("broken")).train(resume_from_checkpoint=True)
    assert resumed.model.device == device and resumed.evaluate(rows)["eval_loss"] < math.log(97)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base).to(device), tmp_path / "whole" / "checkpoint-5")
    prompt = {"input_ids": torch.tensor([[3, 4]], device=device), "max_new_tokens": 3, "pad_token_id": 0}
    assert loaded.generate(**prompt).equal(whole.model.generate(**prompt))
    assert transformers.TrainingArguments(tmp_path, use_cpu=True).device.type == "cpu"


def test_a_diffusion_pipeline(device, tmp_path):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=2, **blocks)
    diffusers.DDIMPipeline(model, diffusers.DDIMScheduler()).save_pretrained(tmp_path)

    def image(place, generator_place):
        pipeline = diffusers.DDIMPipeline.from_pretrained(tmp_path).to(place)
        generator = torch.Generator(generator_place).manual_seed(1)
        return torch.tensor(pipeline(generator=generator, num_inference_steps=2, output_type="np").images)

    torch.testing.assert_close(image(device, "cpu"), image("cpu", "cpu"), rtol=0, atol=1e-4)
    assert image(device, device).equal(image(device, device))
