"""transformers and PEFT, with the one line added."""

import copy

import pytest
import torch
import transformers

import torch_hwsel as hw

from .scripts import STEPS, report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]


def gpt2(device):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config).to(device)
    model.loss_type = "ForCausalLM"
    return model


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, device):
    model, prompt = gpt2(device).eval(), torch.tensor([[1, 2, 3]], device=device)
    options = {"max_new_tokens": 16, "cache_implementation": cache, "disable_compile": True, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(model.generate(prompt, **options).logits).cpu()
    hw.compile(model)
    for _ in range(2):
        torch.testing.assert_close(torch.stack(model.generate(prompt, **options).logits).cpu(), expected)
    kind = max(report(model).kinds, key=lambda kind: kind.calls)
    assert kind.route != "eager" and "ran eagerly" not in str(kind), str(report(model))


def test_trainer_with_lora_and_checkpointing(device, tmp_path):
    peft = pytest.importorskip("peft")
    start = peft.get_peft_model(gpt2(device), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (8, 6))]

    def losses(model):
        options = transformers.TrainingArguments(
            tmp_path,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            learning_rate=0.02,
            logging_steps=1,
            report_to=[],
            use_cpu=device.type == "cpu",
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows)
        trainer.train()
        return [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]

    ours = losses(model := hw.compile(copy.deepcopy(start)))
    torch.testing.assert_close(ours, losses(start), rtol=1e-3, atol=0)
    assert report(model).kinds[0].route != "eager", str(report(model))
