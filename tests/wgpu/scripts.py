"""Ordinary scripts and whole models on wgpu, in strict mode. test_wgpu.py runs this file in a process of its own."""

import copy

import pytest
import torch
import torch.utils.benchmark
import transformers

import torch_hwsel as hw

from ..ops.references import assert_near

TEXT = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def tokens():
    ids, mask = torch.randint(97, (3, 12)), torch.arange(12) < torch.tensor([[12], [7], [9]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def resnet18():
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 10}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    return model, {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.tensor([1, 7, 3, 0])}


def gpt2():
    config = transformers.GPT2Config(**TEXT, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return transformers.GPT2LMHeadModel(config), tokens()


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, num_key_value_heads=2)), tokens()


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**TEXT, **NO_DROPOUT)), tokens()


def mixtral():
    config = transformers.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4, output_router_logits=True)
    return transformers.MixtralForCausalLM(config), tokens()


def swin():
    sizes = {
        "image_size": 32,
        "patch_size": 2,
        "embed_dim": 16,
        "depths": [2, 2],
        "num_heads": [2, 4],
        "window_size": 4,
    }
    model = transformers.SwinForImageClassification(transformers.SwinConfig(**sizes, drop_path_rate=0, num_labels=5))
    return model, {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([1, 4])}


def segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [8, 16, 20, 32], "decoder_hidden_size": 16, "num_labels": 3}
    config = transformers.SegformerConfig(**sizes, drop_path_rate=0, classifier_dropout_prob=0)
    batch = {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.randint(3, (2, 64, 64))}
    return transformers.SegformerForSemanticSegmentation(config), batch


def moved(batch, device):
    return {name: value.to(device) for name, value in batch.items()}


@pytest.mark.parametrize("build", [resnet18, gpt2, llama, bert, mixtral, swin, segformer])
def test_models_match_the_cpus_gradients_and_train(build, device):
    model, batch = build()
    ours, results = copy.deepcopy(model).to(device), []
    for place, each in ((device, ours), ("cpu", model)):
        output = each(**moved(batch, place))
        output.loss.backward()
        gradients = torch.cat([p.grad.flatten().cpu() for p in each.parameters()])
        results.append([output.logits.cpu(), gradients, *(b.cpu().float() for b in each.buffers())])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 5e-5 * expected.norm()
    torch.optim.AdamW(ours.parameters(), 1e-4).step()
    assert ours(**moved(batch, device)).loss < output.loss.item()


