"""From logits to a token, by transformers' own processors. Sampling is many small kernels, so it is replayed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import logits_process

from .decoder import Decoder

# These keep no state, and read only the scores.
_NAMES = "Temperature TopK TopP MinP Typical Epsilon".split()
_WARPERS = {getattr(logits_process, f"{name}LogitsWarper") for name in _NAMES}


def _sample(scores: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(scores.softmax(-1), 1).squeeze(1)


def _warp_and_sample(warpers: Any, given: torch.Tensor, scores: torch.Tensor, tokens: torch.Tensor) -> None:
    tokens.copy_(_sample(scores.copy_(warpers(None, given))))


class Choice:
    def __init__(self, decoder: Decoder, processors: Any, samples: bool) -> None:
        self._decoder, self._processors, self._samples = decoder, processors, samples
        count = max((i + 1 for i, each in enumerate(processors) if type(each) not in _WARPERS), default=0)
        self._first, self._warpers = (type(processors)(each) for each in (processors[:count], processors[count:]))

    def __call__(
        self, input_ids: torch.Tensor, logits: torch.Tensor, may_replay: bool
    ) -> tuple[Callable[[], torch.Tensor], torch.Tensor]:
        """What gives the processed scores, and the tokens. Those last until the next call."""
        if not (self._samples and may_replay and logits.device == self._decoder.device):
            scores = self._processors(input_ids, logits)
            return lambda: scores, _sample(scores) if self._samples else scores.argmax(-1)
        given, memory = self._first(input_ids, logits), self._decoder.memory
        fixed, scores = (memory.tensor(name, given.shape, given.dtype) for name in ("given", "scores"))
        tokens = memory.tensor("chosen", given.shape[:1], torch.long)
        settings = tuple((type(each), type(each).__call__, *vars(each).items()) for each in self._warpers)
        function = functools.partial(_warp_and_sample, self._warpers, fixed.copy_(given), scores, tokens)
        self._decoder.sample((settings, given.shape, given.dtype), function, tokens)
        return scores.clone, tokens
