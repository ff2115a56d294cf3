"""From logits to a token, by transformers' own processors. Sampling is many small kernels, so it is replayed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import logits_process

from ...ops import sampling
from ..history import EAGER
from ..reasons import EAGER_PART, Cause, Unsupported, absorb
from ..state.random_state import RandomState, drawing_from
from . import bans
from .decoder import Decoder

# These keep no state, and read only the scores.
_NAMES = "Temperature TopK TopP MinP Typical Epsilon".split()
_WARPERS = {getattr(logits_process, f"{name}LogitsWarper") for name in _NAMES}
_TOP_K, _TOP_P = logits_process.TopKLogitsWarper.__call__, logits_process.TopPLogitsWarper.__call__
_MOST_MOVED = 1e-3  # of a row's probability, by rounding at the cut


def _sample(scores: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(scores.softmax(-1), 1).squeeze(1)


def _without_sorting(warpers: Any, scores: torch.Tensor) -> Any:
    """Our kernel stands in for top-k and top-p as `generate` sets them up."""
    for each in warpers:
        call = type(each).__call__
        is_usual = getattr(each, "filter_value", None) == -torch.inf and getattr(each, "min_tokens_to_keep", 1) == 1
        if is_usual and call is _TOP_K:
            scores = sampling.top_k(scores, each.top_k)
        elif is_usual and call is _TOP_P:
            scores = sampling.top_p(scores, each.top_p)
        else:
            scores = each(None, scores)
    return scores


def _warp_and_sample(warpers: Any, is_ours: bool, given: torch.Tensor, scores: torch.Tensor, tokens: Any) -> None:
    scores.copy_(_without_sorting(warpers, given) if is_ours else warpers(None, given))
    tokens.copy_(sampling.draw(scores) if is_ours else _sample(scores))


def _demand_same_draws(scores: torch.Tensor) -> None:
    """The generator is as it was afterwards."""
    start, outcomes = RandomState([scores.device]), []
    for draw in (_sample, sampling.draw):
        with drawing_from(start):
            outcomes.append((draw(scores).tolist(), RandomState([scores.device]).fingerprint()))
    if outcomes[0] != outcomes[1]:
        raise Unsupported(Cause.MISMATCH, "our draw disagrees with torch's")


class Choice:
    def __init__(self, decoder: Decoder, processors: Any, samples: bool, has_callbacks: bool) -> None:
        """`has_callbacks` says that the script's code runs between the tokens, and might change a processor."""
        self._decoder, self._samples = decoder, samples
        count = max((i + 1 for i, each in enumerate(processors) if type(each) not in _WARPERS), default=0)
        first, self._warpers = (type(processors)(each) for each in (processors[:count], processors[count:]))
        self._first = first if has_callbacks else bans.as_one(first)

    def _kernels_agree(self, scores: torch.Tensor) -> bool:
        verdicts, kinds = self._decoder.sampling_verdicts, (*map(type, self._warpers),)
        if kinds not in verdicts:
            theirs = (warped := self._warpers(None, scores)).softmax(-1)
            try:
                moved = (_without_sorting(self._warpers, scores).softmax(-1) - theirs).abs().sum(-1).max().item()
                if moved > _MOST_MOVED:
                    raise Unsupported(Cause.MISMATCH, f"our top-k or top-p disagrees with transformers' by {moved:.2g}")
                _demand_same_draws(warped)
                verdicts[kinds] = True
            except Exception as error:
                verdicts[kinds] = False
                self._decoder.history.add({(EAGER, absorb(error).at(EAGER_PART, "the choice of a token")): 1})
        return verdicts[kinds]

    def __call__(
        self, input_ids: torch.Tensor, logits: torch.Tensor, may_replay: bool, may_compile: bool
    ) -> tuple[Callable[[], torch.Tensor], torch.Tensor]:
        """What gives the processed scores, and the tokens. Those last until the next call."""
        given = self._first(input_ids, logits)
        if not (self._samples and may_replay and logits.device == self._decoder.device):
            scores = self._warpers(input_ids, given)
            return lambda: scores, _sample(scores) if self._samples else scores.argmax(-1)
        memory = self._decoder.memory
        fixed, scores = (memory.tensor(name, given.shape, given.dtype) for name in ("given", "scores"))
        tokens = memory.tensor("chosen", given.shape[:1], torch.long)
        settings = tuple((type(each), type(each).__call__, *vars(each).items()) for each in self._warpers)
        is_ours = may_compile and sampling.has_kernel(given) and self._kernels_agree(given)
        function = functools.partial(_warp_and_sample, self._warpers, is_ours, fixed.copy_(given), scores, tokens)
        self._decoder.sample((settings, is_ours, given.shape, given.dtype), function, tokens)
        return scores.clone, tokens
