"""Fine-tune a pretrained GPT-2 on a text file, first without hw.accelerate() and then with it.

python examples/finetune_gpt2.py book.txt [--steps N] [--batch-size N] [--length N]
    [--left-pad] [--checkpoint] [--compile]
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_hwsel as hw


def finetune(model: torch.nn.Module, batches: list[dict[str, torch.Tensor]], label: str) -> tuple[list[float], float]:
    """Train on `batches`. Returns the losses, and the median seconds a step."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses, seconds = [], []
    for batch in tqdm(batches, label, leave=False):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    typical = statistics.median(seconds)
    print(f"{label}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {typical * 1000:.0f} ms a step")
    return losses, typical


def left_padded(tokens: torch.Tensor, padding: int) -> dict[str, torch.Tensor]:
    """A batch whose sequences have lost up to half of their tokens, as if they had been of different lengths."""
    positions = torch.arange(tokens.shape[1]) - torch.randint(tokens.shape[1] // 2, (len(tokens), 1))
    return {
        "input_ids": tokens.masked_fill(positions < 0, padding),
        "attention_mask": (positions >= 0).long(),
        "position_ids": positions.clamp(min=0),
        "labels": tokens.masked_fill(positions < 1, -100),  # nothing comes before the first token
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--length", type=positive, default=1024, help="tokens in a sequence")
    parser.add_argument("--left-pad", action="store_true", help="use sequences of different lengths")
    parser.add_argument("--checkpoint", action="store_true", help="recompute activations, to save memory")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="where to keep the fine-tuned model")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    length = min(options.length, tokenizer.model_max_length, len(tokens))
    if length < 2:
        parser.error(f"training needs sequences of at least 2 tokens, and {options.text} gives {length}")
    torch.manual_seed(0)
    starts = torch.randint(len(tokens) - length + 1, (options.steps, options.batch_size, 1))

    device = hw.best_device()
    print(f"device: {device} ({hw.device_info(device).name})")
    batches = [
        left_padded(rows, tokenizer.eos_token_id) if options.left_pad else {"input_ids": rows, "labels": rows}
        for rows in tokens[starts + torch.arange(length)]
    ]
    batches = [{name: tensor.to(device) for name, tensor in batch.items()} for batch in batches]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()

    def prepared(model: torch.nn.Module) -> torch.nn.Module:
        if options.checkpoint:
            model.gradient_checkpointing_enable()
        if not options.compile:
            return model
        # A compiled checkpoint keeps a random generator of its own, which a new seed does not reset.
        torch.compiler.reset()
        return torch.compile(model)

    default, before = finetune(prepared(copy.deepcopy(model)), batches, "default")
    hw.accelerate()
    accelerated, after = finetune(prepared(model), batches, "accelerated")
    print(f"speed-up: {before / after:.2f}x")
    print(f"largest gap between the losses: {max(abs(a - b) for a, b in zip(default, accelerated, strict=True)):.1e}")
    print(f"acceleration: {hw.acceleration()}")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
