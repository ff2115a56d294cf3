"""Logits processors that only ban some tokens, for a time. They work out which at each token, and we ask them once."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import logits_process

# For each one's `__call__`, all that its ban depends on, given the length so far.
_PHASES: dict[Any, Callable[[Any, int], bool]] = {
    logits_process.MinLengthLogitsProcessor.__call__: lambda own, length: length < own.min_length,
    logits_process.MinNewTokensLengthLogitsProcessor.__call__: lambda own, length: (
        length - own.prompt_length_to_skip < own.min_new_tokens
    ),
    logits_process.SuppressTokensLogitsProcessor.__call__: lambda own, length: True,
    logits_process.SuppressTokensAtBeginLogitsProcessor.__call__: lambda own, length: length == own.begin_index,
}


def as_one(processors: Any) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """What stands for the list in one call of `generate`. If it has any other processor, that is the list itself."""
    if not (processors and all(type(each).__call__ in _PHASES for each in processors)):
        return processors
    masks: dict[tuple[bool, ...], torch.Tensor] = {}

    def ban(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        phases = tuple(_PHASES[type(each).__call__](each, input_ids.shape[-1]) for each in processors)
        if phases not in masks:
            masks[phases] = processors(input_ids, torch.zeros_like(scores[:1])).isinf()
        return scores.masked_fill(masks[phases], -torch.inf)

    return ban