@pytest.mark.parametrize("build", [gpt2, llama])
def test_generation(build, device):
    model, prompt = build()[0].eval(), torch.tensor([[5, 9, 3], [8, 8, 40]])
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0, "eos_token_id": 2}
    greedy = model.generate(prompt, **options)
    model, prompt = model.to(device), prompt.to(device)
    assert torch.equal(model.generate(prompt, **options).cpu(), greedy)
    assert torch.equal(model.generate(prompt, do_sample=True, top_k=1, **options).cpu(), greedy)
    sampled = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        settings = {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.2}
        sampled.append(model.generate(prompt, **settings, **options).tolist())
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, device):
    model, batch = gpt2()
    expected = model(**batch).loss
    with torch.autocast("wgpu", dtype):
        output = model.to(device)(**moved(batch, device))
        assert output.logits.softmax(-1).dtype == torch.float32 and (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
    output.loss.backward()
    assert (output.logits.dtype, output.loss.dtype, model.lm_head.weight.grad.dtype) == (dtype, *[torch.float32] * 2)
    assert output.loss.item() == pytest.approx(expected.item(), rel=0.01)


def test_autocast_of_a_conv_net_with_our_layers(device):
    layers = [hw.nn.Conv2d(3, 4, 3, activation="relu"), torch.nn.BatchNorm2d(4), torch.nn.Conv2d(4, 4, 3)]
    model = torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), hw.nn.Linear(16, 2))
    x = torch.randn(2, 3, 8, 8)
    expected = model(x)
    with hw.autocast(device, torch.float16):
        actual = model.to(device)(x.to(device))
    actual.sum().backward()
    torch.testing.assert_close(actual.cpu(), expected.half(), rtol=0, atol=5e-3)


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_an_overflow_and_grows_again(fused, device):
    def train(device):
        weight = torch.nn.Parameter(torch.ones(3, device=device))
        optimizer = torch.optim.AdamW([weight], 0.1, fused=fused)
        scaler, history = torch.amp.GradScaler(device.type, init_scale=8, growth_interval=2), []
        for factor in (1, torch.inf, 2, 3, torch.nan, 1):
            optimizer.zero_grad()
            scaler.scale((weight * weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            history += [scaler.get_scale(), weight[0].item()]
        return history

    assert train(device) == pytest.approx(train(torch.device("cpu")), rel=1e-5)


@pytest.mark.parametrize("module", ["accelerator", "wgpu"])
def test_memory_calls(module, device):
    calls = getattr(torch, module)
    calls.synchronize(), calls.empty_cache(), calls.reset_peak_memory_stats()
    before = calls.memory_allocated()
    torch.empty(2**20, device=device)
    assert calls.max_memory_allocated() == before + 2**22 and calls.memory_allocated(device) == before
    assert calls.max_memory_reserved() == calls.memory_reserved() >= before + 2**22
    calls.empty_cache(), calls.reset_peak_memory_stats(0)
    assert calls.memory_reserved() == calls.max_memory_allocated() == before


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint(device, tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save({"x": torch.arange(3.0, device=device)}, checkpoint_id=tmp_path)
    checkpoint.load(loaded := {"x": torch.zeros(3, device=device)}, checkpoint_id=tmp_path)
    assert loaded["x"].tolist() == [0, 1, 2]


def test_names_seeds_and_timing(device):
    assert torch.wgpu.get_device_name() == hw.device_info(device).name
    assert torch.accelerator.current_accelerator().type == "wgpu"
    draws = [(torch.wgpu.manual_seed(seed), torch.rand(2, device=device).tolist()) for seed in (3, 3, 4)]
    assert draws[0] == draws[1] != draws[2] and torch.wgpu.initial_seed() == 4
    x = torch.ones(8, device=device)
    assert torch.utils.benchmark.Timer("x + x", globals={"x": x}).timeit(3).mean > 0
    x[torch.tensor([8], device=device)]  # the timer waits for the device, so it meets this fault
    with pytest.raises(IndexError):
        torch.utils.benchmark.Timer("pass").timeit(1)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "causal", "both"])
def test_the_encoder_in_inference(norm_first, masks, device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", batch_first=True, norm_first=norm_first)
    model, x = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first), torch.randn(3, 5, 16)
    given = (
        {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [2], [4]])} if masks in "padding both" else {}
    )
    given |= {"mask": torch.ones(5, 5, dtype=torch.bool).triu(1)} if masks in "causal both" else {}
    with torch.no_grad():
        actual = copy.deepcopy(model).to(device).eval()(x.to(device), **moved(given, device))
        assert_near(actual, model.double().eval()(x.double(), **given), slack=4)
        attention, x64, x = model.layers[0].self_attn.eval(), x.double(), x.to(device)
        expected = attention(x64, x64, x64)
        for pair in zip(attention.to(device, torch.float32)(x, x, x), expected, strict=True):
            assert_near(*pair, slack=4)


@pytest.mark.parametrize("mask_check", [False, True])
@pytest.mark.parametrize("padding", ["00011 00000 11111", "00011 01001 00111"])
def test_padding_in_inference_gives_what_the_cpus_fast_paths_do(padding, mask_check, device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(8), mask_check=mask_check).eval()
    x, padding = torch.randn(3, 5, 8), torch.tensor([[digit == "1" for digit in row] for row in padding.split()])
    with torch.no_grad():
        model.norm.bias.normal_()
        for part in (model, model.layers[0]):
            actual = copy.deepcopy(part).to(device)(x.to(device), src_key_padding_mask=padding.to(device))
            torch.testing.assert_close(actual.cpu(), part(x, src_key_padding_mask=padding), equal_nan=True)
