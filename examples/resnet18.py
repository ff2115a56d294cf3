"""Swap a pretrained ResNet-18's layers for hw.nn's, and compare its logits with the original's.

python examples/resnet18.py [--model NAME_OR_FOLDER]
"""

import argparse
import collections
import copy

import torch
from sklearn.datasets import load_sample_images
from transformers import ResNetForImageClassification

import torch_hwsel as hw


def swap_layers(model: torch.nn.Module) -> int:
    """Replace each Conv2d and Linear in place. Returns how many there were."""
    swapped = 0
    for name, old in list(model.named_modules()):
        if type(old) is torch.nn.Conv2d:
            settings = (old.kernel_size, old.stride, old.padding, old.dilation, old.groups)
            new = hw.nn.Conv2d(old.in_channels, old.out_channels, *settings, bias=old.bias is not None)
        elif type(old) is torch.nn.Linear:
            new = hw.nn.Linear(old.in_features, old.out_features, bias=old.bias is not None)
        else:
            continue
        new.load_state_dict(old.state_dict())
        model.set_submodule(name, new)
        swapped += 1
    return swapped


def watch_kernels(model: torch.nn.Module) -> collections.Counter[str]:
    """Counts, as `model` runs, the op and kernel of each of our layers."""
    counts: collections.Counter[str] = collections.Counter()

    def count(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        args = (*inputs, layer.weight, layer.bias)
        if isinstance(layer, hw.nn.Conv2d):
            kernel = hw.kernel_for("conv2d", *args, layer.stride, layer.padding, layer.dilation, layer.groups)
            counts[f"conv2d in {kernel}"] += 1
        else:
            counts[f"linear in {hw.kernel_for('linear', *args)}"] += 1

    for layer in model.modules():
        if isinstance(layer, hw.nn.Conv2d | hw.nn.Linear):
            layer.register_forward_pre_hook(count)
    return counts


def photographs() -> torch.Tensor:
    """scikit-learn's two sample photographs, normalised as for ImageNet."""
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    images = torch.nn.functional.interpolate(images, (224, 224), mode="bilinear", antialias=True)
    return (images - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="microsoft/resnet-18")
    name = parser.parse_args().model

    device = hw.best_device()
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # torch's default for convolutions is TF32
    original = ResNetForImageClassification.from_pretrained(name).eval()
    ours = copy.deepcopy(original)
    count = swap_layers(ours)
    kernels = watch_kernels(ours)
    images = photographs().to(device)
    with torch.no_grad():
        expected, logits = (model.to(device)(images).logits.cpu() for model in (original, ours))
    print(f"{count} layers swapped, on {device}:", ", ".join(f"{n} {kernel}" for kernel, n in kernels.items()))
    print("predictions:", "; ".join(original.config.id2label[i] for i in logits.argmax(1).tolist()))
    print(f"largest difference in logits: {(logits - expected).abs().max():.1e}")
    torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-5 * expected.abs().max().item())


if __name__ == "__main__":
    main()
