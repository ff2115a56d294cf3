"""Small language models, and `generate` on one of them beside its eager twin."""

import copy

import torch
import transformers

import torch_hwsel as hw

from .scripts import assert_same, report

WORDS = 64
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
SIZES |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
SAMPLED = {"do_sample": True, "top_p": 0.9, "top_k": 20, "temperature": 1.3}
FULL = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}


def build(device, kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config).to(device).eval()


def twins(model):
    return hw.compile(copy.deepcopy(model)), model


def prompts(device, *lengths):
    """Padded on the left."""
    lengths = torch.tensor(lengths or [5])
    ids = torch.randint(
        2, WORDS, (len(lengths), lengths.max()), generator=torch.Generator().manual_seed(int(lengths.sum()))
    )
    mask = torch.arange(lengths.max(), 0, -1) <= lengths[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


class Interrupting:
    """A streamer that takes the prompt and some tokens, so many times in all, and then stands for Ctrl-C."""

    def __init__(self, times):
        self.left = times

    def put(self, tokens):
        self.left -= 1
        if self.left < 0:
            raise KeyboardInterrupt


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, transformers.Cache))


def contents(result):
    if isinstance(result, torch.Tensor):
        return result
    tensors = {name: value for name, value in result.items() if not isinstance(value, transformers.Cache)}
    return type(result), tensors, held_by(cache_of(result))


def held_by(cache):
    if isinstance(cache, transformers.EncoderDecoderCache):
        return held_by(cache.self_attention_cache), held_by(cache.cross_attention_cache), cache.is_updated
    return type(cache), [(type(layer), vars(layer)) for layer in cache.layers]


def same(models, script, tolerance=2e-3):
    """The script gives the same for each model, and leaves the generators in the same state."""
    seen = []
    for model in models:
        torch.manual_seed(3)
        seen.append([script(model), torch.rand(2), torch.rand(2, device=model.device)])
    assert_same(*seen, tolerance)
    return seen[0][0]


def same_tokens(models, inputs, **options):
    options = {"max_new_tokens": 24} | FULL | options
    return same(models, lambda model: contents(model.generate(**inputs, **options)))[1]["sequences"]


def replayed_prompts(model):
    return sum(kind.routes["replayed"] for kind in report(model).kinds if "prompts" in kind.description)


def steps(model, route=None):
    """How many of `generate`'s steps have taken this route, or any but the eager one."""
    kinds = [k for k in report(model).kinds if "generate" in k.description and "prompts" not in k.description]
    return sum(
        n for kind in kinds for name, n in kind.routes.items() if name == route or (not route and name != "eager")
    )
