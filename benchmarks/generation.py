"""Calls of `generate` as people write them, on random weights. `python -m benchmarks.generation` times a first one."""

import json
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

import torch_hwsel as hw

TOKENS, FIRST_CALL = 48, 256


def _model(kind: str, dtype: torch.dtype = torch.bfloat16, **sizes: Any) -> Any:
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _decoder(
    kind: str, words: int, width: int, inner: int, layers: int, heads: int, key_heads: int, **more: Any
) -> Any:
    sizes = {"vocab_size": words, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return _model(kind, **sizes, num_attention_heads=heads, num_key_value_heads=key_heads, **more)


def _llama() -> Any:
    return _decoder("llama", 128256, 2048, 8192, 16, 32, 8)


def _with_lora() -> Any:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(_llama(), config)


class Job(NamedTuple):
    build: Callable[[], Any]
    rows: int = 1


JOBS = {
    "Llama 1B": Job(_llama),
    "Llama 1B, batch 16": Job(_llama, 16),
    "Llama 1B, LoRA": Job(_with_lora),
    "Gemma 3 1B": Job(lambda: _decoder("gemma3_text", 262144, 1152, 6912, 26, 4, 1, head_dim=256, sliding_window=512)),
    "GPT-2 small, float32": Job(lambda: _model("gpt2", torch.float32)),
}


def built(job: str, device: torch.device) -> Any:
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # on every side, since cuDNN plans anew for each length
    with device:
        return JOBS[job].build().eval()


def prompt(rows: int, dice: random.Random, device: torch.device) -> dict[str, torch.Tensor]:
    """Rows of 20 to 200 tokens, padded on the left."""
    lengths = torch.tensor([dice.randint(20, 200) for _ in range(rows)])
    mask = (torch.arange(max(lengths), 0, -1) <= lengths[:, None]).long()
    ids = torch.randint(1, 1000, mask.shape, generator=torch.Generator().manual_seed(dice.getrandbits(32))) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def generate(model: Any, inputs: dict[str, torch.Tensor], tokens: int = TOKENS, **options: Any) -> Any:
    sampled = {"do_sample": True, "top_p": 0.9, "pad_token_id": 0}
    return model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, **sampled | options)


def main(job: str, contender: str, device: torch.device) -> dict[str, float]:
    """The first call, and the most memory that it and some later ones reserve."""
    model, dice = built(job, device), random.Random(0)
    with hw.timer(device) as first:
        model = hw.compile(model) if contender == "hwsel" else model
        generate(model, prompt(JOBS[job].rows, dice, device), FIRST_CALL)
    for _ in range(4):
        generate(model, prompt(JOBS[job].rows, dice, device))
    return {
        "seconds": first.seconds,
        "reserved": torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0,
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], torch.device(sys.argv[3]))))
