"""Ordinary models, unmodified, with random weights and each library's defaults."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint


class Job(NamedTuple):
    model: torch.nn.Module
    loss: Callable[..., torch.Tensor]  # of the model and the batch
    batch: list[torch.Tensor]


def without_dropout(model: torch.nn.Module) -> torch.nn.Module:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def smoothed(model: torch.nn.Module) -> torch.nn.Module:
    """Without kinks. Where rounding tips a relu or a maximum the other way, that error hides all others."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ReLU | torch.nn.ReLU6):
                setattr(module, name, torch.nn.Softplus())
            elif isinstance(child, torch.nn.MaxPool2d):
                setattr(module, name, torch.nn.AvgPool2d(child.kernel_size, child.stride, child.padding))
    return model


def checkpointed(model: Any) -> None:
    """By the library's own switch, or else around each child that has parameters."""
    if hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable()
    elif hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing()
    else:
        for child in model.children():
            if list(child.parameters()):
                child.forward = functools.partial(checkpoint, child.forward, use_reentrant=False)


def stepper(
    model: torch.nn.Module, loss: Callable[..., torch.Tensor], fused: bool | None = None
) -> Callable[..., torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)

    def step(*batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        value = loss(model, *batch)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def language_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """transformers' own loss would round a float64 reference to float32."""
    return F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def _like(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return x.to(next(model.parameters()).dtype)


def _class_loss(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    out = model(_like(model, images))
    return F.cross_entropy(getattr(out, "logits", out), labels)


def _images(model: torch.nn.Module) -> Job:
    return Job(model, _class_loss, [torch.randn(64, 3, 224, 224), torch.randint(1000, (64,))])


def gpt2() -> Job:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return Job(model, language_loss, [torch.randint(50257, (8, 1025))])


def llama() -> Job:
    config = transformers.LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    return Job(transformers.LlamaForCausalLM(config), language_loss, [torch.randint(config.vocab_size, (4, 2049))])


def bert_batch(length: int) -> list[torch.Tensor]:
    seen = torch.arange(length) < torch.randint(length // 2, length + 1, (32, 1))
    return [torch.randint(30000, (32, length)), seen.long(), torch.randint(2, (32,))]


def bert(**sizes: int) -> Job:
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    return Job(model, lambda model, tokens, seen, labels: model(tokens, seen, labels=labels).loss, bert_batch(128))


def small_bert() -> Job:
    job = bert(hidden_size=256, intermediate_size=1024, num_attention_heads=4)
    return job._replace(batch=[t[:8] for t in bert_batch(64)])


def small_gpt2() -> Job:
    config = transformers.GPT2Config(vocab_size=8192, n_embd=256, n_layer=4, n_head=4, use_cache=False)
    return Job(transformers.GPT2LMHeadModel(config), language_loss, [torch.randint(8192, (4, 129))])


def small_mobilenet() -> Job:
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=10))
    return Job(model, _class_loss, [torch.randn(8, 3, 96, 96), torch.randint(10, (8,))])


def whisper() -> Job:
    config = transformers.WhisperConfig(
        d_model=512,
        encoder_layers=6,
        decoder_layers=6,
        encoder_attention_heads=8,
        decoder_attention_heads=8,
        encoder_ffn_dim=2048,
        decoder_ffn_dim=2048,
        use_cache=False,
    )
    return Job(
        transformers.WhisperForConditionalGeneration(config),
        lambda model, features, labels: model(_like(model, features), labels=labels).loss,
        [torch.randn(8, 80, 3000), torch.randint(config.vocab_size, (8, 128))],
    )


def t5() -> Job:
    """With its key-value cache, which is on by default."""
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0))
    batch = [torch.randint(32000, (16, 512)), torch.randint(32000, (16, 128))]
    return Job(model, lambda model, tokens, labels: model(tokens, labels=labels).loss, batch)


def resnet50() -> Job:
    return _images(pytest.importorskip("torchvision").models.resnet50())


def convnext() -> Job:
    return _images(pytest.importorskip("timm").create_model("convnext_tiny"))


def vit() -> Job:
    return _images(transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)))


def swin() -> Job:
    return _images(pytest.importorskip("timm").create_model("swin_tiny_patch4_window7_224", drop_path_rate=0.0))


def mobilenet() -> Job:
    return _images(pytest.importorskip("torchvision").models.mobilenet_v2())


def mlp(sizes: list[int], activation: type[torch.nn.Module]) -> torch.nn.Module:
    pairs = itertools.pairwise(sizes)
    return torch.nn.Sequential(*[layer for pair in pairs for layer in (torch.nn.Linear(*pair), activation())][:-1])


def second_derivative() -> Job:
    def loss(model: torch.nn.Module, points: torch.Tensor) -> torch.Tensor:
        x = _like(model, points).detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return (curvature[:, 0] - x[:, 1].sin()).square().mean()

    return Job(mlp([2, *[128] * 6, 1], torch.nn.Tanh), loss, [torch.rand(200_000, 2)])


def small_mlp() -> Job:
    model = mlp([256] * 5, torch.nn.ReLU)
    return Job(model, lambda model, x: model(_like(model, x)).square().mean(), [torch.randn(64, 256)])


MODELS = {
    "GPT-2 small, 8x1024": gpt2,
    "Llama, width 1024, 8 layers, 4x2048": llama,
    "BERT base, 32x128": bert,
    "Whisper base, batch 8": whisper,
    "ResNet-50, batch 64": resnet50,
    "ConvNeXt-T, batch 64": convnext,
    "tanh MLP, second derivative": second_derivative,
    "MLP, width 256, batch 64": small_mlp,
}
ON_A_CPU = {
    "BERT, width 256, 12 layers, 8x64": small_bert,
    "GPT-2, width 256, 4 layers, 4x128": small_gpt2,
    "MobileNetV2, batch 8 of 96x96": small_mobilenet,
    "MLP, width 256, batch 64": small_mlp,
}
UNTUNED = {
    "ViT-B/16, batch 64": vit,
    "Swin-T, batch 64": swin,
    "MobileNetV2, batch 64": mobilenet,
    "T5-small, 16x512": t5,
}
